//! A side connection's workers, and which of them is due next, so that work for one costs nothing for the others.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use damper_policy::Time;

use super::connection::SideConnection;
use super::timers::{Timer, Wake};
use super::worker::{QueueWorker, key_of};
use crate::shared::Queue;

#[derive(Default)]
pub struct Workers {
    by_key: BTreeMap<Rc<str>, QueueWorker>,
    /// Each worker is here once, at the time of its next timer.
    schedule: BTreeSet<(Time, Rc<str>)>,
    are_stopping: bool,
}

impl Workers {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueueWorker> {
        self.by_key.values()
    }

    pub fn get(&self, key: &str) -> Option<&QueueWorker> {
        self.by_key.get(key)
    }

    /// Returns the key of the worker that copies for this queue.
    pub fn ensure(&mut self, queue: &Rc<Queue>) -> Rc<str> {
        let is_shared = queue.own_names().is_none();
        if let Some((key, _)) = self.by_key.get_key_value(key_of(queue, is_shared)) {
            return key.clone();
        }
        let key = Rc::<str>::from(key_of(queue, is_shared));
        let worker = QueueWorker::new(queue.clone(), is_shared);
        self.schedule.insert((worker.wake().at, key.clone()));
        self.by_key.insert(key.clone(), worker);
        key
    }

    /// Acts on the worker, if there is one, and keeps its place in the schedule right. One that is then over is removed.
    pub fn change(&mut self, key: &str, act: impl FnOnce(&mut QueueWorker)) {
        let Some(key) = self.by_key.get_key_value(key).map(|(key, _)| key.clone()) else { return };
        let Some(worker) = self.by_key.get_mut(&key) else { return };
        self.schedule.remove(&(worker.wake().at, key.clone()));
        act(worker);
        if worker.is_over() {
            self.by_key.remove(&key);
        } else {
            self.schedule.insert((worker.wake().at, key));
        }
    }

    pub fn make_all_due(&mut self) {
        self.change_all(|_| {});
    }

    /// Acts on each, and makes them all due.
    pub fn change_all(&mut self, mut act: impl FnMut(&mut QueueWorker)) {
        for key in self.by_key.keys().cloned().collect::<Vec<_>>() {
            self.change(&key, |worker| {
                act(worker);
                worker.make_due();
            });
        }
    }

    /// Lets the worker do what it can.
    pub fn advance(&mut self, key: &str, connection: &mut SideConnection, now: Time) {
        self.tell(key, connection, now, |_| {});
    }

    /// Acts on the worker, which then does what it can.
    pub fn tell(&mut self, key: &str, connection: &mut SideConnection, now: Time, act: impl FnOnce(&mut QueueWorker)) {
        let count = self.by_key.len();
        let is_stopping = self.are_stopping;
        self.change(key, |worker| {
            act(worker);
            worker.advance(count, is_stopping, connection, now);
        });
    }

    pub fn advance_due(&mut self, connection: &mut SideConnection, now: Time) {
        let due: Vec<_> = self.schedule.iter().take_while(|(at, _)| *at <= now).map(|(_, key)| key.clone()).collect();
        for key in due {
            self.advance(&key, connection, now);
        }
        while let Some(key) = connection.next_to_resume(now) {
            self.advance(&key, connection, now);
        }
    }

    /// Lets the next worker in line create its queue, if the sidecar's pace allows.
    pub fn offer_turn_to_declare(&mut self, connection: &mut SideConnection, wake: &mut Wake, now: Time) {
        // One that is busy or no longer needs its turn passes it on.
        for _ in 0..connection.declare_turns().waiting() {
            match connection.declare_turns().offer(now) {
                Ok(key) => self.advance(&key, connection, now),
                Err(again_at) => return wake.set(Timer::TurnToDeclare, again_at),
            }
            connection.declare_turns().withdraw_offer(now);
        }
    }

    pub fn next_wake(&self) -> Wake {
        self.schedule.first().and_then(|(_, key)| self.by_key.get(key)).map_or(Wake::NEVER, QueueWorker::wake)
    }

    pub fn stop(&mut self) {
        self.are_stopping = true;
        self.make_all_due();
    }

    pub fn are_stopping(&self) -> bool {
        self.are_stopping
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{at, at_millis, open_connection};
    use crate::mover::timers::Timer;

    #[test]
    fn workers_share_a_wake_and_go_once_they_have_nothing_to_do() {
        let mut workers = Workers::default();
        let mut connection = open_connection();
        connection.set_state(crate::mover::connection::State::Connecting);
        let keys = ["a", "amq.gen-1", "amq.gen-2"]
            .map(|name| workers.ensure(&connection.shared().queue("/", name, at(0)).unwrap()));
        assert_eq!(keys.each_ref().map(|key| &**key), ["a", "", ""]);
        workers.tell("a", &mut connection, at_millis(300), QueueWorker::on_consumer_began);
        workers.advance_due(&mut connection, at_millis(300));
        assert_eq!((workers.iter().count(), workers.next_wake()), (1, Wake { at: at(1), timer: Timer::Review }));
        workers.stop();
        workers.advance_due(&mut connection, at_millis(400));
        assert!(workers.is_empty() && workers.next_wake() == Wake::NEVER);
    }
}
