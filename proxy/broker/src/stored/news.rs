//! What sidecars and commands tell each other. A message's body is a queue's name, and its routing key says the rest.

use damper_codec::{Header, Message, put};

/// Sidecars' temporary queues, and the exchange that reaches them all, have names that start with this.
pub const NEWS_PREFIX: &str = "damper.news.";
pub const NEWS_EXCHANGE: &str = "damper.news.all";
const RETRY: &str = "retry";
const RETRYING: &str = "retrying";
const HOLDING: &str = "holding";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// Something beside the queue has changed.
    Look,
    /// An operator makes all its retries due.
    Retry,
    /// The answer of a sidecar that consumes the wait queue, with how many of them it has.
    Retrying(u64),
    /// The same from one that does not.
    Holding(u64),
}

impl Notice {
    pub fn write(self, out: &mut Vec<u8>, channel: u16, queue: &str) {
        let key = match self {
            Self::Look => String::new(),
            Self::Retry => RETRY.to_owned(),
            Self::Retrying(count) => format!("{RETRYING}.{count}"),
            Self::Holding(count) => format!("{HOLDING}.{count}"),
        };
        let mut header = Header::default();
        header.body_size = queue.len() as u64;
        let publish =
            put::Publish { exchange: NEWS_EXCHANGE.as_bytes(), routing_key: key.as_bytes(), mandatory: false, header };
        put::publish(out, channel, &publish, [queue.as_bytes()], 4096);
    }

    /// With its queue. `None` for one that this release does not know.
    pub fn read(message: &Message) -> Option<(Self, &str)> {
        let notice = match str::from_utf8(message.delivery().routing_key).ok()? {
            "" => Self::Look,
            RETRY => Self::Retry,
            key => match key.split_once('.')? {
                (RETRYING, count) => Self::Retrying(count.parse().ok()?),
                (HOLDING, count) => Self::Holding(count.parse().ok()?),
                _ => return None,
            },
        };
        Some((notice, str::from_utf8(message.body().next()?).ok()?))
    }
}
