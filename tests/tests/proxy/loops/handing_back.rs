//! Failures that look like housekeeping: `basic.recover`, and a requeue before a cancel.

use std::time::Duration;

use damper_codec::Method;
use damper_tests::{Args, QUICK, Raw, bodies, eventually, sorted};

use super::assert_poison_is_parked_alone;
use crate::incident::{FAILED, scene};

const A_MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_recover_loop_is_capped_with_any_prefetch() {
    for (prefetch, most) in [(1, 4), (10, 5)] {
        let (vhost, damper) = scene(QUICK);
        vhost.publish("q", [vec!["poison".to_owned()], bodies("ok", 5)].concat());
        let mut worker = crate::incident::consumer(&damper.endpoint, prefetch);
        let mut runs = 0;
        let mut done = Vec::new();
        eventually("the poison is parked and the rest are done", || {
            match worker.try_receive(A_MOMENT) {
                Some(delivery) if delivery.body() == "poison" => {
                    runs += 1;
                    worker.send(Args::method(60, 110).u8(1));
                    // What was delivered before it is void.
                    while worker.receive().method() != Method::RecoverOk {}
                }
                Some(delivery) => (worker.ack(delivery.tag()), done.push(delivery.body())).0,
                None => {}
            }
            done.len() == 5 && vhost.depth(FAILED) > 0
        });
        assert!(runs <= most, "{runs} runs with a prefetch of {prefetch}");
        assert_eq!(sorted(done), bodies("ok", 5));
        assert_poison_is_parked_alone(&vhost, "requeue-loop");
    }
}

#[test]
fn a_recover_loop_costs_each_replica_two_runs_and_no_whole_cap() {
    // A redelivery counts only if it comes no sooner than the last run took, so the backoff outlasts any slow run.
    let config = format!("{}max_backoff = \"2s\"", crate::incident::retry(8, "2s"));
    let (vhost, first) = scene(&config);
    let dampers = [first, vhost.damper(&config), vhost.damper(&config)];
    let mut workers = dampers.each_ref().map(|it| crate::incident::consumer(&it.endpoint, 1));
    let mut runs = 0;
    vhost.publish("q", ["poison"]);
    eventually("it is parked", || {
        for worker in &mut workers {
            if worker.try_receive(A_MOMENT / 10).is_some() {
                runs += 1;
                worker.call(Args::method(60, 110).u8(1));
            }
        }
        vhost.depth(FAILED) > 0
    });
    assert!((9..=8 + 2 * 3).contains(&runs), "{runs} runs");
}

/// A worker that gets one message, hands it back and exits. Returns whether it got one.
fn hand_back_and_exit(endpoint: &damper_tests::Endpoint, cancels_first: bool) -> bool {
    let mut worker = Raw::connect(endpoint);
    worker.send(Args::consume("q", "worker", true));
    let Some(delivery) = worker.try_receive(Duration::from_secs(1)) else { return false };
    let mut frames = [Args::reject(delivery.tag(), true).frame(1), Args::cancel("worker").frame(1)];
    frames.rotate_left(cancels_first.into());
    worker.send_bytes(&frames.concat());
    worker.receive_where(|answer| matches!(answer.method(), Method::CancelOk { .. }));
    worker.close();
    true
}

#[test]
fn a_requeue_before_a_cancel_counts_from_the_third_and_one_after_it_never() {
    let (vhost, damper) = scene(QUICK);
    vhost.publish("q", ["poison"]);
    assert!((0..6).all(|_| hand_back_and_exit(&damper.endpoint, true)));
    assert_eq!(damper.metric("damper_rejects_total", &[("kind", "requeue")]), 0.0);
    let mut runs = 0;
    eventually("it is parked", || {
        runs += usize::from(hand_back_and_exit(&damper.endpoint, false));
        vhost.depth(FAILED) > 0
    });
    assert_eq!(runs, 2 + 3);
    assert_poison_is_parked_alone(&vhost, "requeue-loop");
}
