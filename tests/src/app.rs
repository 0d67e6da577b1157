//! A consumer that knows nothing of retries, and records what it is given.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_lite::StreamExt;
use lapin::Connection;
use lapin::options::{BasicNackOptions, BasicRejectOptions};

use crate::{Endpoint, Received, Relay, block_on};

const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Ack,
    /// `basic.nack` with requeue.
    Requeue,
    /// `basic.reject` without requeue.
    Reject,
    /// Drops the socket as a killed process would, then connects again.
    Crash,
    /// Leaves the message unsettled.
    Keep,
}

/// A handler that gives `answer` to bodies that start with `poison`, and acks the rest.
pub fn poison_gets(answer: Answer) -> impl Fn(&Received) -> Answer + Copy {
    move |message| if message.body.starts_with("poison") { answer } else { Answer::Ack }
}

#[derive(Default)]
struct Record {
    seen: Vec<Received>,
    sightings: HashMap<String, usize>,
    acked: Vec<String>,
    errors: Vec<String>,
}

#[derive(Default)]
struct Shared {
    record: Mutex<Record>,
    stopping: AtomicBool,
}

/// Handles one message at a time on its own thread, and reconnects whenever it loses its channel.
pub struct App {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl App {
    pub fn start(
        endpoint: &Endpoint,
        queue: &str,
        prefetch: u16,
        handler: impl FnMut(&Received) -> Answer + Send + 'static,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let relay = Relay::to(endpoint);
        let mut worker = Worker { relay, queue: queue.to_owned(), prefetch, handler, shared: shared.clone() };
        Self { shared, thread: Some(thread::spawn(move || worker.run())) }
    }

    /// Every delivery so far, in order.
    pub fn seen(&self) -> Vec<Received> {
        self.shared.record.lock().unwrap().seen.clone()
    }

    /// The deliveries of each body that starts with `prefix`.
    pub fn histories(&self, prefix: &str) -> BTreeMap<String, Vec<Received>> {
        let mut histories = BTreeMap::<_, Vec<_>>::new();
        for message in self.seen().into_iter().filter(|message| message.body.starts_with(prefix)) {
            histories.entry(message.body.clone()).or_default().push(message);
        }
        histories
    }

    /// How often each body that starts with `prefix` was delivered.
    pub fn attempts(&self, prefix: &str) -> Vec<usize> {
        self.histories(prefix).values().map(Vec::len).collect()
    }

    pub fn acked(&self) -> Vec<String> {
        self.shared.record.lock().unwrap().acked.clone()
    }

    /// Why it had to reconnect, other than for its own crashes.
    pub fn errors(&self) -> Vec<String> {
        self.shared.record.lock().unwrap().errors.clone()
    }

    /// Closes the connection cleanly. The record stays readable.
    pub fn stop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        let failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!failed || thread::panicking(), "the app's thread panicked");
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Worker<H> {
    /// lapin cannot drop its socket without a goodbye, so it connects through a relay that can.
    relay: Relay,
    queue: String,
    prefetch: u16,
    handler: H,
    shared: Arc<Shared>,
}

impl<H: FnMut(&Received) -> Answer> Worker<H> {
    fn run(&mut self) {
        while !self.shared.stopping.load(Ordering::Relaxed) {
            if let Err(error) = self.consume() {
                self.shared.record.lock().unwrap().errors.push(error.to_string());
                thread::sleep(2 * TICK);
            }
        }
    }

    fn consume(&mut self) -> Result<(), Box<dyn Error>> {
        let connection = self.relay.endpoint.connect()?;
        let channel = call(&connection, connection.create_channel())?;
        call(&connection, channel.basic_qos(self.prefetch, <_>::default()))?;
        let queue = self.queue.as_str().into();
        let mut consumer = call(&connection, channel.basic_consume(queue, "".into(), <_>::default(), <_>::default()))?;
        while !self.shared.stopping.load(Ordering::Relaxed) {
            let Ok(next) = block_on(async { tokio::time::timeout(TICK, consumer.next()).await }) else { continue };
            let delivery = next.ok_or("the consumer was cancelled")??;
            let message = self.record(Received::from(&delivery));
            match (self.handler)(&message) {
                Answer::Ack => {
                    if call(&connection, delivery.ack(<_>::default()))? {
                        self.shared.record.lock().unwrap().acked.push(message.body);
                    }
                }
                Answer::Requeue => {
                    _ = call(&connection, delivery.nack(BasicNackOptions { multiple: false, requeue: true }))?
                }
                Answer::Reject => _ = call(&connection, delivery.reject(BasicRejectOptions { requeue: false }))?,
                Answer::Keep => {}
                Answer::Crash => {
                    // A round trip, so that the answers to earlier messages are not lost with the socket.
                    call(&connection, channel.basic_qos(self.prefetch, <_>::default()))?;
                    self.relay.cut();
                    // Dropping the connection before lapin sees the cut could still get a clean close through.
                    while let Some(Ok(_)) = block_on(consumer.next()) {}
                    return Ok(());
                }
            }
        }
        Ok(block_on(connection.close(200, "done".into()))?)
    }

    fn record(&self, mut message: Received) -> Received {
        let mut record = self.shared.record.lock().unwrap();
        message.sighting = *record.sightings.entry(message.body.clone()).and_modify(|count| *count += 1).or_insert(1);
        record.seen.push(message.clone());
        message
    }
}

/// lapin may never answer a call that is made as its connection fails.
fn call<T>(connection: &Connection, call: impl Future<Output = lapin::Result<T>>) -> Result<T, Box<dyn Error>> {
    let lost = async {
        while connection.status().connected() {
            tokio::time::sleep(TICK).await;
        }
        Err("the connection was lost".into())
    };
    block_on(futures_lite::future::or(async { Ok(call.await?) }, lost))
}
