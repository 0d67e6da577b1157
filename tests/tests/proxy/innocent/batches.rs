//! Consumers that fail many messages for the sake of one.

use std::time::{Duration, Instant};

use damper_codec::Outcome;
use damper_tests::{Incoming, PATIENCE, Raw, Vhost, bodies, sorted};

use super::PATIENT;
use crate::incident::{FAILED, consumer, scene, texts};

const BATCH: usize = 20;

fn publish(vhost: &Vhost, count: usize, poison_at: &[usize]) {
    let body = |at| format!("{}-{at}", if poison_at.contains(&at) { "poison" } else { "job" });
    vhost.publish("q", (0..count).map(body));
}

/// Returns the bodies that it acked.
fn settle(raw: &mut Raw, batch: Vec<Incoming>, is_multiple: bool) -> Vec<String> {
    let is_good = batch.iter().all(|message| !message.body().starts_with("poison"));
    let outcome = if is_good { Outcome::Ack } else { Outcome::Requeue };
    let skipped = batch.len().saturating_sub(1);
    for message in batch.iter().skip(if is_multiple { skipped } else { 0 }) {
        raw.settle(message.tag(), is_multiple, outcome);
    }
    batch.iter().filter(|_| is_good).map(Incoming::body).collect()
}

#[test]
fn only_the_culprits_of_a_batch_are_parked() {
    for is_multiple in [true, false] {
        let (vhost, damper) = scene(PATIENT);
        publish(&vhost, 100, &[7, 53]);
        let mut raw = consumer(&damper.endpoint, BATCH as u16);
        let mut done = Vec::new();
        let start = Instant::now();
        while (done.len() < 98 || vhost.depth(FAILED) < 2) && start.elapsed() < PATIENCE {
            let batch = (0..BATCH).map_while(|_| raw.try_receive(Duration::from_millis(100))).collect();
            done.extend(settle(&mut raw, batch, is_multiple));
        }
        assert_eq!(
            (done.len(), texts(&vhost.drain(FAILED))),
            (98, sorted(["poison-7", "poison-53"].map(String::from)))
        );
    }
}

#[test]
fn a_consumer_that_waits_for_a_full_batch_does_not_starve() {
    let (vhost, damper) = scene(&format!("{PATIENT}crash_window = \"1s\""));
    vhost.publish("q", bodies("job", BATCH));
    let mut raw = consumer(&damper.endpoint, BATCH as u16);
    for outcome in [Outcome::Requeue, Outcome::Requeue, Outcome::Ack] {
        let batch = Vec::from_iter((0..BATCH).map(|_| raw.delivery()));
        assert_eq!(sorted(batch.iter().map(Incoming::body)), sorted(bodies("job", BATCH)));
        raw.settle(batch[BATCH - 1].tag(), true, outcome);
    }
}
