//! A delivery that the broker counts as unacked, and where it came from.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use damper_codec::{Header, Message, NackMethod, Property};
use damper_policy::{Attempt, Consumer, Death, RetryEngine, Time, Withheld};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_64_with_seed};

use crate::shared::recent_bodies::Noted;
use crate::shared::{Body, Lease, Queue, SetAside};

/// Stands for the consumer tag in the description of a source that polls.
pub const POLLING_TAG: &str = "(basic.get)";

/// A consumer, or a channel's polling of one queue.
#[derive(Default)]
pub struct Source {
    /// `None` where the queue is not tracked.
    pub queue: Option<Arc<Queue>>,
    /// For `x-damper-consumer`.
    pub description: Arc<String>,
    pub no_ack: bool,
    pub exclusive: bool,
    pub polls: bool,
    /// It consumes direct reply-to, whose messages exist only for this channel.
    pub takes_replies: bool,
    pub cancelled: AtomicBool,
    /// The mover has been told of it.
    pub attended: AtomicBool,
    /// It polls, and its connection has never settled a message.
    pub only_looks: AtomicBool,
}

impl Source {
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub fn consumer(&self) -> Consumer<'_> {
        Consumer {
            description: &self.description,
            polls: self.polls,
            is_cancelled: self.is_cancelled(),
            only_looks: self.only_looks.load(Relaxed),
        }
    }
}

/// What is kept of a message while the app has it.
pub enum Content {
    /// Damper has nothing to do with it.
    Passive,
    Fingerprint(u64),
    Whole(Arc<Body>),
}

pub struct Delivery {
    pub broker_tag: u64,
    pub source: Arc<Source>,
    pub attempt: Attempt,
    pub content: Content,
    /// The app's method, if it has requeued this. Otherwise a nack, which does not count toward a delivery limit.
    pub requeue_with: NackMethod,
    pub set_aside: Option<SetAside>,
    pub label: Option<Box<Label>>,
    pub noted: Option<Noted>,
}

/// What the trace calls a delivery. The session only keeps it until the app settles that.
pub struct Label {
    pub queue: Option<Arc<str>>,
    pub id: String,
    pub lease: Lease,
}

impl Delivery {
    #[inline]
    pub fn new(broker_tag: u64, source: Arc<Source>, content: Content, now: Time) -> Self {
        let attempt = Attempt { began_at: now, is_late: source.is_cancelled(), ..Attempt::default() };
        let requeue_with = NackMethod::Nack;
        Self { broker_tag, source, attempt, content, requeue_with, set_aside: None, label: None, noted: None }
    }

    /// Its queue, unless the delivery passes through.
    pub fn queue(&self) -> Option<&Arc<Queue>> {
        self.source.queue.as_ref().filter(|_| !matches!(self.content, Content::Passive))
    }

    pub fn body(&self) -> Option<&Arc<Body>> {
        match &self.content {
            Content::Whole(body) => Some(body),
            _ => None,
        }
    }

    /// Where no body is kept, that was done at its arrival.
    #[cold]
    pub fn read_facts(&self, engine: &RetryEngine) {
        if let (Some(queue), Some(body)) = (self.queue(), self.body()) {
            self.attempt.facts.get_or_init(|| queue.facts(&queue.head_of(&body.message), engine));
        }
    }

    /// Stays the same while the message goes round a loop.
    pub fn fingerprint_of_body(&self) -> u64 {
        self.body().into_iter().flat_map(|body| body.message.body()).fold(0, |seed, part| xxh3_64_with_seed(part, seed))
    }

    pub fn is_suspect(&self, death: &Death, now: Time) -> bool {
        self.ask(|engine| engine.suspects(&self.attempt, self.source.consumer(), death, now)) == Some(true)
    }

    /// The message is going back to the broker as it is. Remembers what its headers will not say.
    pub fn remember(mut self, now: Time) {
        let Some(history) = self.attempt.history.take().filter(|history| history.is_worth_noting()) else { return };
        self.forget_body();
        if let (Some(queue), Content::Fingerprint(fingerprint)) = (self.queue(), &self.content) {
            queue.attempt_cache().write(*fingerprint, history, now);
        }
    }
}

impl Withheld for Delivery {
    type Queue = Queue;

    fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    fn attempt_mut(&mut self) -> &mut Attempt {
        &mut self.attempt
    }

    fn serial(&self) -> u64 {
        self.broker_tag
    }

    fn is_of_same_queue(&self, other: &Self) -> bool {
        self.queue().map(Arc::as_ptr) == other.queue().map(Arc::as_ptr)
    }

    fn shared_queue(&self) -> Option<Arc<Queue>> {
        self.queue().cloned()
    }

    fn ask<R>(&self, question: impl FnOnce(&mut RetryEngine) -> R) -> Option<R> {
        let mut engine = self.queue()?.retries();
        self.read_facts(&engine);
        Some(question(&mut engine))
    }

    fn longest_hold(&self) -> Duration {
        self.queue().map_or(Duration::ZERO, |queue| queue.longest_hold())
    }

    fn can_be_remembered(&self) -> bool {
        self.queue().is_none_or(|queue| !queue.attempt_cache().is_full())
    }

    fn has_body(&self) -> bool {
        self.body().is_some()
    }

    fn forget_body(&mut self) {
        self.queue().into_iter().for_each(|queue| self.read_facts(&queue.retries()));
        if let Some(body) = self.body() {
            self.content = Content::Fingerprint(Fingerprinter::of(&body.message));
        }
    }
}

/// Hashes what stays the same when the broker redelivers a message.
pub struct Fingerprinter(Xxh3Default);

impl Fingerprinter {
    pub fn of(message: &Message) -> u64 {
        let mut fingerprinter = Self::new(&message.delivery(), &message.header());
        message.body().for_each(|part| fingerprinter.update(part));
        fingerprinter.finish()
    }

    #[cold]
    pub fn new(delivery: &damper_codec::Delivery<'_>, header: &Header<'_>) -> Self {
        // A sum, because a quorum queue may reorder the headers when it adds its counts.
        let headers = header.headers().fields().filter(|field| !damper_broker::stored::is_queue_count(field.key));
        let headers = headers.map(|field| xxh3_64_with_seed(field.value.data, xxh3_64(field.key)));
        let properties = header.present().filter(|(property, _)| *property != Property::Headers);
        let properties = properties.map(|(property, data)| xxh3_64_with_seed(data, property as u64));
        let address = xxh3_64_with_seed(delivery.routing_key, xxh3_64(delivery.exchange));
        let mut hasher = Xxh3Default::new();
        hasher.update(&headers.chain(properties).fold(address, u64::wrapping_add).to_le_bytes());
        Self(hasher)
    }

    pub fn update(&mut self, body: &[u8]) {
        self.0.update(body);
    }

    pub fn finish(&self) -> u64 {
        self.0.digest()
    }
}
