//! The admin port, and the commands that read it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use damper_tests::{
    Answer, App, Damper, Launch, PATIENCE, Port, QUICK, Vhost, bodies, eventually, eventually_eq, poison_gets,
};
use lapin::BasicProperties;
use serde_json::{Value, json};

fn ask(damper: &Damper, request: &str) -> String {
    let mut socket = TcpStream::connect(damper.admin.address()).unwrap();
    let mut answer = String::new();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    // An oversized request is cut off.
    let _ = socket.write_all(format!("{request}\r\nHost: damper\r\n\r\n").as_bytes());
    let _ = socket.read_to_string(&mut answer);
    answer
}

fn status(damper: &Damper) -> Value {
    serde_json::from_str(&damper.run(&["status", "--json"]).success()).unwrap()
}

#[test]
fn the_port_is_read_only_and_a_silent_crowd_starves_no_probe() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    let mut crowd: Vec<_> = (0..200).map(|_| TcpStream::connect(damper.admin.address()).unwrap()).collect();
    assert_eq!(damper.get("/healthz").0, 200);
    assert!(ask(&damper, "POST /metrics HTTP/1.1").starts_with("HTTP/1.1 405"));
    let head = ask(&damper, "HEAD / HTTP/1.1");
    assert!(head.contains("text/html") && head.contains("default-src 'none'") && head.ends_with("\r\n\r\n"), "{head}");
    assert!(!ask(&damper, &format!("GET / HTTP/1.1\r\nCookie: {}", "x".repeat(200_000))).contains("200 OK"));
    assert_eq!(damper.get("/nothing").0, 404);
    assert!(damper.get("/metrics").1.contains("damper_shed_total{reason=\"buffer-full\"} 0"));
    crowd[199].set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(crowd[199].read(&mut [0]).unwrap(), 0, "a silent visitor is sent away");
}

#[test]
fn readiness_follows_the_broker_and_liveness_does_not() {
    let vhost = Vhost::fresh();
    let port = Port::reserve();
    let mut damper = Damper::start(&vhost.direct.via(port.number), "");
    assert_eq!((damper.get("/healthz").0, damper.get("/readyz").0), (200, 503));
    assert!(damper.run(&["ready"]).failure().contains(&port.address()));
    assert_eq!(damper.metric("damper_broker_state", &[("state", "unreachable")]), 1.0);

    let balancer = TcpListener::bind(port.address()).unwrap();
    damper_tests::stays(std::time::Duration::from_secs(2), "an accept is no broker", || damper.get("/readyz").0 == 503);
    std::thread::spawn(move || {
        let start_frame = |mut socket: TcpStream| (std::io::Write::write_all(&mut socket, &[1]), socket);
        drop(balancer.incoming().flatten().take(100).map(start_frame).collect::<Vec<_>>());
    });
    eventually("damper is ready", || damper.run(&["ready"]).status.success());
    let _client = TcpStream::connect(damper.listen.address()).unwrap();
    eventually_eq("connections", 1.0, || damper.metric("damper_connections", &[]));
    damper.signal("TERM");
    eventually_eq("readiness", (503, "draining\n".to_owned()), || damper.get("/readyz"));

    damper.kill();
    for command in ["ready", "status"] {
        let ran = damper.run(&[command]);
        assert!(ran.status.code() == Some(1) && ran.stderr.contains(&damper.admin.address()), "{ran:?}");
    }
}

#[test]
fn one_good_upstream_is_enough() {
    let vhost = Vhost::fresh();
    let dead = Port::reserve();
    let upstreams = vec![vhost.direct.via(dead.number).upstream(), vhost.direct.upstream()];
    let damper = Damper::launch(&vhost.direct, Launch { upstreams, ..Launch::default() });
    eventually_eq("readiness", 200, || damper.get("/readyz").0);
    let states = || [0, 1].map(|node| status(&damper)["brokers"][node]["state"].clone());
    eventually_eq("the nodes' states", ["unreachable", "ok"], states);
}

#[test]
fn the_status_and_the_gauges_show_a_storm() {
    let vhost = Vhost::fresh();
    let hostile = "z\u{1b}[2J\u{9b}";
    let damper = vhost.damper(QUICK);
    let _apps = ["calm", hostile].map(|queue| {
        vhost.declare(queue);
        App::start(&damper.endpoint, queue, 10, poison_gets(Answer::Requeue))
    });
    vhost.publish("calm", ["fine"]);
    let properties = BasicProperties::default().with_message_id("id\u{7}\u{202e}".into());
    vhost.publish_with("", hostile, &properties, bodies("poison", 5));
    eventually_eq("the depth", 5.0, || damper.metric("damper_failed_messages", &[]));
    eventually("a change of state", || status(&damper)["events"][0]["subject"] == hostile);

    let seen = status(&damper);
    let worst = &seen["queues"][0];
    let message = &seen["messages"][0];
    assert_eq!(
        json!([seen["version"], seen["mode"], worst["name"], worst["mode"]]),
        json!([1, "active", hostile, "wait"])
    );
    assert_eq!(json!([message["id"], message["attempts"], message["fate"]]), json!(["id\u{7}\u{202e}", 3, "parked"]));
    let charted = |counts: &Value| counts.as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>();
    eventually_eq("rejects in the chart", 15, || charted(&status(&damper)["queues"][0]["rejects"]));
    for arguments in [&["status"][..], &["status", "--json"]] {
        let text = damper.run(arguments).success();
        assert!(
            text.contains(r"z\u001b[2J\u009b") && !text.contains(['\u{1b}', '\u{9b}', '\u{7}', '\u{202e}']),
            "{text}"
        );
    }
    assert_eq!(damper.metric("damper_queue_state", &[("queue", "calm"), ("state", "healthy")]), 1.0);
    damper.run(&["pause", "calm", "--url", &vhost.direct.url()]).success();
    eventually_eq("paused", 1.0, || damper.metric("damper_paused", &[("queue", "calm")]));
}

#[test]
fn a_trouble_comes_with_its_advice() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("q");
    vhost.publish("q", ["poison"]);
    let _app = App::start(&damper.endpoint_for(&vhost.user("", "", "^q$")), "q", 1, poison_gets(Answer::Requeue));
    eventually_eq("the gauge", 1.0, || damper.metric("damper_trouble", &[("queue", "q"), ("cause", "permission")]));
    eventually("the advice", || damper.run(&["status"]).success().contains("! q: the login lacks a permission"));
}
