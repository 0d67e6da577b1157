//! Receipts, and `damper audit`.

use damper_tests::{bodies, eventually, run};
use serde_json::{Value, json};

use crate::fixtures::{Running, command, damper, fed, fresh_queues, objects, park, parked};

#[test]
fn each_change_leaves_one_receipt_and_a_look_leaves_none() {
    let vhost = fresh_queues();
    for id in ["1", "2", "3"] {
        vhost.publish_with("", "q.failed", &parked(json!({})).with_message_id(id.into()), [id]);
    }
    assert!(damper(&vhost, "audit").success().contains("no receipts"));
    let third = damper(&vhost, "failed export q --id 3").success();
    for line in [
        "failed list q",
        "failed replay q --dry-run",
        "failed edit q --id 1 --set-header a=b --yes",
        "failed purge q --id 3 --yes",
        "failed replay q --limit 5",
    ] {
        damper(&vhost, line).success();
    }
    fed(&vhost.direct, "failed import q", third).success();
    ["pause q", "resume q", "retry q", "release q"].iter().for_each(|line| _ = damper(&vhost, line).success());

    let receipts = objects(damper(&vhost, "audit --json"));
    let gist: Value = receipts.iter().map(|it| json!([it["action"], it["count"], it["filter"], it["ids"]])).collect();
    let expected = json!([
        ["edit", 1, "--id 1", ["1"]],
        ["purge", 1, "--id 3", ["3"]],
        ["replay", 2, "--limit 5", ["2", "1"]],
        ["import", 1, "", ["3"]],
        ["pause", 0, "", []],
        ["resume", 0, "", []],
        ["retry", 0, "", []],
        ["release", 0, "", []],
    ]);
    assert_eq!(gist, expected);
    for receipt in &receipts {
        assert_eq!(
            json!([receipt["user"], receipt["verified"], receipt["queue"], receipt["outcome"]]),
            json!([vhost.direct.user, true, "q", "done"])
        );
    }
    assert_eq!(objects(damper(&vhost, "audit --json")), receipts);
    assert_eq!(damper(&vhost, "audit").stderr, "");
    assert_eq!(vhost.queue_info("damper.audit")["arguments"]["x-max-length"], 10_000);
}

#[test]
fn a_login_that_may_not_write_one_acts_all_the_same_and_gets_it_on_standard_error() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), ["a"]);
    let login = vhost.user("^q", "^q", "^q");
    let ran = run(&mut command(&login, "failed replay q"));
    let receipt: Value = serde_json::from_str(ran.stderr.lines().last().unwrap()).unwrap();
    assert!(ran.stderr.contains("warning: this receipt is not in the broker") && !ran.stderr.contains(&login.password));
    assert_eq!(json!([receipt["user"], receipt["count"]]), json!([login.user, 1]));
    assert!(ran.success().contains("Replayed 1 message"));
}

#[test]
fn a_killed_replay_leaves_a_trace_and_a_receipt_that_anyone_could_write_says_so() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), bodies("m", 50));
    let replay = Running::start(&vhost, "failed replay q --rate 2");
    eventually("it has begun", || vhost.depth("q") > 0);
    drop(replay);
    let stored = include_str!("released/receipt-1.json");
    vhost.publish("damper.audit", [stored, "not a receipt"]);
    let receipts = objects(damper(&vhost, "audit --json"));
    assert_eq!(
        (&receipts[0]["outcome"], &receipts[1..]),
        (&json!("unfinished"), &[serde_json::from_str(stored).unwrap()][..])
    );
    assert!(damper(&vhost, "audit").success().contains("ops (unverified)"));
}
