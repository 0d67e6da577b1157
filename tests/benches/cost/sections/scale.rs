//! Whether a message costs more when there is more to keep track of.

use std::time::Duration;

use crate::hop::{Hop, Via};
use crate::load::{Load, Run};
use crate::report::{Bound, Figure, Table, Target};
use crate::rig::Rig;
use crate::stand_in::StandIn;

/// What still counts as the same cost, given the spread between rounds.
const SAME_COST: Bound = Bound::AtMost(1.1);

pub fn run(rig: &Rig) -> Vec<Target> {
    println!("## More queues, connections and prefetch\n");
    println!(
        "1 KiB against the stand-in broker. Only the named quantity changes: each consumer has the same number of"
    );
    println!("messages on the way, and fills a larger prefetch with deliveries that it has not acked yet.\n");
    let base = rig.load_for_millis(600);
    let head_start = |queues| base.head_start + Duration::from_micros(600) * queues as u32;
    let by_tens = Load { window: 10, batch: 10, ..base };
    let queues = [10, 100, 1_000].map(|n| (n, Load { queues_a_pair: n, head_start: head_start(n), ..base }));
    let connections = [10, 100, 1_000].map(|n| (n, Load { pairs: n / 2, head_start: head_start(n / 2), ..by_tens }));
    let prefetch = [10, 1_000, 10_000].map(|n| (n, Load { held: n - by_tens.window, ..by_tens }));

    let mut table = Table::new("The proxy's CPU a message, in µs:", &["Load", "HAProxy", "damper", "× HAProxy"]);
    let mut targets = Vec::new();
    for (quantity, steps) in [("Queues", queues), ("Busy connections", connections), ("Prefetch", prefetch)] {
        let turns: [_; 6] = std::array::from_fn(|at| (steps[at / 2].1, Via::PROXIES[at % 2]));
        let runs = rig.in_turns(turns, |(load, via)| {
            let broker = StandIn::start();
            load.run(&Hop::start(via, &broker.upstream()))
        });
        let costs = runs.map(|runs| Figure::of(&runs, Run::cpu_micros));
        let mut previous = None;
        for ((count, _), [theirs, ours]) in steps.into_iter().zip(costs.as_chunks().0) {
            table.row(&format!("{quantity}: {count}"), [theirs, ours, &ours.over(theirs)]);
            if let Some((fewer, cost)) = previous.replace((count, ours)) {
                let name = format!("{quantity}: CPU a message at {count}, × that at {fewer}");
                targets.push(Target::new(name, ours.over(cost), SAME_COST, Bound::None));
            }
        }
    }
    table.print();
    targets
}
