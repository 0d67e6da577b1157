//! Limits, and clients that are slow, silent or not AMQP 0-9-1.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use damper_codec::{Header, PROTOCOL_HEADER, Table, put};
use damper_tests::{Args, Damper, Incoming, QUICK, Raw, Relay, Vhost, eventually, eventually_eq, stays};

use crate::logins::assert_parks;
use crate::publishers::{BULKY, OVER_THE_BUFFER, flood_in_background};

/// Sends the protocol header, and returns the answer.
pub fn greet(raw: &mut Raw) -> Incoming {
    // A refusal may have closed the socket already.
    let _ = raw.socket.write_all(PROTOCOL_HEADER);
    raw.receive()
}

fn await_connections(damper: &Damper, count: u32) {
    eventually_eq("connections", f64::from(count), || damper.metric("damper_connections", &[]));
}

#[test]
fn a_client_past_the_connection_limit_is_told_why() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("[limits]\nconnections = 2");
    let [first, mut second] = [(); 2].map(|()| Raw::connect(&damper.endpoint));
    let (code, text) = greet(&mut Raw::dial(&damper.endpoint)).close().unwrap();
    assert!(code == 506 && text.contains("limits.connections"), "{code} {text}");
    second.qos(1);
    first.close();
    await_connections(&damper, 1);
    Raw::connect(&damper.endpoint).close();
}

#[test]
fn a_handshake_that_stops_at_any_step_is_ended_and_an_idle_connection_is_not() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("[limits]\nhandshake = \"3s\"");
    let mut idle = Raw::connect(&damper.endpoint);
    let mut stragglers = [(); 4].map(|()| Raw::dial(&damper.endpoint));
    stragglers[1].send_bytes(b"AMQ");
    greet(&mut stragglers[2]);
    stragglers[3].log_in(&damper.endpoint, &[]);
    stragglers.iter_mut().for_each(|raw| drop(raw.until_end()));
    assert_eq!(damper.metric("damper_limit_reached_total", &[("limit", "handshake")]), 4.0);
    idle.qos(1);
    await_connections(&damper, 1);
}

#[test]
fn an_oversized_frame_is_refused_before_it_is_read() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    let mut before_login = Raw::dial(&damper.endpoint);
    let mut after_login = Raw::connect(&damper.endpoint);
    greet(&mut before_login);
    for raw in [&mut before_login, &mut after_login] {
        raw.send_bytes(&[1, 0, 0, 0xff, 0xff, 0xff, 0xff]);
        let (code, text) = raw.receive().close().unwrap();
        assert!(code == 501 && text.contains("over the limit"), "{code} {text}");
        raw.until_end();
    }
    await_connections(&damper, 0);
}

#[test]
fn deeply_nested_tables_are_relayed_retried_and_parked_intact() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(&format!("{QUICK}[trace]\nenabled = true\nbodies = true"));
    let nest = |inner: Vec<u8>, _| Args(Vec::new()).short("n").u8(b'F').long(inner).0;
    let nested = (0..4_000).fold(Vec::new(), nest);
    let table = Table::parse(&nested).unwrap();

    let mut raw = Raw::connect(&damper.endpoint);
    let durable = 2;
    raw.expect(Args::method(50, 10).u16(0).short("q").u8(durable).long([]));
    raw.expect(Args::method(60, 20).u16(0).short("q").short("").u8(0).long(&nested));
    let header = Header::default().with_headers(table);
    raw.publish_with(put::Publish { exchange: b"", routing_key: b"q", mandatory: false, header }, b"poison");
    for _ in 0..3 {
        let delivery = raw.delivery();
        assert!(delivery.headers().get("n") == table.get("n"));
        raw.requeue(delivery.tag());
    }
    eventually_eq("parked", 1, || vhost.depth("q.failed"));
    assert!(raw.get("q.failed").unwrap().headers().get("n") == table.get("n"));
}

#[test]
fn clients_that_stop_reading_or_stop_halfway_hold_nothing_up() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("backlog");
    let loader = Raw::connect(&vhost.direct);
    flood_in_background(&loader, "backlog", OVER_THE_BUFFER).join().unwrap();
    loader.close();

    let _silent = Vec::from_iter((0..50).map(|_| Raw::dial(&damper.endpoint)));
    let mut halfway = Raw::connect(&damper.endpoint);
    let mut deaf = Raw::connect(&damper.endpoint);
    halfway.send_bytes(&[1, 0, 1, 0, 0, 1, 0, 0, 60]);
    deaf.consume("backlog");
    assert_parks(&vhost, &damper.endpoint, "q");
    assert!((0..OVER_THE_BUFFER).all(|_| deaf.delivery().message.header().body_size == BULKY as u64));
}

