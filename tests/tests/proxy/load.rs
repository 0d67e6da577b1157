//! Shedding under real load. These measure, so they need an optimised build and a quiet machine.
//!
//! ```sh
//! cargo build --release
//! export TEST_DAMPER=$PWD/target/release/damper RUST_TEST_THREADS=1
//! tests/run --test proxy load:: -- --ignored --nocapture
//! ```

use std::collections::VecDeque;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use damper_tests::{Damper, Raw, Vhost, eventually_eq};
use serde_json::json;

use crate::publishers::{Confirming, numbered, publish_frames};
use crate::throttle::Throttle;

const LOADING_LASTS: Duration = Duration::from_secs(4);
const PUBLISHERS: usize = 40;
const OVERLOAD_LASTS: Duration = Duration::from_secs(20);

/// Publishes as fast as the socket takes it, never waiting for a confirm. Returns how many.
fn load(damper: &Damper, queue: &str, size: usize, confirms: bool) -> usize {
    let batch = ((64 << 10) / size).max(1);
    let frames = publish_frames(queue, &numbered(0, size)).repeat(batch);
    let began = Instant::now();
    let mut raw = Raw::connect(&damper.endpoint);
    let batches = (0..).take_while(|_| began.elapsed() < LOADING_LASTS);
    if !confirms {
        let sent = batches.map(|_| raw.send_bytes(&frames)).count() * batch;
        raw.qos(1);
        return sent;
    }
    let mut publisher = Confirming::on(raw);
    for _ in batches {
        (0..batch).for_each(|_| _ = publisher.count_one());
        publisher.raw.send_bytes(&frames);
        publisher.listen(Duration::from_micros(100));
    }
    publisher.await_answers();
    publisher.acked.len()
}

#[test]
#[ignore = "a measurement: it loads the broker fully for minutes"]
fn a_healthy_broker_never_refuses_a_bulk_loader() {
    let vhost = Vhost::fresh();
    let largest = if vhost.broker.version().0 >= 4 { 16 << 20 } else { 128 << 20 };
    let mut refused = Vec::new();
    for kind in ["classic", "quorum"] {
        for (size, loaders) in [(100, 1), (100, 4), (64 << 10, 1), (1 << 20, 4), (largest, 1)] {
            for confirms in [false, true] {
                let damper = vhost.damper("");
                let began = Instant::now();
                let case = format!("{kind}, {loaders} × {size} B, confirms {confirms}");
                vhost.declare_with("q", json!({ "x-queue-type": kind }));
                let outcomes = thread::scope(|scope| {
                    let threads =
                        Vec::from_iter((0..loaders).map(|_| scope.spawn(|| load(&damper, "q", size, confirms))));
                    Vec::from_iter(threads.into_iter().map(|thread| thread.join()))
                });
                let sent = outcomes.iter().flatten().sum::<usize>();
                let shed = damper.metric("damper_shed_total", &[]);
                println!("{case}: {sent} messages in {:.1?}, {} refused", began.elapsed(), shed.abs());
                if shed > 0.0 || outcomes.iter().any(Result::is_err) {
                    refused.push(format!("{case}\n{}", damper.log()));
                } else {
                    eventually_eq("messages that arrived", sent, || vhost.depth("q"));
                }
                vhost.delete("q");
            }
        }
    }
    assert!(refused.is_empty(), "{}", refused.join("\n"));
}

/// Keeps `window` publishes in flight until `end`. Returns how many it offered, how many were acked by then, and the
/// longest wait for an answer.
fn offer(publisher: &mut Confirming, window: usize, end: Instant) -> (usize, usize, Duration) {
    let mut waiting = VecDeque::new();
    let mut longest = Duration::ZERO;
    let mut offered = 0;
    while Instant::now() < end {
        while waiting.len() < window {
            waiting.push_back((Instant::now(), publisher.send("q")));
            offered += 1;
        }
        publisher.receive();
        longest = longest.max(waiting[0].0.elapsed());
        waiting.retain(|(_, number)| publisher.unanswered.contains(number));
        sleep(Duration::from_millis(1));
    }
    (offered, publisher.acked.len(), longest)
}

#[test]
#[ignore = "a measurement: it asserts on time, and takes over a minute"]
fn a_slow_broker_is_kept_busy_and_no_call_hangs() {
    let mut outcomes = Vec::new();
    for (capacity, window) in [(10, 1), (25, 1), (100, 10), (500, 50)] {
        let vhost = Vhost::fresh();
        vhost.declare("q");
        let throttle = Throttle::to(&vhost.direct);
        let damper = Damper::start(&throttle.endpoint, "");
        let mut publishers = [(); PUBLISHERS].map(|()| Confirming::connect(&damper.endpoint));
        throttle.slow_down(capacity * publish_frames("q", &numbered(0, publishers[0].size)).len());

        let end = Instant::now() + OVERLOAD_LASTS;
        let results = thread::scope(|scope| {
            let threads = publishers.each_mut().map(|publisher| scope.spawn(move || offer(publisher, window, end)));
            threads.map(|thread| thread.join().unwrap())
        });
        let (offered, acked, longest) = results
            .into_iter()
            .fold((0, 0, Duration::ZERO), |all, one| (all.0 + one.0, all.1 + one.1, all.2.max(one.2)));
        let share = acked as f64 / (capacity as f64 * OVERLOAD_LASTS.as_secs_f64());
        println!(
            "{capacity} a second, {window} in flight each: {offered} offered, {acked} acked ({:.0}% of capacity), \
             longest call {longest:.2?}",
            share * 100.0
        );
        outcomes.push((share, longest));
    }
    assert!(outcomes.iter().all(|(share, longest)| *share >= 0.8 && longest.as_secs_f64() < 1.5), "{outcomes:?}");
}
