//! What a worker does in the failed queue besides publishing: it counts it, searches it, and holds its lock meanwhile.
//!
//! The lock keeps commands and other sidecars out. It is taken for a search, and for the last messages that fit, and it
//! is released as soon as neither is under way.

use damper_broker::amqp::refusal::{ACCESS_REFUSED, RESOURCE_LOCKED, Refusal};
use damper_broker::stored::Route;
use damper_policy::Time;

use super::capacity::Count;
use super::copier::{Copier, PublishChannel};
use super::job::Job;
use super::lock::FailedQueueLock;
use super::plan::Plan;
use super::replayer::{Conditions, Replayer, Search};
use super::step::{Answered, QueueCount, Step};

/// What the worker must do for the failed queue.
#[must_use]
pub enum Next {
    Nothing,
    Call(Step),
    /// Closing the channel hands back the messages that a search holds.
    ReopenChannel,
}

#[derive(Default)]
pub struct FailedQueueAccess {
    replayer: Replayer,
    lock: FailedQueueLock,
}

impl FailedQueueAccess {
    pub fn holds_lock(&self) -> bool {
        self.lock.is_held()
    }

    pub fn replayer(&self) -> &Replayer {
        &self.replayer
    }

    pub fn replayer_mut(&mut self) -> &mut Replayer {
        &mut self.replayer
    }

    /// Parking comes before a search. `to_park` is the window's next message for the failed queue.
    pub fn next(
        &mut self,
        is_serving: bool,
        to_park: Option<&Job>,
        copier: &mut Copier,
        out: &mut PublishChannel<'_>,
    ) -> Next {
        let worker = Conditions {
            is_serving,
            needs_lock: self.lock.must_be_taken(),
            has_jobs: !copier.jobs().is_empty(),
            awaits_confirms: !copier.confirms().are_settled(),
        };
        if let Some(step) = copier.parking_step(to_park, worker.needs_lock, out) {
            return Next::Call(step);
        }
        match self.replayer.advance(worker, out) {
            Search::Calls(step) => Next::Call(step),
            Search::MustStop => Next::ReopenChannel,
            Search::NotDue if self.lock.is_held() && !copier.is_parking(to_park, &out.routes, out.now) => {
                Next::Call(Step::Unlock)
            }
            Search::NotDue | Search::Waits => Next::Nothing,
        }
    }

    /// The worker is about to make this call.
    pub fn before_call(&mut self, step: Step, copier: &mut Copier) {
        match step {
            Step::Lock => {
                self.lock.take();
                self.replayer.forget_edit_mark();
            }
            Step::Unlock => copier.capacity().lock_released(),
            _ if step.counts_failed_queue() => copier.failed_count_was_asked(),
            _ => {}
        }
    }

    pub fn on_success(&mut self, answered: &Answered, copier: &mut Copier, plan: &Plan, now: Time) {
        match answered.step {
            Step::DeclareFailed if answered.creates_queue => self.replayer.on_queue_created(now),
            Step::FindEditMark => self.replayer.on_edit_mark(plan, now),
            Step::Unlock => self.on_lock_gone(copier),
            _ => {}
        }
    }

    pub fn on_refusal(&mut self, step: Step, refusal: &Refusal, copier: &mut Copier, now: Time) {
        match step {
            Step::Lock => {
                let another_has_it = refusal.code == RESOURCE_LOCKED;
                if let Some(again_at) = self.lock.on_refused(another_has_it, now) {
                    self.replayer.postpone(now);
                    copier.close_until(Route::Failed, again_at);
                }
            }
            // A login that may not ask goes without, as it does without the lock.
            Step::FindEditMark => self.replayer.on_no_edit_mark(),
            Step::Unlock => self.on_lock_gone(copier),
            _ => {}
        }
    }

    /// The failed queue's count in this answer, if it has one. A login that may not count parks as if the queue were
    /// empty, and leaves the bound to the broker.
    pub fn count_in(answered: &Answered, now: Time) -> Option<QueueCount> {
        match answered.refusal() {
            None if answered.step.counts_failed_queue() => Some(answered.count(now)),
            Some(refusal) if answered.step == Step::FailedDepth && refusal.code == ACCESS_REFUSED => {
                Some(QueueCount::default())
            }
            _ => None,
        }
    }

    pub fn on_count(&mut self, count: QueueCount, copier: &mut Copier, plan: &Plan, now: Time) {
        let count = Count {
            messages: self.replayer.on_count(count.ready, plan),
            has_consumers: count.consumers > 0,
            is_under_lock: !self.lock.must_be_taken(),
        };
        copier.capacity().counted(count, now);
    }

    /// The worker has released the lock, or it has gone with the connection.
    pub fn on_lock_gone(&mut self, copier: &mut Copier) {
        self.lock = FailedQueueLock::default();
        copier.capacity().lock_released();
    }
}
