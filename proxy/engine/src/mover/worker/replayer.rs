//! Searches of the failed queue: for `auto_replay`, for the age of its first message, and to keep it from expiring.
//!
//! What is not taken stays unacked until the search ends, and then goes back in its order. A command would
//! miss those messages, so a search holds the lock that commands wait for. Where a policy may limit that, a message
//! that has gone back before is replaced by a fresh copy instead, and so are all after it, to keep their order.

use std::rc::Rc;
use std::time::Duration;

use damper_broker::stored::{Envelope, Route};
use damper_codec::Message;
use damper_policy::{Diagnosis, Time};

use super::copier::PublishChannel;
use super::job::{Job, Origin, was_requeued_before};
use super::plan::Plan;
use super::step::{Status, Step};
use crate::mover::connection::SideConnection;
use crate::mover::timers::Timer;
use crate::shared::{Body, Trouble};

/// A quorum queue puts a returned message behind earlier returns, so a peek can move the first message to the
/// back. It is made only when that message may have changed, and at most this often.
const PEEK_EVERY: Duration = Duration::from_secs(300);
/// Each search takes the lock and reads the whole queue, so a flapping dependency must not start one after another.
const REPLAY_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// An older success does not show that the outage is over.
const SUCCESS_COUNTS_FOR: Duration = Duration::from_secs(10);
/// A search gives up after passing this many messages, which bounds the list of their tags.
const MAX_KEPT: usize = 1_000_000;
/// The failed queue is used this often within its `expires`, so that one or two tries may fail.
const USES_WITHIN_EXPIRY: u32 = 4;
/// However short `expires` is.
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// To read when the first message was parked, which tells when `retention` will delete it.
    Peek,
    /// To give the messages of an outage one more round, for `auto_replay`.
    Replay,
    /// Only a consumer or a get counts as the use of a quorum queue.
    KeepAlive,
}

/// What the rest of the worker is doing.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub is_serving: bool,
    pub needs_lock: bool,
    pub has_jobs: bool,
    pub awaits_confirms: bool,
}

#[must_use]
#[derive(Debug, PartialEq, Eq)]
pub enum Search {
    NotDue,
    Waits,
    Calls(Step),
    /// Closing the channel hands back what the search holds.
    MustStop,
}

#[derive(Default)]
pub struct Replayer {
    running: Option<Purpose>,
    /// The tags of the messages that go back when the search ends.
    kept: Vec<u64>,
    /// How many of the messages that were there when the search began are still to come.
    unseen: u64,
    /// One message has been replaced by a copy at the tail, so all later ones must follow it.
    is_renewing: bool,
    /// No delivery limit counts the messages that go back.
    hands_back_safely: bool,
    /// When this sidecar last did what keeps the queue from expiring.
    used_at: Time,
    /// The queue took no fresh copy, so another search could delete a message.
    is_unsafe: bool,
    /// Since the lock was taken, the broker has said that no edit is unfinished.
    knows_of_no_cut_off_edit: bool,
    /// When a message was last parked in an outage.
    outage_at: Time,
    /// No message of an outage is known to be left. At first, another sidecar may have left some.
    has_replayed_all: bool,
    may_replay_at: Time,
    may_peek_at: Time,
    may_keep_alive_at: Time,
    /// The first message is the one that the last peek saw.
    knows_first: bool,
    /// Copies get their turn between two gets.
    has_just_got: bool,
    /// The next replay that goes straight back has been paid for.
    has_paid: bool,
}

