//! What a channel does with its deliveries: handles them one at a time, settles them, or dies.

use std::collections::VecDeque;

use damper_codec::{Message, Outcome, Settle, Via, put};
use damper_policy::Time;
use damper_tests::Args;

use super::worker::{CONSUMER_TAG, Context, Phase, Worker};
use crate::audit::Id;
use crate::env::{START, id_of, millis};
use crate::scenario::{Consuming, Death, JOBS, Nature, RESULTS};

const GET: [u8; 4] = [0, 60, 0, 70];
const RECOVER: [u8; 4] = [0, 60, 0, 110];
/// Damper's 50 ms before a cancel, and what the network and a paused publish may take from the gap.
const HAND_BACK_MILLIS: u64 = 400;

#[derive(Clone, Copy)]
struct Job {
    tag: u64,
    id: Id,
    result: Option<Id>,
}

#[derive(Default)]
pub struct Work {
    last_tag: u64,
    inbox: VecDeque<Job>,
    /// When the handler is done with the first job, or the next poll is due.
    busy_until: Time,
    /// Handled, and waiting for one ack with `multiple`.
    batch: Vec<Job>,
    /// Settled in the open transaction.
    settled: Vec<(Job, Outcome)>,
    /// The failures in each commit that awaits its answer.
    pub committing: VecDeque<Vec<Id>>,
    recent_requeues: VecDeque<(Time, Id)>,
}

impl Worker {
    pub fn on_delivery(&mut self, message: &Message, cx: &mut Context<'_>) {
        let (delivery, id, audit) = (message.delivery(), id_of(message), &mut cx.env.audit);
        self.work.last_tag += 1;
        audit.require(delivery.tag == self.work.last_tag, id, "an app's tags do not rise by one");
        let is_ours = |key: &[u8]| damper::stored::is_ours(key) && key != b"x-damper-attempts";
        let is_marked = message.header().headers().fields().any(|field| is_ours(field.key));
        let is_restored = !is_marked && delivery.exchange.is_empty() && delivery.routing_key == JOBS.as_bytes();
        audit.require(is_restored, id, "an app saw a copy that was not restored");
        if let Via::Get { .. } = delivery.via {
            self.on_answer(GET, cx);
            self.work.busy_until = cx.env.now;
        }
        if !self.calls.contains(&RECOVER) {
            if self.work.inbox.is_empty() {
                self.work.busy_until = cx.env.after_millis(0..=self.role.consuming.unwrap().handling_millis);
            }
            self.work.inbox.push_back(Job { tag: delivery.tag, id, result: None });
        }
    }

    pub fn consume(&mut self, cx: &mut Context<'_>) -> Option<Death> {
        let consuming = self.role.consuming?;
        if std::mem::take(&mut self.wants_recover) {
            self.finish_batch(false, cx);
            self.work.inbox.clear();
            self.call(Args::method(60, 110).u8(1), cx);
        }
        while self.calls.is_empty() && (consuming.polls || !self.work.inbox.is_empty()) {
            if !cx.env.is_due(self.work.busy_until) {
                break;
            }
            let Some(job) = self.work.inbox.pop_front() else {
                self.call(Args::method(60, 70).u16(0).short(JOBS).u8(0), cx);
                self.work.busy_until = cx.env.after_millis(100..=600);
                break;
            };
            cx.env.stirred = true;
            if let Some(death) = self.handle(job, consuming, cx) {
                return Some(death);
            }
            self.work.busy_until = cx.env.after_millis(0..=consuming.handling_millis);
            if self.work.inbox.is_empty() || self.work.batch.len() + self.work.settled.len() >= consuming.batch {
                self.finish_batch(true, cx);
            }
        }
        None
    }

    fn handle(&mut self, mut job: Job, consuming: Consuming, cx: &mut Context<'_>) -> Option<Death> {
        let now = cx.env.now;
        cx.env.audit.handled(job.id, cx.sidecar, now);
        let record = cx.env.audit.record(job.id);
        let fails = match record.nature {
            Nature::Killer => return Some(self.die(job, consuming.death, cx)),
            Nature::Failing(times) if record.failures < times => true,
            _ => cx.scenario.outage.contains(&(now - START)),
        };
        cx.env.trace(format_args!("stream {}/{} handles #{}: fails={fails}", cx.stream, self.channel, job.id));
        if fails {
            let multiple = consuming.batch > 1 && self.work.batch.is_empty();
            self.settle(&[job], multiple, consuming.on_failure, cx);
        } else {
            job.result = consuming.publishes_results.then(|| self.publish(RESULTS, cx.scenario.largest_body_bytes, cx));
            self.work.batch.push(job);
        }
        None
    }

