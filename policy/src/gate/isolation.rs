//! After a death, and for the last attempt after a failed batch, the app gets each suspect alone. The next failure then
//! names the culprit.

use std::collections::VecDeque;
use std::time::Duration;

use super::withheld::{Turn, Withheld, batch_patience, withdraw};
use crate::{Separation, Time};

const RECALL_EVERY: Duration = Duration::from_millis(5);
/// All the suspects of a first death together may hold the app up for this long, once in the second time.
const QUICK_TRIALS_LAST: Duration = Duration::from_millis(250);
const QUICK_TRIALS_EVERY: Duration = Duration::from_secs(10);

/// What keeps a suspect from being alone.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub app_has_some: bool,
    /// A death would turn them into duplicates.
    pub has_copies_in_flight: bool,
}

#[derive(Clone, Copy)]
struct Trial {
    /// How long the app may go without settling anything.
    patience: Duration,
    /// It is given up then, whatever the app does.
    ends_at: Time,
    may_kill: bool,
}

impl Trial {
    fn is_busy(self, work: Work) -> bool {
        work.app_has_some || (self.may_kill && work.has_copies_in_flight)
    }
}

pub struct Isolation<K, T> {
    /// Deliveries that wait their turn, each with its owner.
    line: VecDeque<(K, T)>,
    /// Of the suspect that the app has now.
    trial: Option<Trial>,
    quick_trials_end_at: Time,
    progress_at: Time,
    /// The app does not settle one at a time, so until then suspects go through together.
    suspended_until: Time,
    recall_at: Time,
}

impl<K: Copy + Eq, T: Withheld> Isolation<K, T> {
    pub fn new() -> Self {
        let never = Time::EPOCH;
        Self {
            line: VecDeque::new(),
            trial: None,
            quick_trials_end_at: never,
            progress_at: never,
            suspended_until: never,
            recall_at: never,
        }
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.trial.is_some() || !self.line.is_empty()
    }

    pub fn is_trying(&self, now: Time) -> bool {
        self.trial_ends_at().is_some_and(|ends_at| now < ends_at)
    }

    pub fn trial_ends_at(&self) -> Option<Time> {
        self.trial.map(|trial| trial.ends_at.min(self.progress_at + trial.patience))
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    /// Whether one that found no room in the line may be requeued, or when to ask again. They go singly, so that
    /// each finds room and spends a quorum queue's delivery limit only once.
    pub fn recall(&mut self, now: Time) -> Result<(), Time> {
        if !self.line.is_empty() || now < self.recall_at {
            return Err(now + RECALL_EVERY);
        }
        self.recall_at = now + RECALL_EVERY;
        Ok(())
    }

    pub fn resume(&mut self) {
        (self.suspended_until, self.quick_trials_end_at) = (Time::EPOCH, Time::EPOCH);
    }

    #[inline]
    pub fn progressed(&mut self, now: Time) {
        self.progress_at = now;
    }

    pub fn withhold(&mut self, owner: K, delivery: T, now: Time) {
        if !self.is_active() {
            self.progress_at = now;
        }
        self.line.push_back((owner, delivery));
    }

    pub fn in_line(&self) -> impl Iterator<Item = &(K, T)> {
        self.line.iter()
    }

    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        withdraw(&mut self.line, owner, leaves)
    }

    pub fn next_turn(&mut self, work: Work, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        self.trial.take_if(|trial| !trial.is_busy(work));
        while let Some((owner, next)) = self.line.front() {
            let suspicion = trial_of(next, &mut self.quick_trials_end_at, now).filter(|_| now >= self.suspended_until);
            match self.trial.or(suspicion).filter(|trial| trial.is_busy(work)) {
                Some(Trial { ends_at, .. }) if now >= ends_at => self.trial = None,
                Some(Trial { patience, ends_at, .. }) if now < self.progress_at + patience => {
                    return Turn::Wait(ends_at.min(self.progress_at + patience));
                }
                Some(Trial { patience, .. }) => {
                    (self.trial, self.suspended_until) = (None, now + patience.saturating_mul(2))
                }
                None if !can_take(*owner) => break,
                None => {
                    let Some((owner, mut delivery)) = self.line.pop_front() else { break };
                    (self.trial, self.progress_at, delivery.attempt_mut().began_at) = (suspicion, now, now);
                    return Turn::Show(owner, delivery);
                }
            }
        }
        Turn::Wait(Time::NEVER)
    }
}

fn trial_of(delivery: &impl Withheld, quick_trials_end_at: &mut Time, now: Time) -> Option<Trial> {
    let (company, crash_window) = delivery.ask(|it| (it.separation(delivery.attempt()), it.rules().crash_window))?;
    let trial = |patience, ends_at, may_kill| Trial { patience, ends_at, may_kill };
    match company {
        Separation::None | Separation::Group(_) => None,
        Separation::AloneAfterBatch => Some(trial(batch_patience(crash_window), Time::NEVER, false)),
        Separation::AloneAfterDeath(patience) => Some(trial(patience, Time::NEVER, true)),
        Separation::AloneIfQuick => {
            if *quick_trials_end_at == Time::EPOCH || now >= *quick_trials_end_at + QUICK_TRIALS_EVERY {
                *quick_trials_end_at = now + QUICK_TRIALS_LAST;
            }
            (now < *quick_trials_end_at).then(|| trial(QUICK_TRIALS_EVERY, *quick_trials_end_at, true))
        }
    }
}
