//! Tells the apps' queues from damper's, from dead-letter queues and from delay queues.

use std::collections::{BTreeMap, BTreeSet};

use damper_broker::frameworks::dead_letters::is_named_like_an_error_queue;
use damper_broker::stored::{AUDIT_QUEUE, Names, SHARED_FAILED_QUEUE, lock_of};
use damper_host::config::Config;

use super::census::Census;
use super::row::{Role, Row};
use crate::actions::management::ListedQueue;

const MAX_LINKS: usize = 20;

pub fn rows(census: &Census, config: &Config) -> Vec<Row> {
    let names = |queue: &str| Names::of(queue, &config.rules.for_queue(queue).failed);
    let has_own_failed_queue = |queue: &str| config.rules.for_queue(queue).failed.queue.contains("{queue}");
    let listed = || census.queues.values().filter(|it| !it.exclusive && it.name != AUDIT_QUEUE && it.kind != "stream");
    let left_behind = listed().filter_map(|queue| match Names::owner_of_wait_queue(&queue.name) {
        None if !queue.is_bounded_like_a_failed_queue() || queue.name == SHARED_FAILED_QUEUE => None,
        None => Some(Names::of_possible_owner(&queue.name, &config.rules.defaults.failed)?.queue),
        Some(owner) => Some(owner.to_owned()),
    });
    let apps = listed().map(|it| it.name.clone()).filter(|name| Names::owner_of_wait_queue(name).is_none());
    let owners: BTreeSet<_> = apps.chain(left_behind).collect();
    // An app may well consume its own `payments.failed`.
    let failed_queue = |owner: &str| {
        let queue = census.queues.get(&names(owner)?.failed)?;
        (queue.is_bounded_like_a_failed_queue() || !census.is_consumed(&queue.name)).then_some(queue)
    };
    let (mut own, mut shared) = (BTreeSet::new(), BTreeSet::from([SHARED_FAILED_QUEUE]));
    for owner in &owners {
        let set = if has_own_failed_queue(owner) { &mut own } else { &mut shared };
        set.extend(failed_queue(owner).map(|queue| queue.name.as_str()));
    }
    let sources = census.sources();
    let row = |name: &String| {
        let queue = census.queues.get(name);
        let mut row = Row { queue: name.clone(), paused: census.paused.contains(name), ..Row::default() };
        row.sources =
            sources.get(name.as_str()).into_iter().flatten().take(MAX_LINKS).map(|it| (*it).to_owned()).collect();
        let beside = names(name).into_iter().flat_map(|names| [names.wait, names.failed]);
        row.unreachable =
            [name.clone()].into_iter().chain(beside).filter(|it| census.unreachable.contains(it)).collect();
        if shared.contains(name.as_str()) {
            return Row { role: Role::DeadLetters, parked: total(queue), ..row };
        }
        let (wait, failed) = (names(name).and_then(|it| census.queues.get(&it.wait)), failed_queue(name));
        (row.waiting, row.failed_queue) = (total(wait), failed.map(|it| it.name.clone()));
        row.parked = total(failed.filter(|_| has_own_failed_queue(name)));
        let Some(queue) = queue else { return Row { role: Role::Deleted, ..row } };
        row.consumers = queue.consumers;
        if wait.is_none() && census.is_delay_queue(name) {
            return Row { role: Role::Delay, waiting: total(Some(queue)), ..row };
        }
        let is_dead_end = wait.is_none() && row.parked == 0 && !census.is_consumed(name);
        if is_dead_end && (!row.sources.is_empty() || is_named_like_an_error_queue(name)) {
            return Row { role: Role::DeadLetters, dead_lettered: total(Some(queue)), ..row };
        }
        let dead_ends = census.final_targets(name).filter(|it| sources.get(it).is_some_and(|of| of.contains(&&**name)));
        let shared_failed = failed.filter(|_| !has_own_failed_queue(name)).map(|it| it.name.as_str());
        row.dead_letter_queues = dead_ends.chain(shared_failed).take(MAX_LINKS).map(str::to_owned).collect();
        row.in_dead_letter_queues = row.dead_letter_queues.iter().map(|it| total(census.queues.get(it))).sum();
        (row.ready, row.unacked) = (queue.messages_ready.unwrap_or(0), queue.messages_unacknowledged.unwrap_or(0));
        Row { no_consumer: row.ready > 0 && queue.consumers == Some(0), sources: Vec::new(), ..row }
    };
    owners.iter().filter(|name| !own.contains(name.as_str())).map(row).collect()
}

/// With no consumer, what the API counts as unacked is past.
fn total(queue: Option<&ListedQueue>) -> u64 {
    queue.map_or(0, |queue| {
        let unacked = queue.messages_unacknowledged.filter(|_| queue.consumers != Some(0));
        queue.messages_ready.unwrap_or(0) + unacked.unwrap_or(0)
    })
}

impl Census {
    /// By anything but a command of damper's.
    fn is_consumed(&self, queue: &str) -> bool {
        self.queues.get(queue).is_some_and(|it| it.consumers > Some(0)) && !self.queues.contains_key(&lock_of(queue))
    }

    fn targets(&self, queue: &str) -> impl Iterator<Item = &str> {
        self.dead_letters_into.get(queue).into_iter().flatten().map(String::as_str)
    }

    fn leads_to(&self, queue: &str, target: &str) -> bool {
        self.targets(queue).any(|it| it == target)
    }

    fn is_delay_queue(&self, queue: &str) -> bool {
        let has_ttl = self.queues.get(queue).is_some_and(|it| it.setting("message-ttl").is_some());
        let feeds = |target: &str| match has_ttl {
            true => self.leads_to(target, queue) || !is_named_like_an_error_queue(target),
            false => self.leads_to(target, queue) && self.is_consumed(target),
        };
        // Where consumers are not counted, a queue with a TTL and a dead-letter exchange may well be at work.
        let may_be_consumed =
            self.queues.get(queue).is_some_and(|it| it.consumers.is_none()) || self.is_consumed(queue);
        !may_be_consumed && self.targets(queue).any(feeds)
    }

    /// Those from which its dead letters do not come back.
    fn final_targets<'a>(&'a self, queue: &'a str) -> impl Iterator<Item = &'a str> {
        let targets = self.targets(queue).filter(move |target| !self.leads_to(target, queue));
        targets.filter(|target| self.queues.contains_key(*target))
    }

    fn sources(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for source in self.dead_letters_into.keys().filter(|source| !self.is_delay_queue(source)) {
            // A queue that nobody consumes may delay by each message's own TTL, and its target then holds live work.
            let is_dead_end = |target: &&str| self.is_consumed(source) || is_named_like_an_error_queue(target);
            self.final_targets(source)
                .filter(is_dead_end)
                .for_each(|target| sources.entry(target).or_default().push(source.as_str()));
        }
        sources
    }
}
