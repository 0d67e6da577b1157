//! No command lets a delivery limit delete a message, and no look writes.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use damper_tests::{Args, Raw, Vhost, block_on, bodies, damper_binary, eventually_eq, run};
use lapin::options::QueueDeclareOptions;
use serde_json::{Value, json};

use crate::fixtures::{
    Running, blind, command, damper, dampers_arguments, exported, fresh_queues, hand_back_all, impose, park, parked,
    texts,
};
use crate::stand_in::{management_api, rewriting};

/// Messages that one more hand-back would delete.
fn at_the_limit(count: usize) -> Vhost {
    let vhost = fresh_queues();
    park(&vhost, json!({}), bodies("m", count));
    hand_back_all(&vhost, "q.failed");
    impose(&vhost, "q.failed", json!({ "delivery-limit": 1 }));
    vhost
}

/// Takes the messages, and says how often each had been delivered before.
fn deliveries(vhost: &Vhost, queue: &str, count: usize) -> Vec<u64> {
    let messages = vhost.take(queue, count);
    messages.iter().map(|message| message.headers["x-delivery-count"].as_u64().unwrap_or(0)).collect()
}

fn policies(vhost: &Vhost) -> Vec<String> {
    damper_tests::sorted(vhost.names("policies"))
}

#[test]
fn the_limit_of_these_tests_deletes() {
    let vhost = at_the_limit(2);
    let mut raw = Raw::connect(&vhost.direct);
    let tag = raw.get("q.failed").unwrap().tag();
    raw.send(Args::reject(tag, true));
    assert_eq!(raw.get("q.failed").unwrap().body(), "m-1");
    assert!(raw.get("q.failed").is_none());
}

#[test]
fn no_command_takes_a_message_where_there_is_a_limit_or_may_be_one() {
    let vhost = at_the_limit(5);
    vhost.declare_with("q.damper-wait", dampers_arguments(100));
    vhost.publish_with("", "q.damper-wait", &parked(json!({ "x-damper-diagnosis": null })), bodies("w", 5));
    vhost.policy("ops", r"^q\.", json!({ "delivery-limit": 1 }));
    for line in [
        "failed list q",
        "failed show q",
        "failed export q --limit 3",
        "failed replay q",
        "failed replay q --dry-run",
        "failed purge q --yes",
        "failed edit q --contains m-1 --set-header a=b --yes",
        "release q",
        "retry q",
    ] {
        let refusal = damper(&vhost, line).failure();
        for words in ["delivery limit of 1", "--lift-limit", "rabbitmqctl set_policy", "--force"] {
            assert!(refusal.contains(words), "{line}: {refusal}");
        }
        let refusal = blind(&vhost, line).failure();
        assert!(refusal.contains("with --management") && refusal.contains("--force"), "{line}: {refusal}");
    }
    assert_eq!(policies(&vhost), ["ops"]);
    assert_eq!(deliveries(&vhost, "q.failed", 5), [1; 5]);
    assert_eq!(deliveries(&vhost, "q.damper-wait", 5), [0; 5]);
}

#[test]
fn a_lifted_limit_keeps_the_other_keys_and_spares_messages_that_were_at_it() {
    let vhost = at_the_limit(150);
    vhost.declare_with("q-failed", json!({ "x-queue-type": "quorum" }));
    let theirs = json!({ "delivery-limit": 1, "dead-letter-exchange": "dlx", "message-ttl": 600_000 });
    impose(&vhost, "q.failed", theirs.clone());

    assert_eq!(exported(&vhost, "q --lift-limit"), bodies("m", 150));
    for line in ["list q", "show q --skip 120", "replay q --limit 2", "purge q --limit 5 --yes"] {
        damper(&vhost, &format!("failed {line}")).success();
    }
    assert_eq!(exported(&vhost, "q"), bodies("m", 150)[7..]);
    let lifted = json!({ "delivery-limit": 2_000_000_000, "dead-letter-exchange": "dlx", "message-ttl": 600_000 });
    assert_eq!(vhost.queue_info("q.failed")["effective_policy_definition"], lifted);
    eventually_eq("a similar queue's policy", theirs, || {
        vhost.queue_info("q-failed")["effective_policy_definition"].clone()
    });
}

#[test]
fn a_look_leaves_a_dead_letter_as_it_was() {
    let vhost = Vhost::fresh();
    vhost.declare_with("dlq", json!({ "x-queue-type": "quorum" }));
    vhost.publish("dlq", ["a", "b"]);
    let exchanges = vhost.names("exchanges");
    damper(&vhost, "failed list dlq --failed-queue dlq --lift-limit").success();
    for _ in 0..22 {
        assert_eq!(exported(&vhost, "dlq --failed-queue dlq"), ["a", "b"]);
    }
    assert_eq!(vhost.names("exchanges"), exchanges);
    for message in vhost.take("dlq", 2) {
        assert_eq!((message.exchange.as_str(), message.headers), ("", json!({ "x-delivery-count": 23 })));
    }
}

