//! What the gate needs to know of a delivery, and what its lines have in common.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use crate::{Attempt, RetryEngine, Separation, Time};

/// A `crash_window` that is set very short must still leave an app the time to run one batch.
const LEAST_BATCH_PATIENCE: Duration = Duration::from_secs(1);

/// A delivery that the gate may keep from the app.
pub trait Withheld {
    /// Its queue, which has the engine.
    type Queue: AsRef<RefCell<RetryEngine>>;

    fn attempt(&self) -> &Attempt;
    fn attempt_mut(&mut self) -> &mut Attempt;
    /// This rises in the order in which the broker delivered.
    fn serial(&self) -> u64;
    fn is_of_same_queue(&self, other: &Self) -> bool;
    fn shared_queue(&self) -> Option<Rc<Self::Queue>>;
    /// Asks its queue's engine. There is none where damper does not follow the queue.
    fn ask<R>(&self, question: impl FnOnce(&mut RetryEngine) -> R) -> Option<R>;
    /// How long it may stay unacked before the broker's consumer timeout draws near.
    fn longest_hold(&self) -> Duration;
    /// Whether there is room to remember its history, should it go back to its queue.
    fn can_be_remembered(&self) -> bool;
    fn has_body(&self) -> bool;
    fn forget_body(&mut self);
}

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Turn<K, T> {
    /// This owner must now give this delivery to the app.
    Show(K, T),
    /// Ask again then, or after the app's next settlement.
    Wait(Time),
}

/// Deliveries that wait their turn in the order in which they came, each with its owner.
pub struct Waiting<K, T>(VecDeque<(K, T)>);

impl<K: Copy + Eq, T: Withheld> Waiting<K, T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, T)> {
        self.0.iter()
    }

    pub fn first(&self) -> Option<(K, &T)> {
        self.0.front().map(|(owner, delivery)| (*owner, delivery))
    }

    pub fn push(&mut self, owner: K, delivery: T) {
        self.0.push_back((owner, delivery));
    }

    /// Lets the first go to the app. Its attempt begins only now, so that the wait is not taken for handling time.
    pub fn show_first(&mut self, now: Time) -> Turn<K, T> {
        let Some((owner, mut delivery)) = self.0.pop_front() else { return Turn::Wait(Time::NEVER) };
        delivery.attempt_mut().began_at = now;
        Turn::Show(owner, delivery)
    }

    /// Takes out those of an owner's deliveries that `leaves` picks.
    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        let mut withdrawn = Vec::new();
        for (its_owner, delivery) in std::mem::take(&mut self.0) {
            if its_owner == owner && leaves(&delivery) {
                withdrawn.push(delivery);
            } else {
                self.push(its_owner, delivery);
            }
        }
        withdrawn
    }
}

pub fn separation_of(delivery: &impl Withheld) -> Separation {
    delivery.ask(|engine| engine.separation(delivery.attempt())).unwrap_or(Separation::None)
}

/// How long an app may wait for its batch to fill before it is given more.
pub fn batch_patience(delivery: &impl Withheld) -> Duration {
    let crash_window = delivery.ask(|engine| engine.rules().crash_window);
    crash_window.unwrap_or_default().max(LEAST_BATCH_PATIENCE)
}

/// An app has let its `patience` run out, so it needs more messages before it settles any. It then gets them freely for
/// twice as long, which leaves it at least two thirds of its time to work.
pub fn suspension_after(patience: Duration) -> Duration {
    patience.saturating_mul(2)
}
