//! How much more a queue can take. One that drops its head when full confirms every publish, so damper must count.

use std::time::{Duration, Instant};

use damper_broker::queue::{LengthLimit, QueueFacts, Unknown};

use super::{Broker, Client};
use crate::actions::error::Result;
use crate::actions::management::QueueView;

/// A queue reports its size every 5 s.
const STATISTICS_PATIENCE: Duration = Duration::from_secs(8);
const STATISTICS_POLL: Duration = Duration::from_secs(1);

pub struct Capacity {
    limit: LengthLimit,
    ready: u64,
    /// AMQP does not say how many bytes a queue holds, so all its messages are taken to be this large.
    largest_message: u64,
}

impl Capacity {
    /// `None` for a queue that drops nothing when full. It is an error if that is not known, unless the operator
    /// takes the risk.
    pub fn of(client: &mut Client, broker: &Broker, queue: &str) -> Result<Option<Self>> {
        let view = client.learn_queue(broker, queue)?;
        let limit = match dropping_limit(&view.facts) {
            Ok(limit) => limit,
            Err(_) if broker.takes_risks => declared_limit(&view.facts),
            Err(why) => {
                return Err(format!(
                    "'{queue}' may have a length limit, at which it would delete its oldest messages to make room: {why}. \
                     Let damper read the policies with --management, or add --force to take the risk"
                ));
            }
        };
        let Some(limit) = limit else { return Ok(None) };
        let mut capacity = Self { limit, ready: 0, largest_message: 1 };
        capacity.recount(client, queue)?;
        if limit.bytes < u64::MAX && capacity.ready > 0 {
            capacity.largest_message = usual_size(client, broker, view)?;
        }
        Ok(Some(capacity))
    }

    pub fn recount(&mut self, client: &mut Client, queue: &str) -> Result {
        self.ready = client.depth(queue)?.unwrap_or_default().ready;
        Ok(())
    }

    /// Counts a message in, if it fits.
    pub fn take(&mut self, size: u64, queue: &str) -> Result {
        self.largest_message = self.largest_message.max(size);
        if self.is_full() {
            return Err(format!("'{queue}' is full, and would drop its oldest messages; try again once it has room"));
        }
        self.ready += 1;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.ready >= self.limit.in_messages_of(self.largest_message)
    }
}

/// The limit at which the queue deletes its oldest messages.
fn dropping_limit(facts: &QueueFacts) -> Result<Option<LengthLimit>, Unknown> {
    // No policy can make a classic queue drop if it is declared to refuse.
    let always_refuses =
        facts.settings_without_unknown_policies().is_ok_and(|it| it.has_fixed_overflow() && !it.drops_head());
    if always_refuses {
        return Ok(None);
    }
    Ok(facts.settings()?.length_limit().filter(|limit| limit.drops_head))
}

/// What the arguments say, for an operator who takes the risk of the policies. A count costs nothing to keep, so it is
/// kept even for a quorum queue that is declared to refuse, which a policy may have made drop.
fn declared_limit(facts: &QueueFacts) -> Option<LengthLimit> {
    let limit = facts.settings_without_unknown_policies().ok()?.length_limit()?;
    Some(if limit.drops_head { limit } else { LengthLimit { bytes: u64::MAX, ..limit } })
}

/// The average size of what a queue that is not empty holds.
fn usual_size(client: &mut Client, broker: &Broker, mut view: QueueView) -> Result<u64> {
    let queue = view.facts.name.clone();
    let start = Instant::now();
    loop {
        let bytes = view.statistics["message_bytes_ready"].as_u64();
        let count = view.statistics["messages_ready"].as_u64();
        if let (Some(bytes), Some(count @ 1..)) = (bytes, count) {
            return Ok(bytes.div_ceil(count));
        }
        if broker.takes_risks || client.depth(&queue)?.unwrap_or_default().ready == 0 {
            return Ok(1);
        }
        if start.elapsed() > STATISTICS_PATIENCE {
            return Err(format!(
                "'{queue}' deletes its oldest messages at a limit in bytes, and the API at --management does not say how \
                 many it holds; try again once it is empty, or add --force to take the risk"
            ));
        }
        std::thread::sleep(STATISTICS_POLL);
        view = broker.management.view(&client.cluster_name, &queue)?;
    }
}
