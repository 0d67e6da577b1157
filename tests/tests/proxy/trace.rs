//! `--trace`.

use std::net::TcpStream;
use std::process::{Child, Stdio};

use damper_codec::Outcome;
use damper_tests::{Args, Client, Damper, Port, Raw, Vhost, damper_command, eventually, eventually_eq, run};
use lapin::BasicProperties;
use serde_json::{Value, json};

/// These fields of each JSON line about a method.
fn traced(damper: &Damper, keys: &[&str]) -> Value {
    let log = damper.log();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines
        .filter(|line| line["method"].is_string())
        .map(|line| Value::from_iter(keys.iter().map(|key| line[key].clone())))
        .collect()
}

#[test]
fn every_method_has_a_line_and_no_secret_or_body_does() {
    let vhost = Vhost::fresh();
    let queue = "a b\u{1b}[2J";
    let damper = vhost.damper("[trace]\nenabled = true");
    let login = vhost.user(".*", ".*", ".*");
    vhost.declare(queue);
    let mut raw = Raw::connect(&damper.endpoint_for(&login));
    raw.publish(queue, "private body");
    raw.consume(queue);
    let tag = raw.delivery().tag();
    raw.ack(tag);
    raw.channel = 0;
    raw.call(Args::method(10, 70).long(&login.password).short("renewal"));
    damper.await_log("from-app connection.update-secret");
    let log = damper.log();
    assert!(log.lines().next().unwrap().contains("active"), "{log}");
    for line in ["to-app   connection.start ", "start-ok mechanism=PLAIN", r#"basic.ack queue="a b\u001b[2J" tag=1"#] {
        assert!(log.contains(line), "no {line:?} in {log}");
    }
    assert!(!log.contains(&login.password) && !log.contains("private body") && !log.contains('\u{1b}'), "{log}");
}

#[test]
fn the_queue_filter_follows_tags() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(
        "[retry]\nmode = 'off'\n[trace]\nenabled = true\nformat = 'json'\nqueue = 'orders.*'\n\
         kinds = ['deliver', 'get_ok', 'basic.ack', 'NACK']",
    );
    for (queue, id) in [("mail", "m"), ("orders.eu", "eu"), ("orders.us", "us")] {
        vhost.declare(queue);
        vhost.publish_with("", queue, &BasicProperties::default().with_message_id(id.into()), ["x"]);
    }
    let mut raw = Raw::connect(&damper.endpoint);
    for queue in ["mail", "orders.eu"] {
        raw.call(Args::consume(queue, "", false));
        raw.delivery();
    }
    raw.get("orders.us").unwrap();
    raw.ack(1);
    raw.settle(2, true, Outcome::Discard);
    raw.settle(0, true, Outcome::Ack);
    let expected = json!([
        ["basic.deliver", "orders.eu", "eu"],
        ["basic.get-ok", "orders.us", "us"],
        ["basic.nack", "orders.eu", "eu"],
        ["basic.ack", "orders.us", "us"],
    ]);
    eventually_eq("the trace", expected, || traced(&damper, &["method", "queue", "id"]));
}

#[test]
fn bodies_are_shown_on_request_up_to_a_limit() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("[trace]\nenabled = true\nformat = 'json'\nqueue = 'q'\nbodies = true");
    let client = Client::new(&damper.endpoint);
    for body in [String::new(), "x".repeat(300_000)] {
        client.publish("q", [body]);
    }
    let confirm = json!(["basic.ack", null, null]);
    let expected = json!([["basic.publish", "", null], confirm, ["basic.publish", "x".repeat(4096), true], confirm]);
    eventually_eq("the trace", expected, || traced(&damper, &["method", "body", "truncated"]));
}

#[test]
fn a_misspelt_kind_is_refused() {
    let complaint = run(damper_command().args(["check"]).env("DAMPER_TRACE_KINDS", "ack,rejcet")).failure();
    assert!(complaint.contains(r#"did you mean "reject""#), "{complaint}");
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn an_unread_or_closed_output_holds_nothing_up() {
    let vhost = Vhost::fresh();
    let listen = Port::reserve();
    let admin = Port::reserve();
    let mut command = damper_command();
    command.args(["--trace-bodies", "--listen", &listen.address(), "--admin", &admin.address()]);
    command.args(["--upstream", &vhost.direct.upstream()]).env("DAMPER_SHED_AFTER", "never");
    let mut damper = Running(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    eventually("damper listens", || TcpStream::connect(listen.address()).is_ok());
    let client = Client::new(&vhost.direct.via(listen.number));
    // More than the pipe and the trace's own backlog hold. Each call waits for its confirms.
    client.publish("nowhere", vec![[b'x'; 4096]; 1500]);
    drop(damper.0.stdout.take());
    client.publish("nowhere", ["x"; 10]);
    assert!(damper.0.try_wait().unwrap().is_none());
}
