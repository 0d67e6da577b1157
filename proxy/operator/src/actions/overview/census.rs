//! What the broker holds: queues with their counts, pauses, and where each queue dead-letters.

use std::collections::{BTreeMap, BTreeSet};

use damper_broker::stored::{Names, SHARED_FAILED_QUEUE};
use damper_host::config::Config;

use super::counter::Counter;
use crate::actions::client::{Broker, Depth, Presence};
use crate::actions::error::Result;
use crate::actions::management::{ListedQueue, Routing};

/// Each is a call to the broker. The others keep the API's counts.
const MAX_RECOUNTED: usize = 1000;

#[derive(Default)]
pub struct Census {
    pub queues: BTreeMap<String, ListedQueue>,
    /// Queues that exist and cannot be used, as when their node is down.
    pub unreachable: BTreeSet<String>,
    pub paused: BTreeSet<String>,
    /// By source.
    pub dead_letters_into: BTreeMap<String, Vec<String>>,
    /// What could not be found out, each as a sentence.
    pub gaps: Vec<String>,
}

impl Census {
    pub fn listed(broker: &Broker, cluster: &str) -> Result<Self> {
        let management = &broker.management;
        let mut queues = management.queues(cluster)?;
        let exchanges = management.exchanges(cluster)?;
        let policies = management.policies(cluster);
        if let Ok(policies) = &policies {
            queues.iter_mut().for_each(|queue| queue.learn_policies(policies));
        }
        let unread_policies = policies.as_ref().err().cloned();
        let paused = exchanges.iter().filter_map(|it| Names::owner_of_pause(&it.name)).map(str::to_owned).collect();
        let mut census = Self { paused, ..Self::default() };
        let mut routing = management.routing(Ok(exchanges), policies);
        for queue in queues {
            census.add_listed(queue, &mut routing);
        }
        if let Some(problem) = unread_policies.as_ref().or(routing.problem()) {
            census.gaps.push(format!("a dead-letter queue may not be shown as one: {problem}"));
        }
        Ok(census)
    }

    fn add_listed(&mut self, queue: ListedQueue, routing: &mut Routing) {
        if queue.is_down() {
            self.unreachable.insert(queue.name.clone());
        }
        if let Some((exchange, key)) = queue.dead_letter_address()
            && Names::owner_of_wait_queue(&queue.name).is_none()
        {
            let mut targets = routing.follow(exchange, key.as_slice()).queues;
            targets.remove(&queue.name);
            self.dead_letters_into.insert(queue.name.clone(), targets.into_iter().collect());
        }
        self.queues.insert(queue.name.clone(), queue);
    }

    /// The API's counts lag by seconds, so the broker is asked itself. Asking would renew a queue's `expires`.
    pub fn recounted(mut self, counter: &mut Counter<'_>, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let may_ask = |it: &&mut ListedQueue| !it.exclusive && !it.is_down() && it.setting("expires").is_none();
        let mut queues: Vec<_> = self.queues.values_mut().filter(may_ask).collect();
        // Time may run out, so damper's own queues go first, then those that are shown, and empty ones last.
        queues.sort_by_cached_key(|queue| {
            let is_dampers =
                queue.is_bounded_like_a_failed_queue() || Names::owner_of_wait_queue(&queue.name).is_some();
            (!is_dampers, !is_wanted(&queue.name), queue.messages_ready == Some(0))
        });
        for queue in queues.into_iter().take(MAX_RECOUNTED) {
            match counter.find(&queue.name)? {
                Some(Presence::Present(depth)) => take_count(queue, depth),
                Some(Presence::OutOfReach(_)) => _ = self.unreachable.insert(queue.name.clone()),
                // A login may be allowed to list a queue, and not to ask about it.
                Some(Presence::Absent | Presence::Forbidden) => {}
                None => break,
            }
        }
        self.note_missing_counts(is_wanted);
        Ok(self)
    }

    /// A broker that collects no metrics lists no consumers, and for some queues no messages.
    fn note_missing_counts(&mut self, is_wanted: impl Fn(&str) -> bool) {
        let is_shown = |queue: &&ListedQueue| !queue.exclusive && queue.kind != "stream" && is_wanted(&queue.name);
        let lacks_count = |queue: &&ListedQueue| match queue.messages_ready {
            None => true,
            Some(ready) => ready > 0 && queue.consumers.is_none(),
        };
        let reachable = self.queues.values().filter(|queue| !self.unreachable.contains(&queue.name));
        let mut uncounted = reachable.filter(is_shown).filter(lacks_count);
        let Some(first) = uncounted.next() else { return };
        let others = match uncounted.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        self.gaps.push(format!("the management API does not give all the counts of '{}'{others}", first.name));
    }

    /// By AMQP alone, which does not count what is unacked.
    pub fn named(counter: &mut Counter<'_>, queues: &[&String], config: &Config) -> Result<Self> {
        let mut census = Self::default();
        for &queue in queues.iter().filter(|queue| queue.len() <= u8::MAX.into()) {
            census.look_up(counter, queue)?;
            let names = Names::of(queue, &config.rules.for_queue(queue).failed);
            let Some(names) = names.filter(|_| queue != SHARED_FAILED_QUEUE) else { continue };
            census.look_up(counter, &names.wait)?;
            census.look_up(counter, &names.failed)?;
            match counter.has_exchange(&names.pause)? {
                Some(true) => _ = census.paused.insert(queue.clone()),
                Some(false) => {}
                None => census.gaps.push(format!("the broker does not say whether '{queue}' is paused")),
            }
        }
        Ok(census)
    }

    fn look_up(&mut self, counter: &mut Counter<'_>, name: &str) -> Result {
        let mut queue = ListedQueue::named(name);
        match counter.find(name)? {
            Some(Presence::Absent) => return Ok(()),
            Some(Presence::Present(depth)) => take_count(&mut queue, depth),
            Some(Presence::OutOfReach(_)) => _ = self.unreachable.insert(name.to_owned()),
            Some(Presence::Forbidden) => {
                self.gaps.push(format!("this login may not count '{name}'; grant it configure on that name"));
            }
            None => self.gaps.push(format!("there was no time left to count '{name}'; name fewer queues")),
        }
        self.queues.insert(name.to_owned(), queue);
        Ok(())
    }
}

fn take_count(queue: &mut ListedQueue, depth: Depth) {
    let is_being_read = depth.consumers > 0
        && queue.is_bounded_like_a_failed_queue()
        && Names::owner_of_wait_queue(&queue.name).is_none();
    if is_being_read {
        // What a command has just taken from a failed queue is in neither count yet.
        let total = queue.messages_ready.unwrap_or(0) + queue.messages_unacknowledged.unwrap_or(0);
        queue.messages_unacknowledged = queue.messages_unacknowledged.max(Some(total.saturating_sub(depth.ready)));
    }
    queue.messages_ready = Some(depth.ready);
    queue.consumers = Some(depth.consumers);
}
