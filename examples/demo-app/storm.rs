//! Act one: a consumer that requeues whatever it cannot handle.

use std::time::{Duration, Instant};

use damper_tests::{Answer, App, Damper, Endpoint, bodies, poison_gets};

use crate::{Interrupted, Queue, compare, seconds, watch};

const POISON: usize = 20;
const HEALTHY: usize = 1000;
const PREFETCH: u16 = 10;
/// The storm has no end of its own.
const STORM: Duration = Duration::from_secs(10);
const LONGEST_RUN: Duration = Duration::from_secs(60);

struct Run {
    watched: Duration,
    poison_deliveries: usize,
    healthy_handled: usize,
    healthy_done_after: Option<Duration>,
    parked: usize,
}

pub fn show(broker: &Endpoint) -> Result<(), Interrupted> {
    println!("\nAct one: a retry storm\n");
    println!("  {POISON} poison messages are queued ahead of {HEALTHY} healthy ones.");
    println!("  The consumer has a prefetch of {PREFETCH}, and requeues each message that it fails on.\n");

    println!("  Straight to the broker, for {} seconds...", STORM.as_secs());
    let without = run(&Queue::declare(broker), broker, STORM)?;

    println!("  The same consumer through damper with its defaults, until the poison is parked...");
    let queue = Queue::declare(broker);
    let damper = Damper::start(broker, "");
    let with = run(&queue, &damper.endpoint, LONGEST_RUN)?;

    compare(&without, &with, |run| {
        [
            ("watched for", seconds(run.watched)),
            ("poison deliveries", run.poison_deliveries.to_string()),
            ("healthy messages handled", run.healthy_handled.to_string()),
            ("all healthy ones handled after", run.healthy_done_after.map_or("not reached".to_owned(), seconds)),
            ("parked in the failed queue", run.parked.to_string()),
        ]
    });
    Ok(())
}

fn run(queue: &Queue, endpoint: &Endpoint, limit: Duration) -> Result<Run, Interrupted> {
    queue.client.publish(&queue.name, bodies("poison", POISON).into_iter().chain(bodies("healthy", HEALTHY)));

    let start = Instant::now();
    let mut app = App::start(endpoint, &queue.name, PREFETCH, poison_gets(Answer::Requeue));
    // Asking about the failed queue before it exists would fill the broker's log.
    watch(limit, || app.acked().len() >= HEALTHY && queue.parked() >= POISON)?;
    app.stop();
    let watched = start.elapsed();

    let (poison, healthy): (Vec<_>, Vec<_>) = app.seen().into_iter().partition(|seen| seen.body.starts_with("poison"));
    Ok(Run {
        watched,
        poison_deliveries: poison.len(),
        healthy_handled: app.acked().len(),
        healthy_done_after: healthy.get(HEALTHY - 1).map(|last| last.at - start),
        parked: queue.parked(),
    })
}
