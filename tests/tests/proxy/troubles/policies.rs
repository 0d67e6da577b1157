//! A broker policy applies to damper's queues too.

use super::*;

#[test]
fn a_policy_for_everything_hides_no_unroutable_copy() {
    let (vhost, damper) = scene(QUICK);
    vhost.declare("sink");
    vhost.declare_exchange("catch-all", ExchangeKind::Fanout);
    vhost.bind("sink", "catch-all", "");
    vhost.policy("all", ".*", json!({ "alternate-exchange": "catch-all", "dead-letter-exchange": "catch-all" }));
    let app = App::start(&damper.endpoint, "q", 10, handler);
    assert_copies_again(&vhost, &damper, &app);
    await_topology(&vhost);
    vhost.delete(FAILED);
    vhost.publish("q", ["poison"]);
    assert_parked(&vhost, &app);
    assert_eq!(vhost.depth("sink"), 0);
}

#[test]
fn a_policy_that_expires_the_wait_queue_sends_its_messages_back() {
    let (vhost, damper) = scene(&retry(3, "10m"));
    vhost.policy("short", "wait", json!({ "message-ttl": 2000 }));
    let mut app = App::start(&damper.endpoint, "q", 0, |_| Answer::Requeue);
    await_topology(&vhost);
    vhost.publish("q", bodies("job", 20));
    crate::incident::await_waiting(&vhost, 20);
    app.stop();
    // With no window to hold them, they expire.
    drop(damper);
    eventually_eq("messages back in q", 20, || vhost.depth("q"));
    let damper = vhost.damper(QUICK);
    let app = App::start(&damper.endpoint, "q", 0, |_| Answer::Ack);
    eventually_eq("successes", sorted(bodies("job", 20)), || sorted(app.acked()));
    app.seen().iter().for_each(|message| assert_eq!(message.headers, json!({ "x-damper-attempts": 1 })));
}

#[test]
fn a_policy_with_a_length_limit_loses_nothing() {
    let (vhost, damper) = scene(&retry(2, "100ms"));
    vhost.policy("all", "^q\\.", json!({ "max-length": 5 }));
    vhost.publish("q", bodies("poison", 40));
    let app = App::start(&damper.endpoint, "q", 0, handler);
    eventually_eq("attempts", [2; 40], || app.attempts("poison"));
    await_trouble(&damper, "failed-queue-full");
    assert_eq!(texts(&vhost.take(FAILED, 40)), sorted(bodies("poison", 40)));
}
