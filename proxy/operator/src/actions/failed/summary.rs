//! Parked messages, counted in groups.

use std::collections::BTreeMap;

use damper_policy::Time;

use crate::actions::message::exception::masked;
use crate::actions::message::parked::Parked;

/// Past these, routing keys and consumers are lumped together. Either may differ for every message.
const MAX_COUNTED_GROUPS: usize = 5000;
const MAX_SHOWN_GROUPS: usize = 40;
const MAX_CELL_CHARS: usize = 255;
const OTHERS: &str = "(others)";
pub const UNKNOWN: &str = "-";

pub struct Summary {
    pub count: u64,
    /// The largest first.
    pub groups: Vec<(Key, Group)>,
    pub others: Others,
}

/// Messages in the failed queue that are not this queue's.
pub struct Others {
    pub count: u64,
    /// If not, the filter's limit ended the count.
    pub complete: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub reason: &'static str,
    pub diagnosis: &'static str,
    pub queue: String,
    pub routing_key: String,
    pub consumer: String,
    /// Masked.
    pub exception: String,
}

impl Key {
    pub fn of(parked: &Parked<'_>) -> Self {
        let cell = |text: &str| if text.is_empty() { UNKNOWN } else { text }.chars().take(MAX_CELL_CHARS).collect();
        // An exception tells a cause better than an address does.
        let routing_key = if parked.exception().is_some() { b"" } else { parked.routing_key() };
        Self {
            reason: parked.reason().unwrap_or(UNKNOWN),
            diagnosis: parked.diagnosis().unwrap_or(UNKNOWN),
            queue: cell(parked.owner().unwrap_or_default()),
            routing_key: cell(&String::from_utf8_lossy(routing_key)),
            consumer: cell(parked.envelope.as_ref().map_or("", |envelope| &envelope.consumer)),
            exception: cell(&masked(parked.exception().unwrap_or_default())),
        }
    }

    pub fn lumped(self) -> Self {
        let [queue, routing_key, consumer, exception] = [OTHERS; 4].map(str::to_owned);
        Self { queue, routing_key, consumer, exception, ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Group {
    pub count: u64,
    pub oldest: Option<Time>,
    pub newest: Option<Time>,
}

impl Group {
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.newest = self.newest.max(other.newest);
    }
}

#[derive(Default)]
pub(super) struct Tally(BTreeMap<Key, Group>);

impl Tally {
    pub fn add(&mut self, parked: &Parked<'_>) {
        let mut key = Key::of(parked);
        if self.0.len() >= MAX_COUNTED_GROUPS && !self.0.contains_key(&key) {
            key = key.lumped();
        }
        let time = parked.failed_at();
        self.0.entry(key).or_default().merge(Group { count: 1, oldest: time, newest: time });
    }

    pub fn summary(self, others: Others) -> Summary {
        let mut groups: Vec<_> = self.0.into_iter().collect();
        groups.sort_by_key(|(key, group)| (key.consumer == OTHERS, std::cmp::Reverse(group.count)));
        let mut rest = BTreeMap::<Key, Group>::new();
        for (key, group) in groups.split_off(groups.len().min(MAX_SHOWN_GROUPS)) {
            rest.entry(key.lumped()).or_default().merge(group);
        }
        groups.extend(rest);
        Summary { count: groups.iter().map(|(_, group)| group.count).sum(), groups, others }
    }
}
