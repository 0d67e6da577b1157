//! The real session, mover and policy in virtual time, between a model broker and model apps.
//! `docs/simulation.md` says what is checked, and how to replay a failure.

mod app;
mod audit;
mod broker;
mod env;
mod net;
mod scenario;
mod sidecar;
mod world;

use std::collections::BTreeMap;

use scenario::Scenario;

const SEEDS_BY_DEFAULT: u64 = 500;
/// A debug build would take minutes over the full size.
const OUTAGE_MESSAGES: u64 = if cfg!(debug_assertions) { 5_000 } else { 200_000 };

fn variable(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().parse().unwrap_or_else(|_| panic!("{name} is {value:?}; set it to a whole number")))
}

#[test]
fn short_seeds_keep_every_promise() {
    if let Some(seed) = variable("SIM_SEED") {
        let scenario = Scenario::short(seed);
        println!("{scenario:?}");
        return println!("{:?}", world::run(&scenario, true).unwrap());
    }
    let (first, count) = (variable("SIM_FIRST").unwrap_or(0), variable("SIM_SEEDS").unwrap_or(SEEDS_BY_DEFAULT));
    let (mut broken, mut sums) = (BTreeMap::<String, Vec<u64>>::new(), [0; 5]);
    for seed in first..first + count {
        match world::run(&Scenario::short(seed), false) {
            Ok(run) => {
                let counts = [run.calls, run.parked, run.duplicates, run.nacked_publishes, run.refused_channels];
                sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
            Err(violation) => broken.entry(violation.split(": ").next().unwrap().to_owned()).or_default().push(seed),
        }
    }
    println!("{count} seeds; calls, parked, duplicates, nacked publishes, refused channels: {sums:?}");
    for (violation, seeds) in &broken {
        println!("{violation}: {} seeds, first {:?}", seeds.len(), &seeds[..seeds.len().min(8)]);
    }
    assert!(broken.is_empty(), "promises were broken; replay a seed with SIM_SEED");
    assert!(count < SEEDS_BY_DEFAULT || !sums.contains(&0), "the seeds no longer reach every outcome");
}

#[test]
fn a_seed_replays_exactly() {
    for scenario in (0..20).map(Scenario::short) {
        assert_eq!(world::run(&scenario, false), world::run(&scenario, false), "seed {}", scenario.seed);
    }
}

#[test]
fn an_ack_before_the_confirm_is_caught() {
    let forged = |seed| world::run(&Scenario { forges_confirms: true, ..Scenario::short(seed) }, false);
    let caught = (0..40).filter(|seed| forged(*seed).is_err_and(|violation| violation.starts_with("lost"))).count();
    assert!(caught >= 20, "only {caught} of 40 seeds noticed");
}

#[test]
fn a_long_outage_parks_few_and_spares_the_dependency() {
    let count = variable("SIM_OUTAGE_MESSAGES").unwrap_or(OUTAGE_MESSAGES);
    let totals = world::run(&Scenario::outage(count as u32), false).unwrap();
    println!("{count} messages; {} parked; {} calls on the dead dependency", totals.parked, totals.failures);
    // Each message is tried once, and retries trickle at 5 a second. Parking one takes four of them.
    let retries = 5 * 20 * 60 + 1;
    assert!(totals.failures <= count + retries && totals.parked <= retries / 4, "{totals:?}");
    assert_eq!(totals.calls - totals.failures + totals.parked, count);
}