#[test]
fn a_terminal_is_asked_and_its_next_answer_is_not_swallowed() {
    let vhost = at_the_limit(3);
    let purge = format!("{} failed purge q --limit 1", damper_binary().display());
    let answering = |answers: &[&str]| {
        // `script` gives the command a terminal.
        let mut terminal = Command::new("script");
        terminal.args(["-qec", &purge, "/dev/null"]);
        terminal.env("AMQP_URL", vhost.direct.url()).env("AMQP_MANAGEMENT_URL", vhost.management());
        let mut running = Running::spawn(&mut terminal);
        let mut screen = BufReader::new(running.0.stdout.take().unwrap());
        for answer in answers {
            let mut seen = Vec::new();
            while !seen.ends_with(b"[y/N]") {
                assert!(screen.read_until(b']', &mut seen).unwrap() > 0, "{}", String::from_utf8_lossy(&seen));
            }
            writeln!(running.0.stdin.as_mut().unwrap(), "{answer}").unwrap();
        }
        running.succeeds()
    };
    assert!(!answering(&["no"]));
    assert_eq!(policies(&vhost), ["ops"]);
    assert!(answering(&["yes", "yes"]));
    assert_eq!(exported(&vhost, "q"), ["m-1", "m-2"]);
}

#[test]
fn a_login_that_may_not_lift_it_gets_the_command_to_pass_on() {
    let vhost = at_the_limit(2);
    let reader = vhost.user("", "", ".*");
    vhost.tag(&reader, "management");
    let line = format!("failed list q --lift-limit --management {}", vhost.management());
    let refusal = run(&mut command(&reader, &line)).failure();
    let to_pass_on = r#"-- damper-exempts-q.failed '^(q\.failed)$' '{"delivery-limit":2000000000}'"#;
    assert!(refusal.contains("'policymaker'") && refusal.contains(to_pass_on), "{refusal}");

    vhost.tag(&reader, "policymaker");
    assert!(run(&mut command(&reader, &line)).success().starts_with("2 messages"));
    assert_eq!(deliveries(&vhost, "q.failed", 2), [2, 2]);
}

#[test]
fn a_limit_that_no_policy_can_lift_is_named_with_its_fix() {
    let vhost = fresh_queues();
    vhost.declare_with("own", json!({ "x-queue-type": "quorum", "x-delivery-limit": 5 }));
    vhost.operator_policy("cap", "failed", json!({ "delivery-limit": 5, "max-length": 99 }));
    let operators = r#"set_operator_policy --vhost="#;
    for (queue, fix) in [("own", "own argument x-delivery-limit"), ("q.failed", operators)] {
        vhost.publish(queue, ["a"]);
        let line = format!("failed list {queue} --failed-queue {queue}");
        let refusal = damper(&vhost, &format!("{line} --lift-limit")).failure();
        assert!(refusal.contains(fix), "{refusal}");
        assert_eq!(refusal.contains(r#""max-length":99"#), fix == operators, "{refusal}");

        let forced = damper(&vhost, &format!("{line} --force"));
        assert!(forced.stderr.contains("delivery limit of 5") && forced.success().starts_with("1 message"));
        assert_eq!(deliveries(&vhost, queue, 1), [1]);
    }
    assert_eq!(policies(&vhost), [""; 0]);
}

#[test]
fn a_classic_queue_and_an_empty_one_need_no_policies() {
    let vhost = fresh_queues();
    assert!(blind(&vhost, "failed list q").success().starts_with("0 messages"));
    vhost.delete("q.failed");
    vhost.declare("q.failed");
    park(&vhost, json!({}), ["a"]);
    let list = run(&mut command(&vhost.user("", "", ".*"), "failed list q --management off"));
    assert!(list.stderr.is_empty() && list.success().starts_with("1 message"));
}

#[test]
fn an_auto_delete_queue_outlives_every_command() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let auto_delete = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    block_on(vhost.channel().queue_declare("q.failed".into(), auto_delete, Default::default())).unwrap();
    park(&vhost, json!({}), bodies("m", 50));

    let reader = vhost.user("", "", ".*");
    assert!(run(&mut command(&reader, "failed list q --management off")).success().starts_with("50 messages"));
    vhost.tag(&reader, "management");
    run(&mut command(&reader, &format!("failed show q --management {}", vhost.management()))).success();
    blind(&vhost, "failed list q --force").success();
    for line in ["replay q --limit 1", "purge q --limit 1 --yes", "edit q --contains m-49 --set-header a=b --yes"] {
        damper(&vhost, &format!("failed {line}")).success();
    }
    assert_eq!(exported(&vhost, "q"), bodies("m", 50)[2..]);
    assert_eq!(texts(vhost.drain("q")), ["m-0"]);
}

#[test]
fn the_limit_of_a_queue_that_was_only_guessed_is_not_lifted() {
    let vhost = Vhost::fresh();
    vhost.declare_with("live", json!({ "x-queue-type": "quorum" }));
    vhost.policy("ops", "^live$", json!({ "delivery-limit": 3 }));
    vhost.publish("live", ["work"]);
    for line in ["failed list live --foreign", "failed list live --foreign --lift-limit"] {
        let refusal = damper(&vhost, line).failure();
        assert!(refusal.contains("only a guess") && !refusal.contains("set_policy"), "{refusal}");
    }
    assert_eq!(policies(&vhost), ["ops"]);
}

#[test]
fn a_lift_is_not_believed_while_the_queue_reports_nothing() {
    let vhost = at_the_limit(2);
    let broker = vhost.broker.clone();
    let has_lift = AtomicBool::new(false);
    // It accepts the policy and lists it, and passes nothing on to the queue.
    let api = management_api(move |path| {
        if path.contains("damper-exempts-") {
            has_lift.store(true, Ordering::Relaxed);
            return Some(json!({}));
        }
        let mut answer = broker.try_api("GET", path, Value::Null).ok()?;
        if path.starts_with("policies/") && has_lift.load(Ordering::Relaxed) {
            answer[0]["definition"]["delivery-limit"] = 2_000_000_000.into();
        } else if path.starts_with("queues/") {
            answer = json!({ "type": answer["type"], "arguments": answer["arguments"] });
        }
        Some(answer)
    });
    let refusal = damper(&vhost, &format!("failed list q --lift-limit --management {}", api.url())).failure();
    assert!(refusal.contains("Waiting for 'q.failed'") && refusal.contains("does not report"), "{refusal}");
    assert_eq!(deliveries(&vhost, "q.failed", 2), [1, 1]);
}

#[test]
fn a_stream_is_refused_at_once_whatever_it_holds() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.declare_with("q.failed", json!({ "x-queue-type": "stream" }));
    for _ in 0..2 {
        for line in ["list q", "replay q --force", "export q --management off --force"] {
            assert!(damper(&vhost, &format!("failed {line}")).failure().contains("'q.failed' is a stream"), "{line}");
        }
        park(&vhost, json!({}), ["a"]);
    }
}

