//! Act two: a dependency that is down for longer than five attempts last.

use std::time::{Duration, Instant};

use damper_tests::{Answer, App, Damper, Endpoint};

use crate::{Interrupted, Queue, compare, seconds, watch};

const OUTAGE: Duration = Duration::from_secs(20);
const EVERY: Duration = Duration::from_millis(500);
/// Half a second apart, so the last few come after the recovery.
const ORDERS: usize = 44;
const LONGEST_RECOVERY: Duration = Duration::from_secs(60);

struct Run {
    queue: Queue,
    app: App,
}

pub fn show(broker: &Endpoint) -> Result<(), Interrupted> {
    println!("\nAct two: an outage that heals by itself\n");
    println!("  Two orders come each second. The consumer's database is down for {} seconds.", OUTAGE.as_secs());
    println!("  One consumer goes straight to the broker, and another through damper with its defaults...");

    let damper = Damper::start(broker, "");
    let back_at = Instant::now() + OUTAGE;
    let mut runs = [broker, &damper.endpoint].map(|endpoint| {
        let queue = Queue::declare(broker);
        let handler = move |_: &_| if Instant::now() < back_at { Answer::Requeue } else { Answer::Ack };
        Run { app: App::start(endpoint, &queue.name, 10, handler), queue }
    });
    for order in 0..ORDERS {
        runs.iter().for_each(|run| run.queue.client.publish(&run.queue.name, [format!("order-{order}")]));
        watch(EVERY, || false)?;
    }
    watch(LONGEST_RECOVERY, || runs.iter().all(|run| run.app.acked().len() >= ORDERS))?;
    runs.iter_mut().for_each(|run| run.app.stop());

    compare(&runs[0], &runs[1], |run| {
        let seen = run.app.seen();
        let handled = run.app.acked().len();
        let last_of_the_outage = seen.iter().filter(|order| order.sighting > 1).map(|order| order.at).max();
        [
            ("calls on the dead database", (seen.len() - handled).to_string()),
            ("orders handled", format!("{handled} of {ORDERS}")),
            ("caught up after the recovery in", last_of_the_outage.map_or("-".to_owned(), |at| seconds(at - back_at))),
            ("parked in the failed queue", run.queue.parked().to_string()),
        ]
    });
    Ok(())
}
