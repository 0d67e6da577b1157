//! `damper check QUEUE`.

use std::process::Command;

use damper_tests::{Endpoint, PrivateBroker, Ran, Vhost, damper_command, run};
use serde_json::{Value, json};

use crate::fixtures::{damper, fresh_queues, park};

fn check(login: &Endpoint, queue: &str) -> Ran {
    run(damper_command().args(["check", queue, "--url", &login.url()]))
}

/// Each as "right name".
fn missing(ran: &Ran) -> Vec<String> {
    let rows = ran.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row.first() == Some(&"MISSING")).map(|row| format!("{} {}", row[1], row[3])).collect()
}

pub fn run_printed_commands(broker: &PrivateBroker, output: &str) {
    for line in output.lines().filter_map(|line| line.strip_prefix("  rabbitmqctl ")) {
        let words = run(Command::new("sh").arg("-c").arg(format!(r"printf '%s\n' {line}"))).success();
        broker.ctl(&words.lines().collect::<Vec<_>>());
    }
}

#[test]
fn it_declares_nothing_and_touches_no_message() {
    let vhost = fresh_queues();
    vhost.publish("q", ["job"]);
    vhost.declare("q.damper-wait");
    vhost.publish("q.damper-wait", ["waiting"]);
    park(&vhost, json!({}), ["parked"]);
    run(crate::fixtures::command(&vhost.direct, "check q").env("DAMPER_FAILED_AUTO_REPLAY", "true")).success();
    for queue in ["q", "q.damper-wait", "q.failed"] {
        assert_eq!(vhost.drain(queue).iter().map(|message| message.redelivered).collect::<Vec<_>>(), [false]);
    }
    assert!(damper(&vhost, "check absent").failure().contains("no queue 'absent'"));
    assert_eq!(vhost.queues(), ["q", "q.damper-wait", "q.failed"]);
    let exchanges = vhost.broker.api("GET", &format!("exchanges/{}", vhost.name()), Value::Null);
    assert!(exchanges.as_array().unwrap().iter().all(|it| !it["name"].as_str().unwrap().contains("damper")));
}

#[test]
fn each_missing_permission_is_found_alone() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let login = vhost.user("", "", "");
    for (right, names) in [
        ("configure", &["q.damper", "q.damper-wait", "q.failed", "q.damper-pause"][..]),
        ("write", &["q.damper", "q", "q.damper-wait", "q.failed"]),
        ("read", &["q.damper", "q.damper-wait"]),
    ] {
        for name in names {
            let pattern = |which| if which == right { format!("^(?!{name}$)") } else { ".*".to_owned() };
            vhost.permit(&login, &pattern("configure"), &pattern("write"), &pattern("read"));
            let ran = check(&login, "q");
            assert_eq!((missing(&ran), ran.status.code()), (vec![format!("{right} {name}")], Some(1)));
        }
    }
}

#[test]
fn the_printed_commands_work_and_take_nothing_away() {
    let broker = PrivateBroker::start();
    let vhost = broker.vhost();
    let queue = "it's $(a) queue+é";
    vhost.declare(queue);
    let login = vhost.user("", "^events$", "queue");
    let before = check(&login, queue);
    assert_eq!(missing(&before).len(), 8);

    run_printed_commands(&broker, &before.stdout);
    check(&login, queue).success();
    let granted = broker.api("GET", &format!("permissions/{}/{}", vhost.name(), login.user), Value::Null);
    assert!(granted["configure"].as_str().unwrap().starts_with("^("), "{granted}");
    assert!(granted["write"].as_str().unwrap().starts_with("^events$|^("), "{granted}");
    assert_eq!(granted["read"], "queue|^(damper[.]news[.].*)$");
}