#[test]
fn heartbeats_reach_the_broker_while_its_deliveries_are_not_read() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    vhost.declare("q");
    let loader = Raw::connect(&vhost.direct);
    flood_in_background(&loader, "q", OVER_THE_BUFFER).join().unwrap();
    loader.close();

    let mut deaf = Raw::connect_with(&damper.endpoint, 2, &[]);
    let mut heartbeat = Vec::new();
    put::heartbeat(&mut heartbeat);
    deaf.consume("q");
    stays(Duration::from_secs(7), "the socket is open", || deaf.socket.write_all(&heartbeat).is_ok());
    for _ in 0..OVER_THE_BUFFER {
        let tag = deaf.delivery().tag();
        deaf.ack(tag);
    }
    deaf.close();
    assert_eq!(vhost.depth("q"), 0);
}

#[test]
fn a_silent_client_is_not_kept_alive() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    Raw::connect_with(&damper.endpoint, 1, &[]).until_end();
    await_connections(&damper, 0);
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_descriptors_is_survived() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    let mut established = Raw::connect(&damper.endpoint);
    // Each client takes two, so one of these runs out at the accept and the other at the dial.
    for limit in [40, 41] {
        rlimit::prlimit(damper.pid() as i32, rlimit::Resource::NOFILE, Some((limit, 64)), None).unwrap();
        let mut crowd = Vec::from_iter((0..40).map(|_| Raw::dial(&damper.endpoint)));
        let refused = crowd.iter_mut().map(greet).filter(|answer| answer.close().is_some()).count();
        assert!(refused >= 20, "{refused} were refused");
        established.qos(1);
        drop(crowd);
        await_connections(&damper, 1);
    }
    damper.await_log("Too many open files");
    assert_parks(&vhost, &damper.endpoint, "q");
}

#[test]
fn amqp_1_0_is_relayed_untouched_with_a_warning() {
    let vhost = Vhost::fresh();
    let tap = Relay::tap(&vhost.direct);
    let damper = Damper::start(&tap.endpoint, "");
    let mut socket = TcpStream::connect(damper.endpoint.address()).unwrap();
    let mut received = vec![0; 8];
    socket.set_read_timeout(Some(damper_tests::PATIENCE)).unwrap();
    // The SASL protocol header, and a `sasl-init` frame that names the mechanism ANONYMOUS.
    let sent = b"AMQP\x03\x01\x00\x00\0\0\0\x19\x02\x01\0\0\0\x53\x41\xc0\x0c\x01\xa3\x09ANONYMOUS";
    socket.write_all(sent).unwrap();
    socket.read_exact(&mut received).unwrap();
    // A broker without AMQP 1.0 has hung up by now.
    let _ = socket.shutdown(Shutdown::Write);
    socket.read_to_end(&mut received).unwrap();

    assert!(received.starts_with(b"AMQP"));
    eventually("the broker has it all", || tap.recordings()[0].from_client == sent);
    assert_eq!(tap.recordings()[0].from_server, received);
    damper.await_log("not protected");
}

#[test]
fn another_protocol_gets_the_amqp_header_and_never_reaches_the_broker() {
    let vhost = Vhost::fresh();
    let tap = Relay::tap(&vhost.direct);
    let damper = Damper::start(&tap.endpoint, "");
    let mut raw = Raw::dial(&damper.endpoint);
    let mut answer = [0; 8];
    raw.send_bytes(b"GET / HTTP/1.1\r\n\r\n");
    raw.socket.read_exact(&mut answer).unwrap();
    assert_eq!((&answer, tap.recordings().len()), (PROTOCOL_HEADER, 0));
    damper.await_log("it is not AMQP");
}

#[test]
fn a_silent_client_of_an_unknown_version_ends_with_its_broker_connection() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    let mut raw = Raw::dial(&damper.endpoint);
    raw.send_bytes(b"AMQP\x09\x09\x09\x09");
    damper.await_log("not protected");
    eventually_eq("connections", 0.0, || damper.metric("damper_connections", &[]));
}
