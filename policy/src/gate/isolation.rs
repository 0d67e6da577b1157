//! After a death, and for the last attempt after a failed batch, the app gets each suspect alone. The next failure then
//! names the culprit. The time in which the app has one suspect is its trial.
//!
//! ```text
//! idle ── a suspect comes ─▶ draining ── the app holds nothing ─▶ on trial ── the app settles it ─▶ idle
//!                               │                                    │
//!                               └─ the app settles nothing for too long ─▶ suspended ── time passes ─▶ idle
//! ```
//!
//! Say that the app dies with A, B and C, and all three come back. It gets A, and acks it. It gets B, and dies again,
//! so only B is charged. Deliveries that are no suspects wait in the same line meanwhile, which keeps their order.
//!
//! An app that acks only in batches never settles a single message. So when the trial's patience runs out, isolation
//! is suspended for a while, and all go through together.

use std::time::Duration;

use super::withheld::{Turn, Waiting, Withheld, batch_patience, separation_of, suspension_after};
use crate::{Separation, Time};

/// A requeued delivery needs about this long to come back from the broker and take its place in the line.
const RECALL_EVERY: Duration = Duration::from_millis(5);
/// A first death is most likely the network's doing, so all its suspects together may hold the app up for only this
/// long.
const QUICK_TRIALS_LAST: Duration = Duration::from_millis(250);
/// Suspects may keep coming, as from a fleet that restarts. With this rest they cost under 3% of the app's time.
const REST_AFTER_QUICK_TRIALS: Duration = Duration::from_secs(10);

/// What keeps a suspect from being alone.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub app_has_some: bool,
    /// A death would turn these copies into duplicates.
    pub has_copies_in_flight: bool,
}

#[derive(Clone, Copy)]
struct Trial {
    /// How long the app may go without settling anything.
    patience: Duration,
    /// It is given up then, whatever the app does.
    deadline: Time,
    may_kill_app: bool,
}

impl Trial {
    /// Whether there is work that this trial must not overlap with other deliveries.
    fn is_busy(self, work: Work) -> bool {
        work.app_has_some || (self.may_kill_app && work.has_copies_in_flight)
    }

    fn ends_at(self, app_progressed_at: Time) -> Time {
        self.deadline.min(app_progressed_at + self.patience)
    }
}

/// The short spell in which the suspects of a first death are tried.
#[derive(Default)]
struct QuickTrials {
    end_at: Option<Time>,
}

impl QuickTrials {
    /// Begins a spell if the rest after the last one is over. Returns a trial if a spell is on.
    fn admit(&mut self, now: Time) -> Option<Trial> {
        let end_at = match self.end_at {
            Some(end_at) if now < end_at + REST_AFTER_QUICK_TRIALS => end_at,
            _ => now + QUICK_TRIALS_LAST,
        };
        self.end_at = Some(end_at);
        // The patience is far longer than the spell, so an app that is merely slow does not suspend isolation.
        let trial = Trial { patience: REST_AFTER_QUICK_TRIALS, deadline: end_at, may_kill_app: true };
        (now < end_at).then_some(trial)
    }
}

pub struct Isolation<K, T> {
    line: Waiting<K, T>,
    /// The trial of the suspect that the app has now.
    trial: Option<Trial>,
    quick_trials: QuickTrials,
    /// When the app last settled a message, or was given one from this line.
    progressed_at: Time,
    suspended_until: Time,
    next_recall_at: Time,
}

impl<K: Copy + Eq, T: Withheld> Isolation<K, T> {
    pub fn new() -> Self {
        Self {
            line: Waiting::new(),
            trial: None,
            quick_trials: QuickTrials::default(),
            progressed_at: Time::EPOCH,
            suspended_until: Time::EPOCH,
            next_recall_at: Time::EPOCH,
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.trial.is_some() || !self.line.is_empty()
    }

    /// When the app's time with its suspect is up, if it has one and that is still to come.
    pub fn trial_lasts_until(&self, now: Time) -> Option<Time> {
        let ends_at = self.trial?.ends_at(self.progressed_at);
        (now < ends_at).then_some(ends_at)
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    /// Lets one delivery that found no room in the line be requeued, or says when to ask again. They go singly, so that
    /// each finds room and spends a quorum queue's delivery limit only once.
    pub fn recall(&mut self, now: Time) -> Result<(), Time> {
        if !self.line.is_empty() || now < self.next_recall_at {
            return Err(now + RECALL_EVERY);
        }
        self.next_recall_at = now + RECALL_EVERY;
        Ok(())
    }

    /// Ends a suspension, and the rest after quick trials.
    pub fn resume(&mut self) {
        self.suspended_until = Time::EPOCH;
        self.quick_trials = QuickTrials::default();
    }

    #[inline]
    pub fn progressed(&mut self, now: Time) {
        self.progressed_at = now;
    }

    pub fn withhold(&mut self, owner: K, delivery: T, now: Time) {
        // The app may have been idle, and its patience must not count that time.
        if !self.is_active() {
            self.progressed_at = now;
        }
        self.line.push(owner, delivery);
    }

    pub fn in_line(&self) -> impl Iterator<Item = &(K, T)> {
        self.line.iter()
    }

    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        self.line.withdraw(owner, leaves)
    }

    pub fn next_turn(&mut self, work: Work, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        let has_app_finished_trial = self.trial.is_some_and(|trial| !trial.is_busy(work));
        if has_app_finished_trial {
            self.trial = None;
        }
        while let Some((owner, next)) = self.line.first() {
            let mut next_trial = trial_for(next, &mut self.quick_trials, now);
            if now < self.suspended_until {
                next_trial = None;
            }

            // The next delivery waits for the suspect before it. If it is a suspect, it waits for any other work too.
            let blocking_trial = self.trial.or(next_trial).filter(|trial| trial.is_busy(work));
            if let Some(trial) = blocking_trial {
                let ends_at = trial.ends_at(self.progressed_at);
                if now < ends_at {
                    return Turn::Wait(ends_at);
                }
                self.give_up(trial, now);
                continue;
            }

            if !can_take(owner) {
                break;
            }
            self.trial = next_trial;
            self.progressed_at = now;
            return self.line.show_first(now);
        }
        Turn::Wait(Time::NEVER)
    }

    fn give_up(&mut self, trial: Trial, now: Time) {
        self.trial = None;
        let has_patience_run_out = now < trial.deadline;
        if has_patience_run_out {
            self.suspended_until = now + suspension_after(trial.patience);
        }
    }
}

/// `None` for a delivery that need not be alone.
fn trial_for(delivery: &impl Withheld, quick_trials: &mut QuickTrials, now: Time) -> Option<Trial> {
    match separation_of(delivery) {
        Separation::None | Separation::Group(_) => None,
        Separation::AloneAfterBatch => {
            Some(Trial { patience: batch_patience(delivery), deadline: Time::NEVER, may_kill_app: false })
        }
        Separation::AloneAfterDeath(patience) => Some(Trial { patience, deadline: Time::NEVER, may_kill_app: true }),
        Separation::AloneIfQuick => quick_trials.admit(now),
    }
}
