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

#[test]
fn a_policy_that_drops_the_head_of_a_full_failed_queue_loses_nothing() {
    let config = format!("{}[failed]\nmax_messages = 10", retry(2, "100ms"));
    let (vhost, first) = scene(&config);
    vhost.policy("all", ".*", json!({ "overflow": "reject-publish-dlx" }));
    let second = vhost.damper(&config);
    let apps = [&first, &second].map(|damper| App::start(&damper.endpoint, "q", 5, handler));
    vhost.publish("q", bodies("poison", 40));
    eventually_eq("attempts", 80, || apps.iter().flat_map(|app| app.attempts("poison")).sum::<usize>());
    await_trouble(&first, "failed-queue-full");
    assert_eq!(texts(&vhost.take(FAILED, 40)), sorted(bodies("poison", 40)));
}

#[test]
fn a_failed_queue_of_the_teams_own_keeps_its_own_bound() {
    let (vhost, damper) = scene(&format!("{}[failed]\nmax_messages = 2", retry(1, "100ms")));
    vhost.declare_with(FAILED, json!({ "x-max-length": 5 }));
    vhost.publish("q", bodies("poison", 20));
    let _app = App::start(&damper.endpoint, "q", 5, handler);
    await_trouble(&damper, "failed-queue-full");
    assert_eq!(vhost.depth(FAILED), 5);
    assert_eq!(texts(&vhost.take(FAILED, 20)), sorted(bodies("poison", 20)));
}

#[test]
fn a_policys_own_dropping_limit_ends_the_parking_where_the_api_shows_it() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.policy("small", "failed$", json!({ "max-length": 5, "overflow": "drop-head" }));
    vhost.policy("noticeable", "^q$", json!({ "message-ttl": 59_000 }));
    let damper = crate::queue_facts::damper_with_api(&vhost, &retry(2, "100ms"));
    let app = App::start(&damper.endpoint, "q", 0, handler);
    vhost.publish("q", ["flaky"]);
    eventually_eq("the mode, once the API has answered", 1.0, || {
        damper.metric("damper_queue_mode", &[("mode", "hold")])
    });
    vhost.publish("q", bodies("poison", 20));
    eventually_eq("attempts", [2; 20], || app.attempts("poison"));
    await_trouble(&damper, "failed-queue-full");
    assert_eq!(texts(&vhost.take(FAILED, 20)), sorted(bodies("poison", 20)));
}

#[test]
fn parked_messages_that_expire_do_not_end_the_parking() {
    let (vhost, damper) = scene(&format!("{}[failed]\nretention = \"300ms\"", retry(1, "100ms")));
    let _app = App::start(&damper.endpoint, "q", 10, handler);
    for round in 1..=8 {
        vhost.publish("q", bodies("poison", 5));
        eventually_eq("parked", f64::from(5 * round), || damper.metric("damper_parked_total", &[]));
        eventually("some have expired", || vhost.depth(FAILED) < 5);
    }
    assert_eq!(damper.metric("damper_troubles_total", &[]), 0.0);
}

#[test]
fn the_sidecars_own_searches_spend_no_delivery_limit() {
    let config = format!("{}[failed]\nauto_replay = true\nretention = \"1h\"", retry(1, "100ms"));
    let (vhost, damper) = scene(&config);
    vhost.policy("limit", "failed$", json!({ "delivery-limit": 1 }));
    let app = App::start(&damper.endpoint, "q", 1, handler);
    vhost.publish("q", ["poison"]);
    vhost.take(FAILED, 1);
    drop((app, damper));
    vhost.publish(FAILED, bodies("foreign", 5));
    // Each new sidecar looks at the first message, and once it sees a success, at all five.
    for round in 1..=3 {
        let tap = damper_tests::Relay::tap(&vhost.direct);
        let mut damper = Damper::start(&tap.endpoint, &config);
        let app = App::start(&damper.endpoint, "q", 1, handler);
        vhost.publish("q", ["traffic"]);
        let looks = |recording: &damper_tests::Recording| {
            recording.from_server.windows(7).filter(|bytes| bytes == b"foreign").count()
        };
        eventually(&format!("search {round}"), || tap.recordings().iter().map(looks).sum::<usize>() >= 6);
        drop(app);
        damper.signal("TERM");
        assert!(damper.exit_status().success());
    }
    assert_eq!(texts(&vhost.take(FAILED, 5)), bodies("foreign", 5));
}
