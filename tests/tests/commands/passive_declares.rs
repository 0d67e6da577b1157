//! RabbitMQ 4.2.6 and 4.3.0, where a passive declare needs configure, as a relay that has the broker ask for that.

use amq_protocol::protocol::{AMQPClass, exchange, parse_class, queue};
use damper_tests::{Args, Endpoint, Ran, Vhost, run};
use serde_json::json;

use crate::fixtures::{command, fresh_queues, park};
use crate::stand_in::{Server, rewriting};

/// Turns a passive declare of a name that does not start with `q.` into a real one, which draws the same refusal.
fn as_4_2_6(method: &[u8]) -> Option<Args> {
    let is_forbidden = |name: &str| !name.starts_with("q.");
    match parse_class(method).ok()?.1 {
        AMQPClass::Queue(queue::AMQPMethod::Declare(it)) if it.passive && is_forbidden(it.queue.as_str()) => {
            Some(Args::method(50, 10).u16(0).short(it.queue.as_str()).u8(0).u32(0))
        }
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(it)) if it.passive && is_forbidden(it.exchange.as_str()) => {
            Some(Args::method(40, 10).u16(0).short(it.exchange.as_str()).short("fanout").u8(0).u32(0))
        }
        _ => None,
    }
}

fn limited_login(vhost: &Vhost) -> (Endpoint, Server) {
    let (_, relay) = rewriting(vhost, as_4_2_6);
    (vhost.user(r"^q\.", ".*", ".*").via(relay.port), relay)
}

fn damper(login: &Endpoint, line: &str) -> Ran {
    run(&mut command(login, line))
}

#[test]
fn no_command_takes_the_refusal_for_an_absence() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), ["parked"]);
    vhost.declare("q.damper-wait");
    vhost.publish("q.damper-wait", ["waiting"]);
    let (login, _relay) = limited_login(&vhost);
    for (line, name) in
        [("pause q", "q"), ("retry q", "q"), ("release q", "q"), ("failed replay q", "q"), ("audit", "damper.audit")]
    {
        let error = damper(&login, line).failure();
        assert!(
            error.contains(&format!("may not ask whether '{name}' exists")) && error.contains("configure"),
            "{error}"
        );
    }
    assert!(damper(&login, "failed list q").success().contains("1 message of 'q'"));
    let listed = damper(&login, "queues q --json");
    assert!(listed.stderr.contains("may not count 'q'") && listed.success().contains(r#""parked":1"#));
    assert_eq!(["q.damper-wait", "q.failed"].map(|queue| vhost.depth(queue)), [1, 1]);
}

#[test]
fn check_asks_for_configure_on_the_queue_and_still_finds_a_mistyped_name() {
    let vhost = fresh_queues();
    let (login, _relay) = limited_login(&vhost);
    let output = damper(&login, "check q").success();
    assert!(output.contains("cannot count its messages") && output.contains("^(damper[.]news[.].*|q)$"), "{output}");
    vhost.delete("q");
    vhost.declare_with("q", json!({ "x-max-length": 5000 }));
    let check = format!("check q --management {}", vhost.broker.management_with_login());
    assert!(damper(&login, &check).success().contains("will hold the failures"));
    vhost.delete("q");
    assert!(damper(&login, "check q").failure().contains("no queue 'q'"));
}

#[test]
fn only_a_look_goes_on_without_knowing_of_an_unfinished_edit() {
    let vhost = Vhost::fresh();
    ["q.a", "parking"].iter().for_each(|queue| vhost.declare(queue));
    vhost.publish("parking", ["parked"]);
    // As on later versions, the login's read is enough to ask for the queue. It has no permission on the edit's mark.
    let (_, relay) =
        rewriting(&vhost, |method| method.starts_with(&Args::method(40, 10).0).then(|| as_4_2_6(method))?);
    let login = vhost.user("", "", "^parking$").via(relay.port);
    let selection = "q.a --failed-queue parking --all";
    let listed = damper(&login, &format!("failed list {selection}"));
    assert!(listed.stderr.contains("would go unnoticed") && listed.success().contains("1 message"));
    assert!(damper(&login, &format!("failed purge {selection} --yes")).failure().contains("may not ask whether"));
    assert_eq!(vhost.depth("parking"), 1);
}
