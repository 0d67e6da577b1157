//! Promise 6: a publish arrives once and in order, or is refused promptly and only while the broker is slow.

use std::collections::BTreeMap;
use std::time::Duration;

use damper_policy::Time;

use super::{Audit, Id, SIDE, Stream};
use crate::env::seconds;
use crate::scenario::Assurance;

/// Five times `shed.after` for a publish that others have overtaken, and the pause that a commit or a close may add.
const ANSWERED_WITHIN: Duration = seconds(9);

#[derive(Clone, Copy, Default)]
pub struct Publish {
    stream: Stream,
    channel: u16,
    assurance: Assurance,
    is_rolled_back: bool,
    arrivals: u32,
    /// By a side connection, which may overtake the original.
    was_sent_again: bool,
    is_confirm_withheld: bool,
    /// It was nacked, and the app took no notice.
    is_refusal_ignored: bool,
    /// Whether the broker acked or nacked it.
    answer: Option<bool>,
}

/// The last publish to arrive from each connection, under channel 0, and from each of its channels.
#[derive(Default)]
pub struct Order(BTreeMap<(Stream, u16), Id>);

impl Audit {
    pub fn published(&mut self, id: Id, stream: Stream, channel: u16, assurance: Assurance) {
        self.record(id).publish = Some(Publish { stream, channel, assurance, ..Publish::default() });
    }

    pub fn rolled_back(&mut self, id: Id) {
        self.publish(id).is_rolled_back = true;
        let arrivals = self.publish(id).arrivals;
        self.require(arrivals == 0, id, "damper committed the app's open transaction");
    }

    /// A message reaches its queue from outside the run.
    pub fn flowed_in(&mut self, id: Id) {
        self.join_line(id);
    }

    /// The broker takes an app's publish, on the connection `by`.
    pub fn arrived(&mut self, id: Id, by: Stream) {
        self.publish(id).arrivals += 1;
        self.publish(id).was_sent_again |= by == SIDE;
        let Publish { stream, channel, assurance, is_rolled_back, arrivals, was_sent_again, .. } = *self.publish(id);
        let is_transacted = assurance == Assurance::Transactions;
        self.require(!is_rolled_back, id, "a publish arrived after its rollback");
        let may_be_sent_again = was_sent_again && arrivals <= self.times_it_may_arrive(id);
        self.require(arrivals == 1 || may_be_sent_again, id, "a publish arrived twice");
        if by == SIDE {
            self.totals.publishes_of_departed += 1;
            self.require(!is_transacted, id, "an open transaction's publish was sent without it");
        }
        if arrivals == 1 {
            self.join_line(id);
        }
        // A departed client's publishes keep their order only within each channel, and so does one that may be a caller's.
        let may_be_overtaken = by == SIDE || (assurance == Assurance::Confirms && self.scenario.refuses_only_callers());
        let scopes = if may_be_overtaken { &[channel][..] } else { &[channel, 0] };
        for &scope in scopes.iter().filter(|_| arrivals == 1 && !is_transacted) {
            let last = self.order.0.insert((stream, scope), id);
            self.require(last < Some(id), id, "publishes arrived out of order");
        }
    }

    /// Damper sends again what a departed client wrote just before the broker blocked it.
    pub(super) fn times_it_may_arrive(&self, id: Id) -> u32 {
        let publish = self.records[id as usize].publish;
        if publish.is_some_and(|publish| self.is_leaving(publish.stream)) { self.allowances.sendings } else { 1 }
    }

    pub fn confirm_withheld(&mut self, id: Id) {
        self.publish(id).is_confirm_withheld = true;
    }

    pub fn is_confirm_withheld(&self, id: Id) -> bool {
        self.records[id as usize].publish.is_some_and(|publish| publish.is_confirm_withheld)
    }

    pub fn answered_by_broker(&mut self, id: Id, is_ack: bool) {
        self.publish(id).answer = Some(is_ack);
    }

    /// An app gets the answer to a publish.
    pub fn answered(&mut self, id: Id, is_ack: bool) {
        if self.publish(id).answer == Some(is_ack) {
            return;
        }
        self.require(!is_ack, id, "a publish was acked that the broker had not confirmed");
        self.require(self.spec(id).retries == 0, id, "a framework's retry was refused");
        self.require(self.may_refuse(), id, "a publish was refused while the broker was healthy");
        self.totals.nacked_publishes += 1;
    }

    pub fn refusal_ignored(&mut self, id: Id) {
        self.publish(id).is_refusal_ignored = self.scenario.apps_ignore_refusals;
    }

    /// A nacked publish may still be in the buffer, so where a fault has cut its connection off, the loss is the fault's.
    pub(super) fn is_refusal_ignored(&self, id: Id) -> bool {
        let publish = self.records[id as usize].publish;
        publish.is_some_and(|publish| publish.is_refusal_ignored && !self.is_severed(publish.stream))
    }

    pub fn may_have_job(&mut self, app: usize) {
        self.had_job_at[app % self.scenario.sidecars] = self.now;
    }

    /// By when an app must have the answer to a publish. One that follows a framework's retry waits with it, and a caller
    /// waits for the jobs behind its sidecar.
    pub fn answer_due_at(
        &self,
        app: usize,
        published_at: Time,
        is_caller: bool,
        may_follow_retry: bool,
    ) -> Option<Time> {
        if !self.scenario.never_blocks() || may_follow_retry {
            return None;
        }
        if !self.scenario.refuses_only_callers() {
            return Some(published_at + ANSWERED_WITHIN);
        }
        is_caller.then(|| published_at.max(self.had_job_at[app % self.scenario.sidecars]) + ANSWERED_WITHIN)
    }

    pub fn refused_channel(&mut self) {
        self.totals.refused_channels += 1;
        self.require(self.may_refuse(), 0, "a channel was refused while the broker was healthy");
    }

    fn may_refuse(&self) -> bool {
        self.scenario.sheds() && self.now <= self.allowances.slow_until
    }

    /// And the app will not learn of its loss, or would not act on that.
    pub(super) fn is_on_its_way(&self, id: Id) -> bool {
        let is_never_nacked = self.spec(id).retries > 0 || self.scenario.refuses_only_callers();
        let is_entrusted = |publish: Publish| match publish.assurance {
            Assurance::None => true,
            Assurance::Confirms => is_never_nacked,
            Assurance::Transactions => false,
        };
        self.records[id as usize].publish.is_some_and(|publish| is_entrusted(publish) && publish.arrivals == 0)
    }

    /// At the end. Returns whether it ever reached the broker.
    pub(super) fn check_arrival(&mut self, id: Id) -> bool {
        let Some(publish) = self.record(id).publish else { return true };
        let is_owed = publish.assurance == Assurance::None && publish.arrivals == 0 && !self.is_severed(publish.stream);
        self.require(!is_owed, id, "an accepted publish never arrived");
        publish.arrivals > 0
    }

    fn publish(&mut self, id: Id) -> &mut Publish {
        self.record(id).publish.as_mut().unwrap()
    }
}
