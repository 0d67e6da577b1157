//! A side connection's lanes, and which of them is due next, so that work on one costs nothing for the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use damper_policy::Time;

use super::lane::Lane;
use super::side::Side;

/// A lane's key is its queue's name.
#[derive(Default)]
pub struct Lanes {
    by_key: BTreeMap<Arc<str>, Lane>,
    /// Each lane is here once, at its `wake_at`.
    agenda: BTreeSet<(Time, Arc<str>)>,
}

impl Lanes {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.by_key.values()
    }

    pub fn ensure(&mut self, key: &str, new: impl FnOnce() -> Lane) {
        if !self.by_key.contains_key(key) {
            let (key, lane) = (Arc::<str>::from(key), new());
            self.agenda.insert((lane.wake_at, key.clone()));
            self.by_key.insert(key, lane);
        }
    }

    /// `None` if there is no such lane. One that is then over is removed.
    pub fn change<T>(&mut self, key: &str, act: impl FnOnce(&mut Lane) -> T) -> Option<T> {
        let key = self.by_key.get_key_value(key)?.0.clone();
        let lane = self.by_key.get_mut(&key)?;
        self.agenda.remove(&(lane.wake_at, key.clone()));
        let outcome = act(lane);
        if lane.is_over() {
            self.by_key.remove(&key);
        } else {
            self.agenda.insert((lane.wake_at, key));
        }
        Some(outcome)
    }

    /// Makes them all due.
    pub fn change_all(&mut self, mut act: impl FnMut(&mut Lane)) {
        self.agenda = self.by_key.keys().map(|key| (Time::EPOCH, key.clone())).collect();
        for lane in self.by_key.values_mut() {
            act(lane);
            lane.wake_at = Time::EPOCH;
        }
    }

    pub fn advance_due(&mut self, side: &mut Side) {
        side.lane_count = self.by_key.len();
        let due: Vec<_> =
            self.agenda.iter().take_while(|(at, _)| *at <= side.now).map(|(_, key)| key.clone()).collect();
        for key in due {
            self.change(&key, |lane| lane.advance(side));
        }
        side.wake(self.agenda.first().map_or(Time::NEVER, |(at, _)| *at));
    }
}
