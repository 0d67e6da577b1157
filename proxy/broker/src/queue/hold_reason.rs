//! Why a queue's failures stay in it, unacked, and do not go to a wait queue.

use std::fmt;
use std::time::Duration;

use super::facts::Unknown;
use super::settings::QueueSettings;

/// AMQP does not say how long a message was in its queue before it was delivered, so a copy's deadline counts from the
/// delivery and can be late by that much. Whoever sets a TTL shorter than this means it to the second.
const SHORTEST_CARRIED_TTL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HoldReason {
    Temporary,
    NameTooLong,
    ExclusiveConsumer,
    SingleActiveConsumer,
    ShortTtl,
    NearLengthLimit,
    WaitQueueWouldDelete,
    UnknownArguments(Unknown),
}

impl QueueSettings {
    /// Where that follows from the settings alone. A length limit can also come near as the queue fills.
    pub fn reason_to_hold(&self) -> Option<HoldReason> {
        if self.has_single_active_consumer() {
            Some(HoldReason::SingleActiveConsumer)
        } else if self.message_ttl().is_some_and(|ttl| ttl < SHORTEST_CARRIED_TTL) {
            Some(HoldReason::ShortTtl)
        } else if self.length_limit().is_some_and(|limit| limit.is_always_near()) {
            Some(HoldReason::NearLengthLimit)
        } else {
            None
        }
    }
}

/// It goes on from "Failures are held, because".
impl fmt::Display for HoldReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Temporary => "the queue is temporary",
            Self::NameTooLong => "the queue's name leaves no room for damper's suffixes",
            Self::ExclusiveConsumer => "the queue has an exclusive consumer, and so must keep its order",
            Self::SingleActiveConsumer => "the queue has a single active consumer, and so must keep its order",
            Self::ShortTtl => "the queue's TTL is under a minute",
            Self::NearLengthLimit => "the queue's length limit is near",
            Self::WaitQueueWouldDelete => {
                "a policy could delete them from the wait queue; `damper check QUEUE --url URL` prints an exemption"
            }
            Self::UnknownArguments(why) => {
                return write!(
                    f,
                    "the queue's arguments are unknown ({why}), and a retry could break its order, TTL or length \
                     limit; grant the login configure on the queue, or the tag 'management'"
                );
            }
        })
    }
}