    fn die(&mut self, job: Job, death: Death, cx: &mut Context<'_>) -> Death {
        cx.env.trace(format_args!("stream {}/{} dies of #{}: {death:?}", cx.stream, self.channel, job.id));
        cx.env.audit.failed(job.id, cx.sidecar, cx.env.now);
        match death {
            Death::LostSocket => {}
            Death::CleanClose => self.cancel(cx),
            Death::ChannelError => {
                self.call(Args::method(50, 10).u16(0).short("missing").u8(1).long([]), cx);
                self.phase = Phase::Doomed;
                cx.env.audit.faults.channel_errors += 1;
            }
        }
        death
    }

    /// `jobs` are all that the settlement covers, in the order of their tags.
    fn settle(&mut self, jobs: &[Job], multiple: bool, outcome: Outcome, cx: &mut Context<'_>) {
        let Some(last) = jobs.last() else { return };
        let is_all = multiple && last.tag == self.work.last_tag && self.is_sure_of_its_tags();
        put::settle(cx.out, self.channel, Settle { tag: if is_all { 0 } else { last.tag }, multiple, outcome });
        for job in jobs {
            if self.is_transacted() {
                self.work.settled.push((*job, outcome));
            } else {
                self.report(*job, outcome, cx);
            }
        }
    }

    /// Tag 0 would also settle a delivery that is on its way.
    fn is_sure_of_its_tags(&self) -> bool {
        self.role.consuming.is_some_and(|consuming| consuming.polls)
    }

    fn report(&mut self, job: Job, outcome: Outcome, cx: &mut Context<'_>) {
        let now = cx.env.now;
        if outcome == Outcome::Ack {
            return cx.env.audit.succeeded(job.id, job.result);
        }
        cx.env.audit.failed(job.id, cx.sidecar, now);
        let recent = &mut self.work.recent_requeues;
        while recent.front().is_some_and(|(at, _)| now - *at > millis(HAND_BACK_MILLIS)) {
            recent.pop_front();
        }
        recent.extend((outcome == Outcome::Requeue).then_some((now, job.id)));
    }

    fn finish_batch(&mut self, may_roll_back: bool, cx: &mut Context<'_>) {
        let batch = std::mem::take(&mut self.work.batch);
        self.settle(&batch, batch.len() > 1, Outcome::Ack, cx);
        self.end_transaction(may_roll_back, cx);
    }

    pub fn end_transaction(&mut self, may_roll_back: bool, cx: &mut Context<'_>) {
        if self.work.settled.is_empty() && self.uncommitted.is_empty() {
            return;
        }
        let (settled, published) = (std::mem::take(&mut self.work.settled), std::mem::take(&mut self.uncommitted));
        if may_roll_back && cx.env.one_in(6) {
            self.call(Args::method(90, 30), cx);
            published.into_iter().for_each(|id| cx.env.audit.rolled_back(id));
            self.work.inbox.extend(settled.into_iter().map(|(job, _)| job));
            self.work.inbox.make_contiguous().sort_by_key(|job| job.tag);
        } else {
            self.commit(
                settled.iter().filter(|(_, outcome)| *outcome != Outcome::Ack).map(|(job, _)| job.id).collect(),
                cx,
            );
            settled.into_iter().for_each(|(job, outcome)| self.report(job, outcome, cx));
        }
    }

    fn commit(&mut self, failures: Vec<Id>, cx: &mut Context<'_>) {
        self.call(Args::method(90, 20), cx);
        self.work.committing.push_back(failures);
    }

    /// pika hands back its prefetched messages and then cancels. Spring cancels first.
    pub fn cancel(&mut self, cx: &mut Context<'_>) {
        self.finish_batch(false, cx);
        if self.role.consuming.is_some_and(|consuming| !consuming.polls) {
            if !self.is_transacted() && cx.env.one_in(2) {
                self.hand_back(cx);
            }
            self.call(Args::cancel(CONSUMER_TAG), cx);
            let since = cx.env.now;
            let recent = self.work.recent_requeues.drain(..).filter(|(at, _)| since - *at <= millis(HAND_BACK_MILLIS));
            recent.for_each(|(_, id)| cx.env.audit.excuse(id));
        } else {
            // A poller has nothing to cancel, so damper must take what it leaves for a failure.
            self.work.inbox.iter().for_each(|job| cx.env.audit.failed(job.id, cx.sidecar, cx.env.now));
            self.work.inbox.drain(..).for_each(|job| cx.env.audit.excuse(job.id));
        }
        (self.phase, cx.env.stirred) = (Phase::Cancelling, true);
    }

    /// Returns whether the channel may now close.
    pub fn hand_back(&mut self, cx: &mut Context<'_>) -> bool {
        let must_commit = self.is_transacted() && !self.work.inbox.is_empty();
        self.work.inbox.drain(..).for_each(|job| cx.out.extend(Args::reject(job.tag, true).frame(self.channel)));
        if must_commit {
            self.commit(Vec::new(), cx);
        }
        !must_commit
    }
}
