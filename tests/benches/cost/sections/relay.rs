//! Healthy traffic through RabbitMQ.

use std::time::Duration;

use super::SIZES;
use crate::hop::{Upstream, Via};
use crate::load::{Load, Run};
use crate::report::{Bound, Figure, Table, Target};
use crate::rig::Rig;

struct Case {
    name: String,
    load: Load,
    upstream: Upstream,
    has_targets: bool,
}

fn cases(rig: &Rig, plain: &Upstream, base: Load) -> Vec<Case> {
    let tls = rig.rabbit.with_tls(plain);
    let mut cases = Vec::new();
    for (variant, confirms, upstream) in [("", false, plain), (", confirms", true, plain), (", TLS", false, &tls)] {
        cases.extend(SIZES.map(|(name, size)| Case {
            name: format!("{name}{variant}"),
            load: Load { size, confirms, ..base },
            upstream: upstream.clone(),
            has_targets: variant.is_empty() && size >= 1024,
        }));
    }
    cases
}

pub fn throughput(rig: &Rig) -> Vec<Target> {
    let (major, minor) = rig.rabbit.broker.version();
    println!("## Through RabbitMQ {major}.{minor}\n");
    println!("One publisher, one classic queue, and one consumer with prefetch 250 that acks each message singly.");
    println!("With TLS, each proxy takes plain TCP and speaks TLS 1.3 to the broker.\n");
    let mut cpu = Table::new("The proxy's CPU a message, in µs:", &["Load", "HAProxy", "damper", "× HAProxy"]);
    let mut rates = Table::new("Messages a second:", &["Load", "Direct", "HAProxy", "damper", "× HAProxy"]);
    let ((_vhost, upstream), mut targets) = (rig.rabbit.vhost(), Vec::new());
    for Case { name, load, upstream, has_targets } in cases(rig, &upstream, rig.load_for_millis(700)) {
        let runs = rig.compare(Via::ALL, &upstream, load);
        let [_, their_cpu, our_cpu] = runs.each_ref().map(|runs| Figure::of(runs, Run::cpu_micros));
        let [direct, theirs, ours] = runs.each_ref().map(|runs| Figure::of(runs, Run::rate));
        let (cost, speed) = (our_cpu.over(&their_cpu), ours.over(&theirs));
        cpu.row(&name, [&their_cpu, &our_cpu, &cost]);
        rates.row(&name, [&direct, &theirs, &ours, &speed]);
        if has_targets {
            targets.extend([
                Target::new(format!("CPU a message, {name}, × HAProxy"), cost, Bound::AtMost(1.0), Bound::AtMost(0.7)),
                Target::new(format!("Throughput, {name}, × HAProxy"), speed, Bound::AtLeast(1.0), Bound::None),
                Target::new(
                    format!("Throughput, {name}, × direct"),
                    ours.over(&direct),
                    Bound::None,
                    Bound::AtLeast(1.0),
                ),
            ]);
        }
    }
    cpu.print();
    rates.print();
    targets
}

pub fn latency(rig: &Rig) -> Vec<Target> {
    println!("## At 1,000 messages a second through RabbitMQ\n");
    let mut tables = [50, 99].map(|percentile| {
        let title = format!("From publish to delivery, p{percentile} in µs:");
        (percentile, Table::new(&title, &["Load", "Direct", "HAProxy adds", "damper adds"]))
    });
    let mut cpu = Table::new("The proxy's CPU a message, in µs:", &["Load", "HAProxy", "damper", "× HAProxy"]);
    let ((_vhost, upstream), mut targets) = (rig.rabbit.vhost(), Vec::new());
    let paced = Load { batch: 1, pause: Some(Duration::from_millis(1)), ..rig.load_for_millis(800) };
    for Case { name, load, upstream, has_targets } in cases(rig, &upstream, paced) {
        let runs = rig.compare(Via::ALL, &upstream, load);
        for (percentile, table) in &mut tables {
            let [direct, theirs, ours] =
                runs.each_ref().map(|runs| Figure::of(runs, |run| run.latency_micros(*percentile)));
            table.row(&name, [&direct, &theirs.minus(&direct), &ours.minus(&direct)]);
            if has_targets && *percentile == 99 {
                let name = format!("p99 latency, {name}, µs over HAProxy's");
                targets.push(Target::new(name, ours.minus(&theirs), Bound::AtMost(100.0), Bound::AtMost(0.0)));
            }
        }
        let [_, theirs, ours] = runs.each_ref().map(|runs| Figure::of(runs, Run::cpu_micros));
        cpu.row(&name, [&theirs, &ours, &ours.over(&theirs)]);
    }
    tables.into_iter().for_each(|(_, table)| table.print());
    cpu.print();
    targets
}
