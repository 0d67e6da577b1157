//! The bounds on what damper keeps in memory do not cost the cap or a prompt retry.

use damper_tests::{Answer, App, QUICK, bodies, eventually, eventually_eq, sorted, table};
use serde_json::json;

use crate::incident::{FAILED, await_topology, fails_once, persistent, retry, scene};

fn padded(count: usize, bytes: usize) -> Vec<String> {
    bodies("poison", count).into_iter().map(|name| format!("{name}-{}", "x".repeat(bytes))).collect()
}

#[test]
fn a_fresh_retry_is_not_stuck_behind_far_ones() {
    let (vhost, damper) = scene(&format!("{}max_backoff = \"1h\"", retry(50, "100ms")));
    let app = App::start(&damper.endpoint, "q", 100, fails_once);
    await_topology(&vhost);
    // After 20 attempts the next is at least half an hour away. They are more than the largest window.
    let veteran = json!({
        "x-damper-version": 1, "x-damper-queue": "q", "x-damper-attempts": 20, "x-damper-reason": "requeue-loop",
        "x-damper-exchange": "", "x-damper-routing-key": "q",
    });
    vhost.publish_with("", "q", &persistent().with_headers(table(&veteran)), bodies("far", 1300));
    vhost.publish("q", ["fresh"]);
    eventually_eq("successes", ["fresh"], || app.acked());
    assert_eq!(app.attempts("far"), [1; 1300]);
}

#[test]
fn waiting_messages_may_be_larger_than_the_window() {
    let (vhost, damper) = scene(&retry(2, "500ms"));
    vhost.publish("q", padded(3, 5 << 20).into_iter().chain(padded(6, 1 << 20)).chain(padded(30, 10)));
    let app = App::start(&damper.endpoint, "q", 0, |_| Answer::Requeue);
    eventually_eq("parked", 39, || vhost.depth(FAILED));
    assert_eq!(app.attempts("poison"), [2; 39]);
    let sizes = sorted(vhost.drain(FAILED).iter().map(|message| message.data.len() >> 20));
    assert_eq!(sizes, [vec![0; 30], vec![1; 6], vec![5; 3]].concat());
}

#[test]
fn bodies_past_the_memory_budget_are_still_capped() {
    for mode in ["wait", "hold"] {
        let (vhost, damper) = scene(&format!("{QUICK}mode = \"{mode}\"\n[limits]\nbody_memory = \"1MiB\""));
        let messages = [padded(60, 50_000), padded(1, 2 << 20)].concat();
        vhost.publish("q", &messages);
        let app = App::start(&damper.endpoint, "q", 0, |_| Answer::Requeue);
        eventually("all are parked", || vhost.depth(FAILED) >= 61);
        assert_eq!(app.attempts("poison"), [3; 61], "{mode}");
        assert!(sorted(vhost.drain(FAILED).into_iter().map(|message| message.body)) == sorted(messages));
    }
}

#[test]
fn a_retry_is_not_stuck_behind_what_cannot_be_parked() {
    let (vhost, damper) = scene(&format!("{}[failed]\nmax_messages = 1", retry(2, "100ms")));
    // More than a window.
    vhost.publish("q", padded(30, 200_000));
    let app = App::start(&damper.endpoint, "q", 1, |message| {
        if message.body == "fresh" { fails_once(message) } else { Answer::Requeue }
    });
    eventually_eq("failures", 60.0, || damper.metric("damper_rejects_total", &[]));
    vhost.publish("q", ["fresh"]);
    eventually_eq("successes", ["fresh"], || app.acked());
    assert_eq!(app.attempts("poison"), [2; 30]);
}
