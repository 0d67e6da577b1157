//! Promise 5: the broker lets go of a message only on the app's word, or for a confirmed copy. Each word and each
//! copy is good for one settlement.

use damper_codec::Outcome;

use super::{Audit, Fate, Id, SIDE, Stream, Subscription};

#[derive(Default)]
pub struct Custody {
    /// What the apps have said of it and the broker has yet to hear.
    words: Vec<Word>,
    /// Confirmed copies for which no original has been acked.
    spare_copies: u32,
    successes: u32,
    /// Whether the broker has carried out an app's ack, even one whose commit the app never saw answered.
    is_acked: bool,
    kept: u32,
    loss: Option<Loss>,
}

struct Word {
    stream: Stream,
    outcome: Outcome,
    /// What the app published first.
    follows: Option<Id>,
}

/// How a message that nobody had settled came to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// A purge, a deleted or full queue, the app's own discard, or a broker that had not confirmed it.
    Injected,
    SentWithoutAck(Subscription),
    AppsDeliveryLimit,
    DampersDeliveryLimit,
    /// A TTL or a length limit on one of damper's queues.
    Policy,
    /// Damper nacked it, and the app took no notice.
    RefusalIgnored,
}

impl Audit {
    /// An app has settled a message, or committed that.
    pub fn named(&mut self, id: Id, stream: Stream, outcome: Outcome, follows: Option<Id>) {
        if outcome != Outcome::Requeue {
            self.record(id).custody.words.push(Word { stream, outcome, follows });
        }
    }

    pub fn succeeded(&mut self, id: Id) {
        self.record(id).custody.successes += 1;
    }

    /// The app's channel ended before its commit was answered, so it takes that for a rollback.
    pub fn uncommitted(&mut self, id: Id, outcome: Outcome) {
        match outcome {
            Outcome::Ack => self.record(id).custody.successes -= 1,
            _ => self.uncount_failure(id),
        }
    }

    /// For a no-ack consumer, getting a message is finishing it.
    pub fn took_without_ack(&mut self, id: Id, app: usize) {
        self.progressed(id, app);
        self.succeeded(id);
    }

    pub fn copy_confirmed(&mut self, id: Id) {
        self.record(id).custody.spare_copies += 1;
    }

    /// Whether damper has yet to ack the original of a confirmed copy.
    pub(super) fn has_spare_copy(&self, id: Id) -> bool {
        self.records[id as usize].custody.spare_copies > 0
    }

    /// The broker carries out an ack, or a reject without requeue.
    pub fn settled(&mut self, id: Id, stream: Stream, outcome: Outcome) {
        let is_purge = stream == SIDE && self.allowances.may_be_purging(self.now);
        let mut words = self.records[id as usize].custody.words.iter();
        let is_its_word = |word: &Word| (word.stream, word.outcome) == (stream, outcome);
        let has_word = words.clone().any(is_its_word);
        let due =
            words.position(|word| is_its_word(word) && word.follows.is_none_or(|first| !self.is_on_its_way(first)));
        let custody = &mut self.record(id).custody;
        if let Some(at) = due {
            custody.words.remove(at);
            custody.is_acked |= outcome == Outcome::Ack;
        } else if is_purge {
            self.dropped(id, Loss::Injected);
        } else if outcome == Outcome::Ack && custody.spare_copies > 0 {
            custody.spare_copies -= 1;
        } else if has_word {
            self.fail(format!("an ack overtook an accepted publish: #{id}"));
        } else {
            self.fail(format!("lost by a settlement with no confirmed copy and no word from the app: #{id}"));
        }
    }

    /// Damper repeats a purge on a wait queue.
    pub fn purged_by_damper(&mut self, id: Id) {
        let is_asked_for = self.allowances.may_be_purging(self.now);
        self.require(is_asked_for, id, "lost by a purge that no app had just asked for");
        self.dropped(id, Loss::Injected);
    }

    pub fn dropped(&mut self, id: Id, loss: Loss) {
        self.record(id).custody.loss = Some(loss);
        self.withdraw_from_line(id);
    }

    /// It is in a queue at the end, or an operator has taken it from a failed queue.
    pub fn kept(&mut self, id: Id) {
        self.record(id).custody.kept += 1;
    }

    /// What became of each message, by its key.
    pub fn close_books(&mut self) -> Vec<(u64, Fate)> {
        (1..self.records.len() as Id).map(|id| (self.spec(id).key, self.fate(id))).collect()
    }

    fn fate(&mut self, id: Id) -> Fate {
        let has_arrived = self.check_arrival(id);
        let allowed = self.allowances.instances().saturating_mul(self.times_it_may_arrive(id));
        let Custody { successes, is_acked, kept, loss, .. } = self.record(id).custody;
        self.totals.duplicates += u64::from((successes + kept).saturating_sub(1));
        self.require(successes + kept <= allowed, id, "duplicated more often than the faults allow");
        let may_hold =
            !self.scenario.intervenes() || (self.failures(id) > 0 && self.allowances.counts_in_memory(&self.scenario));
        let limit = self.scenario.policies.dampers_delivery_limit;
        match loss {
            _ if is_acked || successes + kept > 0 => Fate::Safe,
            _ if !has_arrived && self.is_refusal_ignored(id) => Fate::Lost(id, Loss::RefusalIgnored),
            _ if !has_arrived => Fate::Excused,
            Some(Loss::Injected) => Fate::Excused,
            Some(Loss::SentWithoutAck(subscription)) if self.was_given_up(subscription) => Fate::Excused,
            // Holding spends a quorum queue's own delivery limit.
            Some(Loss::AppsDeliveryLimit) if may_hold => Fate::Excused,
            Some(Loss::DampersDeliveryLimit) if limit <= Some(self.allowances.interruptions.into()) => Fate::Excused,
            Some(loss) => Fate::Lost(id, loss),
            None => {
                self.fail(format!("lost without a trace: #{id}"));
                Fate::Excused
            }
        }
    }
}