impl Replayer {
    pub fn is_replaying(&self) -> bool {
        self.running == Some(Purpose::Replay)
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn on_queue_created(&mut self, now: Time) {
        self.used_at = now;
    }

    /// Somebody else is searching the queue.
    pub fn postpone(&mut self, now: Time) {
        self.may_replay_at = now + REPLAY_AGAIN_AFTER;
        self.may_peek_at = now + REPLAY_AGAIN_AFTER;
        self.may_keep_alive_at = now + SHORTEST_KEEP_ALIVE;
    }

    /// An edit was cut off. A replay would send both the original and the edited copy, so it waits until a command has removed the first.
    pub fn on_edit_mark(&mut self, plan: &Plan, now: Time) {
        self.may_replay_at = now + REPLAY_AGAIN_AFTER;
        plan.queue.report(Trouble::AutoReplay, &format!("an edit in '{}' was cut off", plan.names.failed), now);
    }

    pub fn on_no_edit_mark(&mut self) {
        self.knows_of_no_cut_off_edit = true;
    }

    /// The answer holds for one search, and only while this sidecar keeps the lock.
    pub fn forget_edit_mark(&mut self) {
        self.knows_of_no_cut_off_edit = false;
    }

    pub fn on_stored(&mut self, job: &Job, route: Route, now: Time) {
        if route == Route::Failed && job.is_to_park() && is_replayable(&job.envelope) {
            self.outage_at = now;
            self.has_replayed_all = false;
        }
    }

    pub fn on_channel_gone(&mut self) {
        if self.is_replaying() {
            self.has_replayed_all = false;
        }
        self.running = None;
        self.kept = Vec::new();
    }

    /// Returns the failed queue's depth with what the search holds.
    pub fn on_count(&mut self, ready: u64, plan: &Plan) -> u64 {
        let depth = ready + self.kept.len() as u64;
        let mut depths = plan.queue.depths();
        if !plan.is_shared {
            let has_shrunk = Some(depth) < depths.parked;
            if has_shrunk {
                self.knows_first = false;
            }
            depths.parked = Some(depth);
        }
        if depths.parked == Some(0) {
            depths.oldest_parked_at = None;
            self.may_peek_at = Time::EPOCH;
        }
        depth
    }

    /// Begins a search that is due, or says how the running one goes on.
    pub fn advance(&mut self, worker: Conditions, out: &mut PublishChannel<'_>) -> Search {
        let queue = &out.plan.queue;
        let now = out.now;
        if self.running.is_none() {
            return match self.due_search(out.plan, now).or_else(|| self.due_keep_alive(out)) {
                Some(purpose) if worker.is_serving => self.try_to_begin(purpose, worker, out),
                _ => Search::NotDue,
            };
        }
        if self.is_replaying() && (!worker.is_serving || queue.is_paused()) {
            out.wake.set(Timer::Continue, now + Duration::from_millis(1));
            return Search::MustStop;
        }
        if self.is_replaying() && out.plan.replay_route() == Route::Back && !self.has_paid {
            if let Err(again_at) = queue.retries().pacer().pay_for_retry(now) {
                out.wake.set(Timer::Budget, again_at);
                return Search::Waits;
            }
            self.has_paid = true;
        }
        if std::mem::take(&mut self.has_just_got) {
            out.wake.set(Timer::Continue, now);
            return Search::Waits;
        }
        if worker.has_jobs { Search::Waits } else { Search::Calls(Step::Get) }
    }

    fn due_search(&self, plan: &Plan, now: Time) -> Option<Purpose> {
        let has_parked = plan.queue.depths().parked > Some(0);
        if plan.is_shared || !has_parked {
            return None;
        }
        let may_replay = plan.rules.failed.auto_replay && !plan.queue.is_paused() && now >= self.may_replay_at;
        if may_replay && !self.has_replayed_all && self.outage_is_over(plan, now) {
            return Some(Purpose::Replay);
        }
        let needs_peek = plan.rules.failed.retention.is_some() && !self.knows_first;
        (needs_peek && now >= self.may_peek_at).then_some(Purpose::Peek)
    }

    /// The app has lately had a success, and no message has been parked in an outage since.
    fn outage_is_over(&self, plan: &Plan, now: Time) -> bool {
        let Some(success_at) = plan.queue.retries().health().last_success() else { return false };
        success_at > self.outage_at && now - success_at < SUCCESS_COUNTS_FOR
    }

    fn due_keep_alive(&self, out: &PublishChannel<'_>) -> Option<Purpose> {
        let every = (out.routes.failed_expires? / USES_WITHIN_EXPIRY).max(SHORTEST_KEEP_ALIVE);
        (out.now - self.used_at >= every && out.now >= self.may_keep_alive_at).then_some(Purpose::KeepAlive)
    }

    /// Asks for the next call that the search needs, and begins it once there is none. One that cannot be made is put off.
    fn try_to_begin(&mut self, purpose: Purpose, worker: Conditions, out: &PublishChannel<'_>) -> Search {
        let search = match self.readiness(purpose, worker, out) {
            Status::Needs(step) => return Search::Calls(step),
            // The worker holds the call back, and publishes nothing, until the confirms are in.
            Status::Ready if worker.awaits_confirms => return Search::Calls(Step::Get),
            Status::Ready => {
                self.begin(purpose, out);
                Search::Calls(Step::Get)
            }
            Status::Broken(Step::DeclareFailed) => {
                let trouble = match purpose {
                    Purpose::Replay => Trouble::AutoReplay,
                    Purpose::Peek => Trouble::Retention,
                    Purpose::KeepAlive => Trouble::Policy,
                };
                out.plan.queue.report(trouble, &out.plan.names.failed, out.now);
                Search::Waits
            }
            Status::Broken(_) | Status::Never => Search::Waits,
        };
        match purpose {
            Purpose::Peek => self.may_peek_at = out.now + PEEK_EVERY,
            Purpose::Replay => self.may_replay_at = out.now + REPLAY_AGAIN_AFTER,
            Purpose::KeepAlive => self.may_keep_alive_at = out.now + SHORTEST_KEEP_ALIVE,
        }
        search
    }

    /// The first thing that a search lacks, or `Ready`.
    fn readiness(&self, purpose: Purpose, worker: Conditions, out: &PublishChannel<'_>) -> Status {
        let routes = &out.routes;
        let may_search = match purpose {
            Purpose::KeepAlive if routes.failed_keeps_hand_backs => Status::Ready,
            _ if self.is_unsafe => Status::Broken(Step::DeclareFailed),
            _ => routes.failed_is_own,
        };
        let must_seek_edit_mark = purpose == Purpose::Replay && !self.knows_of_no_cut_off_edit;
        let needs = [
            may_search,
            routes.status(Route::Failed),
            if purpose == Purpose::Replay { routes.status(out.plan.replay_route()) } else { Status::Ready },
            if worker.needs_lock { Status::Needs(Step::Lock) } else { Status::Ready },
            if must_seek_edit_mark { Status::Needs(Step::FindEditMark) } else { Status::Ready },
        ];
        needs.into_iter().find(|status| *status != Status::Ready).unwrap_or(Status::Ready)
    }

    fn begin(&mut self, purpose: Purpose, out: &PublishChannel<'_>) {
        let queue = &out.plan.queue;
        if purpose != Purpose::KeepAlive {
            queue.recovered(Trouble::AutoReplay);
            queue.recovered(Trouble::Retention);
        }
        if purpose == Purpose::Replay {
            // Whatever cuts the search short takes this back.
            self.has_replayed_all = true;
            self.outage_at = Time::EPOCH;
        }
        self.running = Some(purpose);
        self.forget_edit_mark();
        self.is_renewing = false;
        self.hands_back_safely = out.routes.failed_keeps_hand_backs;
        self.used_at = out.now;
        self.unseen = queue.depths().parked.unwrap_or(0);
    }

    /// Takes the answer to a get, and returns the copy to make, if any.
    #[must_use]
    pub fn on_message(&mut self, message: Message, plan: &Plan, connection: &SideConnection, now: Time) -> Option<Job> {
        self.has_just_got = true;
        self.unseen = self.unseen.saturating_sub(1);
        let tag = message.delivery().tag;
        let stored = connection.read_envelope(&message.header());
        if self.running == Some(Purpose::Peek) {
            plan.queue.depths().oldest_parked_at = stored.as_ref().map(|envelope| envelope.last_failed_at);
            self.knows_first = true;
        }
        let to_replay = stored
            .filter(|envelope| self.is_replaying() && envelope.queue == plan.queue.name && is_replayable(envelope));
        let is_replayed = to_replay.is_some();
        // A renewal keeps the message's own headers, so its envelope is never written.
        let mut envelope = to_replay.unwrap_or_else(|| Envelope::new("", b"", b"", &message.header(), now));
        envelope.reset(now);
        envelope.auto_replayed = true;
        let lease = connection.shared().windows.lease(message.frames().len() as u64);
        let body = Rc::new(Body { message, lease });
        let job = Job { origin: Origin::Replay(tag), queue: plan.queue.clone(), body, envelope, tries: 0 };
        if !is_replayed {
            return self.keep_parked(tag, job);
        }
        self.has_paid = false;
        Some(job)
    }

    /// A peek and a keep-alive need only one message.
    pub fn has_seen_enough(&self) -> bool {
        !self.is_replaying() || self.unseen == 0 || self.kept.len() >= MAX_KEPT
    }

    /// Returns the renewal to make instead, if any.
    #[must_use]
    pub fn could_not_replay(&mut self, tag: u64, job: Job) -> Option<Job> {
        self.has_replayed_all = false;
        self.keep_parked(tag, Job { tries: 0, ..job })
    }

    /// Ends the search.
    #[must_use]
    pub fn could_not_renew(&mut self, tag: u64) -> Vec<u64> {
        self.is_unsafe = true;
        self.kept.push(tag);
        self.end()
    }

    /// Returns the tags to requeue.
    #[must_use]
    pub fn end(&mut self) -> Vec<u64> {
        self.running = None;
        std::mem::take(&mut self.kept)
    }

    /// The message stays parked: it goes back when the search ends, or is replaced by the fresh copy that is returned.
    fn keep_parked(&mut self, tag: u64, job: Job) -> Option<Job> {
        // Once the search has ended, nothing else would settle it.
        let has_ended = self.running.is_none();
        let return_could_delete_it = !self.hands_back_safely && was_requeued_before(&job.body.message);
        if has_ended || return_could_delete_it {
            self.is_renewing = true;
        }
        if self.is_renewing {
            return Some(Job { origin: Origin::Renewal(tag), ..job });
        }
        self.kept.push(tag);
        None
    }
}

/// It was parked in an outage, and has not had its extra round.
fn is_replayable(envelope: &Envelope) -> bool {
    envelope.diagnosis == Some(Diagnosis::Outage) && !envelope.auto_replayed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::at;
    use crate::mover::worker::fixtures::{Bench, requeued_before};

    const IDLE: Conditions =
        Conditions { is_serving: true, needs_lock: false, has_jobs: false, awaits_confirms: false };

    /// Of a failed queue with four messages, with `auto_replay`.
    fn replaying() -> (Replayer, Bench) {
        let mut replayer = Replayer::default();
        let mut bench = Bench::new();
        Rc::make_mut(&mut bench.plan.rules).failed.auto_replay = true;
        replayer.on_count(4, &bench.plan);
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(0))), Search::NotDue, "nothing has succeeded yet");
        bench.plan.queue.pretend(damper_policy::Event::Acked, at(1));
        let unlocked = Conditions { needs_lock: true, ..IDLE };
        assert_eq!(replayer.advance(unlocked, &mut bench.outlet(at(1))), Search::Calls(Step::Lock));
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(1))), Search::Calls(Step::FindEditMark));
        replayer.on_no_edit_mark();
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(1))), Search::Calls(Step::Get));
        (replayer, bench)
    }

    fn parked(bench: &Bench, tag: u64, diagnosis: Diagnosis) -> Message {
        bench.stored(tag, Route::Failed, |envelope| envelope.diagnosis = Some(diagnosis))
    }

    #[test]
    fn an_outage_is_replayed_and_from_a_message_that_has_gone_back_before_the_rest_are_renewed() {
        let (mut replayer, bench) = replaying();
        let poison = |tag| parked(&bench, tag, Diagnosis::Poison);
        let jobs = [poison(1), parked(&bench, 2, Diagnosis::Outage), requeued_before(3), poison(4)].map(|message| {
            assert!(!replayer.has_seen_enough());
            replayer.on_message(message, &bench.plan, &bench.connection, at(1)).map(|job| job.origin)
        });
        assert!(matches!(jobs, [None, Some(Origin::Replay(2)), Some(Origin::Renewal(3)), Some(Origin::Renewal(4))]));
        assert!(replayer.has_seen_enough());
        assert_eq!((replayer.on_count(0, &bench.plan), replayer.end()), (1, vec![1]));
    }

    #[test]
    fn a_replay_that_a_pause_stops_is_taken_up_again() {
        let (mut replayer, mut bench) = replaying();
        bench.plan.queue.set_paused(true, at(1));
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(1))), Search::MustStop);
        replayer.on_channel_gone();
        bench.plan.queue.set_paused(false, at(2));
        replayer.on_no_edit_mark();
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(6))), Search::Calls(Step::Get));
    }

    #[test]
    fn a_queue_that_would_expire_is_used_in_time_and_nothing_is_rewritten() {
        let mut replayer = Replayer::default();
        let mut bench = Bench::new();
        bench.routes.failed_expires = Some(Duration::from_secs(40));
        bench.routes.failed_keeps_hand_backs = true;
        replayer.on_queue_created(at(0));
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(9))), Search::NotDue);
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(10))), Search::Calls(Step::Get));
        assert!(replayer.on_message(requeued_before(1), &bench.plan, &bench.connection, at(10)).is_none());
        assert!(replayer.has_seen_enough() && replayer.end() == [1]);
    }

    #[test]
    fn an_unfinished_edit_puts_a_replay_off_and_is_reported() {
        let (mut replayer, mut bench) = replaying();
        replayer.on_channel_gone();
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(6))), Search::Calls(Step::FindEditMark));
        replayer.on_edit_mark(&bench.plan, at(6));
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(7))), Search::NotDue);
        assert_eq!(bench.plan.queue.troubles(), [Trouble::AutoReplay]);
    }

    #[test]
    fn a_queue_that_took_no_renewal_is_not_searched_again() {
        let (mut replayer, mut bench) = replaying();
        replayer.has_replayed_all = false;
        assert_eq!(replayer.could_not_renew(1), [1]);
        assert_eq!(replayer.advance(IDLE, &mut bench.outlet(at(6))), Search::Waits);
        assert_eq!(bench.plan.queue.troubles(), [Trouble::AutoReplay]);
    }
}
