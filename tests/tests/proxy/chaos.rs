//! Kills damper, the app and the broker at random during a storm, and accounts for every message.
//!
//! A long run: `TEST_CHAOS_KILLS=100 tests/run --test proxy chaos:: -- --nocapture`. `TEST_CHAOS_SEED` repeats the
//! order of the kills and the pauses between them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use damper_tests::{Endpoint, Received, Relay, Vhost, block_on, eventually, eventually_within};
use futures_lite::StreamExt;
use lapin::Connection;
use lapin::options::BasicNackOptions;
use serde_json::json;

use crate::incident::{disruptable_broker, retry};

const QUEUES: [&str; 2] = ["classic", "quorum"];
const BATCH: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Damper,
    App,
    Broker,
}

/// How often each published message has met an end: a success, or the failed queue.
type Ends = Arc<Mutex<BTreeMap<String, usize>>>;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.trim().parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn record_end(ends: &Ends, body: &str) {
    *ends.lock().unwrap().get_mut(body).expect("a message that nobody published") += 1;
}

/// lapin can leave a call unanswered when its connection dies under it.
fn promptly<T>(call: impl Future<Output = lapin::Result<T>>) -> Option<T> {
    block_on(async { tokio::time::timeout(Duration::from_secs(5), call).await }).ok()?.ok()
}

/// One life of an app. It ends with a cut socket, as `relay` is dropped.
fn live(relay: Relay, queue: &str, ends: &Ends, must_die: &AtomicBool, is_over: impl Fn() -> bool) -> Option<()> {
    let connection = promptly(Connection::connect(&relay.endpoint.url(), <_>::default()))?;
    let channel = promptly(connection.create_channel())?;
    promptly(channel.basic_qos(20, <_>::default()))?;
    let mut consumer = promptly(channel.basic_consume(queue.into(), "".into(), <_>::default(), <_>::default()))?;
    while !is_over() && connection.status().connected() {
        let next = block_on(async { tokio::time::timeout(Duration::from_millis(100), consumer.next()).await });
        let Ok(next) = next else { continue };
        let delivery = next?.ok()?;
        let message = Received::from(&delivery);
        let failures = message.headers["x-damper-attempts"].as_u64().unwrap_or(0);
        if must_die.swap(false, Relaxed) {
            relay.cut();
            // Dropping the connection before lapin sees the cut could still get a clean close through.
            while promptly(async { consumer.next().await.transpose() }).flatten().is_some() {}
            break;
        } else if message.body.starts_with("poison") || (message.body.starts_with("flaky") && failures < 2) {
            promptly(delivery.nack(BasicNackOptions { multiple: false, requeue: true }))?;
        } else {
            record_end(ends, &message.body);
            promptly(delivery.ack(<_>::default()))?;
        }
    }
    Some(())
}

/// The app runs until the sender is dropped.
fn start_app(endpoint: Endpoint, queue: &'static str, ends: Ends, must_die: Arc<AtomicBool>) -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let is_over = || receiver.try_recv() == Err(mpsc::TryRecvError::Disconnected);
        while !is_over() {
            live(Relay::to(&endpoint), queue, &ends, &must_die, is_over);
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    sender
}

fn publish_batch(vhost: &Vhost, ends: &Ends, round: u64) {
    for queue in QUEUES {
        let name = |number| format!("{}-{queue}-{round}-{number}", ["poison", "flaky", "healthy"][number % 3]);
        let batch: Vec<_> = (0..BATCH).map(name).collect();
        ends.lock().unwrap().extend(batch.iter().map(|body| (body.clone(), 0)));
        vhost.publish(queue, batch);
    }
}

#[test]
fn no_kill_loses_a_message() {
    let kills = variable("TEST_CHAOS_KILLS").unwrap_or(6);
    let seed = variable("TEST_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("TEST_CHAOS_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);

    let mut broker = disruptable_broker();
    let vhost = broker.vhost();
    vhost.declare("classic");
    // The queue's own limit would drop what many crashes hand back, with or without damper.
    vhost.declare_with("quorum", json!({ "x-queue-type": "quorum", "x-delivery-limit": 1_000_000 }));
    let mut sidecars = [(); 2].map(|()| vhost.damper(&format!("{}crash_window = \"1s\"", retry(4, "100ms"))));
    let ends = Ends::default();
    let must_die = Arc::<AtomicBool>::default();
    // A broker that is killed while it declares a quorum queue can leave that queue without a leader for good.
    QUEUES.iter().for_each(|queue| crate::incident::declare_dampers_queues(&vhost, queue));
    let apps: Vec<_> = (sidecars.iter().flat_map(|damper| QUEUES.map(|queue| (damper, queue))))
        .map(|(damper, queue)| start_app(damper.endpoint.clone(), queue, ends.clone(), must_die.clone()))
        .collect();

    eventually("damper serves its queues", || {
        QUEUES.iter().all(|queue| vhost.consumers(&format!("{queue}.damper-wait")) == 2)
    });
    std::thread::sleep(Duration::from_secs(2));

    let mut killed = BTreeMap::<Victim, u64>::new();
    let mut deck = Vec::new();
    for round in 0..kills {
        if deck.is_empty() {
            deck = [[Victim::Damper; 3].as_slice(), &[Victim::App; 2], &[Victim::Broker]].concat();
            random.shuffle(&mut deck);
        }
        let victim = deck.pop().unwrap();
        eventually("every app consumes", || QUEUES.iter().all(|queue| vhost.consumers(queue) >= 2));
        publish_batch(&vhost, &ends, round);
        std::thread::sleep(Duration::from_millis(random.u64(..400)));
        match victim {
            Victim::Damper => sidecars[random.usize(..2)].restart(),
            Victim::App => {
                must_die.store(true, Relaxed);
                publish_batch(&vhost, &ends, kills + round);
                eventually("an app dies", || !must_die.load(Relaxed));
            }
            Victim::Broker => {
                broker.kill();
                broker.boot();
            }
        }
        *killed.entry(victim).or_default() += 1;
    }

    let count = |ends_met: fn(usize) -> usize| ends.lock().unwrap().values().copied().map(ends_met).sum::<usize>();
    let mut missing = usize::MAX;
    let mut last_progress = std::time::Instant::now();
    eventually_within(Duration::from_secs(600), "the storm ends", || {
        let parked = QUEUES.iter().flat_map(|queue| vhost.drain(&format!("{queue}.failed")));
        parked.for_each(|message| record_end(&ends, &message.body));
        let still_missing = count(|met| usize::from(met == 0));
        if std::mem::replace(&mut missing, still_missing) != still_missing {
            last_progress = std::time::Instant::now();
        }
        // A quiet spell lets the duplicates arrive too.
        last_progress.elapsed() > if missing == 0 { Duration::from_secs(2) } else { damper_tests::PATIENCE }
    });
    drop(apps);
    let published = count(|_| 1);
    let duplicated = count(|met| met.saturating_sub(1));
    println!("kills {killed:?}; published {published}, lost {missing}, duplicated {duplicated}");
    let ends = ends.lock().unwrap();
    let lost: Vec<_> = ends.iter().filter(|(_, met)| **met == 0).map(|(body, _)| body).take(50).collect();
    assert!(lost.is_empty(), "lost: {lost:?}");
}
