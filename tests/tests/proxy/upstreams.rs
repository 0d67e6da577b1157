//! Several brokers, and a broker that goes away.

use std::net::TcpListener;

use damper_tests::{Damper, Launch, Port, QUICK, Raw, Relay, Vhost, bodies, eventually_eq, sorted};

use crate::alarms::disruptable_broker;
use crate::limits::greet;
use crate::logins::assert_parks;

fn in_front_of(vhost: &Vhost, addresses: &[String], settings: &str) -> Damper {
    let upstreams = addresses.iter().map(|address| format!("amqp://{address}")).collect();
    Damper::launch(&vhost.direct, Launch { config: format!("{settings}\n{QUICK}"), upstreams, ..Launch::default() })
}

#[test]
fn clients_and_the_side_connection_fail_over() {
    let vhost = Vhost::fresh();
    let dead = Port::reserve();
    let first = Relay::tap(&vhost.direct);
    let second = Relay::tap(&vhost.direct);
    let damper = in_front_of(&vhost, &[dead.address(), first.endpoint.address(), second.endpoint.address()], "");
    assert_parks(&vhost, &damper.endpoint, "before");
    assert!(second.recordings().is_empty());

    let mut client = Raw::connect(&damper.endpoint);
    drop(first);
    client.until_end();
    assert_parks(&vhost, &damper.endpoint, "after");
}

/// As a frozen node does, whose kernel still accepts.
#[test]
fn an_upstream_that_accepts_and_says_nothing_is_passed_over() {
    let vhost = Vhost::fresh();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let addresses = [silent.local_addr().unwrap().to_string(), vhost.direct.address()];
    let damper = in_front_of(&vhost, &addresses, "connect_timeout = \"2s\"");
    Raw::connect(&damper.endpoint).close();
    assert_parks(&vhost, &damper.endpoint, "q");
}

/// As a load balancer or a published container port does, with no broker behind it.
#[test]
fn an_upstream_that_accepts_and_hangs_up_is_passed_over() {
    let vhost = Vhost::fresh();
    let dead = Port::reserve();
    let balancer = Relay::to(&vhost.direct.via(dead.number));
    let damper = in_front_of(&vhost, &[balancer.endpoint.address(), vhost.direct.address()], "");
    Raw::connect(&damper.endpoint).close();
}

#[test]
fn with_no_broker_a_client_is_told_and_damper_is_alive_but_not_ready() {
    let vhost = Vhost::fresh();
    let dead = Port::reserve();
    let damper = in_front_of(&vhost, &[dead.address()], "");
    let (code, text) = greet(&mut Raw::dial(&damper.endpoint)).close().unwrap();
    assert_eq!((code, text.as_str()), (320, "damper: cannot reach the broker"));
    damper.await_log(&dead.address());
    assert_eq!(["/healthz", "/readyz"].map(|path| damper.get(path).0), [200, 503]);
}

#[test]
fn a_restart_is_the_brokers_own_close_and_waiting_messages_come_back_after_it() {
    let mut broker = disruptable_broker();
    let vhost = broker.vhost();
    let damper = vhost.damper("[retry]\nbackoff = \"10s\"\noutage_rate = 100");
    vhost.declare("q");
    vhost.publish("q", bodies("job", 10));
    let mut direct = Raw::connect(&vhost.direct);
    let mut raw = Raw::connect(&damper.endpoint);
    // With one slot, each delivery shows that the one before it has been copied.
    raw.qos(1);
    raw.consume("q");
    for _ in 0..10 {
        let tag = raw.delivery().tag();
        raw.requeue(tag);
    }

    broker.stop();
    let close = |raw: &mut Raw| raw.receive_where(|incoming| incoming.close().is_some()).payload;
    assert_eq!(close(&mut raw), close(&mut direct));
    assert_eq!(damper.get("/healthz").0, 200);
    broker.boot();

    let mut raw = Raw::connect(&damper.endpoint);
    raw.consume("q");
    let mut seen = std::collections::BTreeSet::new();
    while seen.len() < 10 {
        let delivery = raw.delivery();
        raw.ack(delivery.tag());
        seen.insert(delivery.body());
    }
    assert_eq!(sorted(seen), bodies("job", 10));
    eventually_eq("consumers of the wait queue", 1, || vhost.consumers("q.damper-wait"));
}
