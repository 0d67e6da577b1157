//! Resident memory over a long storm.
//!
//! ```sh
//! cargo build --release
//! export TEST_DAMPER=$PWD/target/release/damper RUST_TEST_THREADS=1
//! tests/run --test proxy soak:: -- --ignored --nocapture
//! ```

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use damper_tests::{Answer, App, Args, Endpoint, QUICK, Raw, Received, Vhost, eventually_eq};

use crate::publishers::Confirming;

const MINUTES: u32 = 10;
const TICK: Duration = Duration::from_millis(100);
const MESSAGES_A_TICK: usize = 10;
/// What the allocator's own drift may add after the first minute.
const FLAT_KIB: u64 = 1024;

#[test]
#[ignore = "takes ten minutes"]
fn memory_stays_flat_in_a_storm_with_connections_coming_and_going() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("orders");
    let apps = [(); 3].map(|()| App::start(&damper.endpoint, "orders", 10, handle));
    println!("idle: {} KiB", damper.resident_kib());

    let end = Instant::now() + MINUTES * Duration::from_secs(60);
    let (resident, sent, visits) = thread::scope(|scope| {
        let publisher = scope.spawn(|| every_tick(end, publisher(&damper.endpoint)) * MESSAGES_A_TICK);
        let visitor = scope.spawn(|| every_tick(end, |number| visit(&damper.endpoint, number)));
        let after_minute = |minute| {
            sleep(Duration::from_secs(60));
            let kib = damper.resident_kib();
            println!("minute {minute}: {kib} KiB");
            kib
        };
        (Vec::from_iter((1..=MINUTES).map(after_minute)), publisher.join().unwrap(), visitor.join().unwrap())
    });

    let poison = sent / MESSAGES_A_TICK;
    eventually_eq("poison parked", true, || vhost.depth("orders.failed") >= poison);
    let acked = || apps.iter().flat_map(App::acked).collect::<std::collections::HashSet<_>>().len();
    eventually_eq("healthy messages acked", sent - poison, acked);
    println!("{sent} messages, {} parked, {visits} passing connections", vhost.depth("orders.failed"));
    assert!(resident[resident.len() - 1] <= resident[0] + FLAT_KIB, "KiB after each minute: {resident:?}");
}

fn handle(message: &Received) -> Answer {
    match message.body.split('-').next() {
        Some("poison") => Answer::Requeue,
        Some("crash") => Answer::Crash,
        _ => Answer::Ack,
    }
}

/// Returns the number of ticks.
fn every_tick(end: Instant, mut act: impl FnMut(usize)) -> usize {
    let ticks = (0..).take_while(|_| Instant::now() < end);
    ticks.map(&mut act).inspect(|()| sleep(TICK)).count()
}

/// One message in each tick fails, now and then by killing its consumer.
fn publisher(endpoint: &Endpoint) -> impl FnMut(usize) {
    let mut publisher = Confirming::connect(endpoint);
    move |tick| {
        for index in 0..MESSAGES_A_TICK {
            let kind = match (index, tick % 100) {
                (0, 0) => "crash",
                (0, _) => "poison",
                _ => "healthy",
            };
            damper_tests::eventually("a publish is acked", || {
                let number = publisher.count_one();
                publisher.raw.publish("orders", format!("{kind}-{tick}-{index:<500}"));
                publisher.await_answers();
                publisher.acked.contains(&number)
            });
        }
    }
}

/// A short connection with a temporary queue of its own. Every other one dies holding its message.
fn visit(endpoint: &Endpoint, number: usize) {
    let mut raw = Raw::connect(endpoint);
    let queue = format!("visitor-{number}");
    let exclusive = 4;
    raw.expect(Args::method(50, 10).u16(0).short(&queue).u8(exclusive).long([]));
    raw.consume(&queue);
    raw.publish(&queue, format!("visit-{number}"));
    let tag = raw.delivery().tag();
    if number.is_multiple_of(2) {
        raw.ack(tag);
        raw.close();
    }
}