/// As RabbitMQ does at a message that it cannot convert. The look's consume becomes a call for which the broker closes
/// the connection, and that close gets the code 541.
fn closing_at_a_delivery(method: &[u8]) -> Option<Args> {
    if method.starts_with(&Args::method(60, 20).u16(0).short("q.failed").short("damper-command").0) {
        let recover_without_requeue = Args::method(60, 110).u8(0);
        return Some(recover_without_requeue);
    }
    let close = Args::method(10, 50).u16(541).short("INTERNAL_ERROR").u32(0);
    method.starts_with(&Args::method(10, 50).u16(540).0).then_some(close)
}

#[test]
fn a_delivery_that_ends_the_connection_is_explained() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), ["a"]);
    let (login, _relay) = rewriting(&vhost, closing_at_a_delivery);
    let error = run(&mut command(&login, "failed list q")).failure();
    assert!(error.contains("AMQP 1.0 message in 'q.failed'") && error.contains("uuid"), "{error}");
}

#[test]
fn commands_take_turns_with_a_login_that_may_not_declare_the_lock() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), bodies("m", 1500));
    let names = r"^q(\.damper|\.failed)?$";
    let login = vhost.user(names, names, names);
    let mut export = Running::spawn(&mut command(&login, "failed export q")).under_way();
    let mut purge = Running::spawn(command(&login, "failed purge q --limit 5 --yes").stderr(Stdio::piped()));
    let mut notice = [0; 7];
    purge.0.stderr.as_mut().unwrap().read_exact(&mut notice).unwrap();
    assert_eq!(&notice, b"Waiting");
    assert!(export.finishes() && purge.finishes());
    assert_eq!(exported(&vhost, "q"), bodies("m", 1500)[5..]);
}

#[test]
fn an_interrupted_look_keeps_the_order() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), bodies("m", 1500));
    hand_back_all(&vhost, "q.failed");
    let mut export = Running::start(&vhost, "failed export q").under_way();
    export.signal("INT");
    assert!(!export.finishes());
    assert_eq!(texts(vhost.take("q.failed", 1500)), bodies("m", 1500));
}

/// The headers are those that the last release to copy wrote, and the line is what it exported for the original.
#[test]
fn a_copy_that_an_earlier_release_stored_reads_as_its_original() {
    let vhost = fresh_queues();
    vhost.declare_exchange("q.damper", lapin::ExchangeKind::Fanout);
    vhost.bind("q.failed", "q.damper", "");
    let headers = json!({
        "tenant": "north", "damper-route": "queue:q.failed", "x-damper-user-id": "alice",
        "x-damper-renewed": { "exchange": "in", "user-id": "alice", "added-user-id": true, "pass": 7 },
    });
    let copy = lapin::BasicProperties::default().with_headers(damper_tests::table(&headers));
    vhost.publish_with("q.damper", "k", &copy, ["foreign"]);

    let original = json!({
        "version": 1, "exchange": "in", "routing_key": "k", "properties": { "user_id": "alice" },
        "headers": { "tenant": "north" }, "body": "foreign",
    });
    let export = damper(&vhost, "failed export q --all").success();
    assert_eq!(serde_json::from_str::<Value>(&export).unwrap(), original);
    assert_eq!(exported(&vhost, "q"), [""; 0], "the exchange of the copy does not make it q's");
}
