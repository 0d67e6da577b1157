//! The entries of the wait queue that this sidecar holds unacked, and their release when due.
//!
//! The broker bounds a consumer only in count, so the count follows the size of the entries. A new count needs a
//! new consumer; the worker gets one by reopening its channel, which hands the window back in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use damper_broker::stored::{Envelope, Route};
use damper_codec::Message;
use damper_policy::{RetryLine, Time};

use super::copier::{Copier, MAX_TRIES, PublishChannel};
use super::job::{Job, Origin, was_requeued_before};
use super::plan::Plan;
use super::rotation::Rotation;
use super::step::Status;
use crate::mover::connection::SideConnection;
use crate::mover::timers::Timer;
use crate::shared::{Body, Queue};

const FIRST_SIZE: u16 = 64;
const LARGEST_SIZE: u16 = 1000;
/// One entry is always allowed, however large.
const MAX_BYTES: u64 = 4 << 20;
const ENTRY_OVERHEAD_BYTES: u64 = 512;
const GROW_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// An entry blocks the window if it is this far from due while none is nearly so.
const FAR_FROM_DUE: Duration = Duration::from_secs(1);
const NEARLY_DUE: Duration = Duration::from_millis(100);
/// A sidecar whose app gets none of an outage's messages cannot see it end. After this it hands its window to the
/// others, and stays away for the second time.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(5);
const GIVE_WAY_FOR: Duration = Duration::from_secs(2);
/// Entries that were on their way during a purge arrive within this.
const PURGE_ECHO: Duration = Duration::from_secs(1);
const AFTER_A_FAILED_MOVE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WaitWindow {
    retries: RetryLine<Job>,
    /// Paid for, and waiting for room in the app's queue.
    due: VecDeque<Job>,
    /// At the cap, and waiting for room in the failed queue.
    parking: VecDeque<Job>,
    /// To be replaced by a fresh copy at once, since one more return could delete them.
    renewals: VecDeque<Job>,
    /// Entries that are unacked, those in flight included.
    count: usize,
    bytes: u64,
    size: u16,
    next_size: Option<u16>,
    must_reopen: bool,
    /// Since when the window has had an entry.
    filled_at: Time,
    may_grow_at: Time,
    rotation: Rotation,
    /// Other sidecars consume the wait queue too.
    is_shared: bool,
    away_until: Time,
    /// Retries go in batches, since each batch costs the broker a write to disk.
    may_release_at: Time,
    purged_at: Time,
}

impl WaitWindow {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// No entry is older.
    pub fn age(&self, now: Time) -> Duration {
        if self.is_empty() { Duration::ZERO } else { now - self.filled_at }
    }

    pub fn has_retry_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_to_park(&self) -> Option<&Job> {
        self.parking.front()
    }

    pub fn needs(&self, route: Route, is_queue_gone: bool) -> bool {
        match route {
            Route::Failed => !self.parking.is_empty() || (is_queue_gone && !self.is_empty()),
            Route::Wait => !self.renewals.is_empty(),
            Route::Back => !self.is_empty(),
        }
    }

    /// The prefetch for a new consumer.
    pub fn begin(&mut self, queue: &Queue) -> u16 {
        self.size = self.wanted_size(queue);
        self.size
    }

    /// Takes no more entries until the channel has been reopened.
    pub fn start_afresh(&mut self) {
        self.must_reopen = true;
    }

    /// Its channel has gone, or is new.
    pub fn clear(&mut self) {
        (self.retries, self.parking, self.renewals, self.count, self.bytes, self.must_reopen) = Default::default();
        self.due.clear();
    }

    pub fn counted_consumers(&mut self, consumers: u32, includes_own: bool) {
        self.is_shared = consumers > u32::from(includes_own);
    }

    /// It is leaving the wait queue to other sidecars.
    pub fn is_away(&self, now: Time) -> bool {
        now < self.away_until
    }

    /// A session's copy has gone to the tail. If the window is full of an outage, it must be brought forward.
    pub fn on_copy_stored(&mut self, job: &Job) {
        let retry = job.to_retry();
        if !self.retries.has_others_like(&retry, &job.queue.retries()) {
            self.rotation.must_reach_the_tail();
        }
    }

    /// Returns the tag to ack, if the entry belongs to what the app has purged.
    #[must_use]
    pub fn on_entry(
        &mut self,
        message: Message,
        dead_letters: bool,
        plan: &Plan,
        connection: &SideConnection,
        now: Time,
    ) -> Option<u64> {
        let (delivery, header, shared) = (message.delivery(), message.header(), connection.shared());
        let cost = message.frames().len() as u64 + ENTRY_OVERHEAD_BYTES;
        // A message that somebody else put here goes to the app's queue like any other.
        let own = connection.read_envelope(&header).filter(|envelope| envelope.queue == plan.queue.name);
        let mut envelope = own.unwrap_or_else(|| Envelope {
            wall_offset: shared.wall_offset(),
            ..Envelope::new(&plan.queue.name, delivery.exchange, delivery.routing_key, &header, now)
        });
        if now - self.purged_at < PURGE_ECHO && envelope.last_failed_at + Duration::from_millis(1) < self.purged_at {
            return Some(delivery.tag);
        }
        if self.must_reopen {
            return None;
        }
        if self.is_empty() {
            self.filled_at = now;
        } else if self.bytes + cost > MAX_BYTES || shared.windows.is_spent() {
            self.may_grow_at = now + GROW_AGAIN_AFTER;
            self.resize(self.count as u64 * 3 / 4);
            return None;
        }
        if let Some(ttl) = plan.message_ttl {
            envelope.apply_queue_ttl(ttl);
        }
        plan.queue.headroom().saw_body(header.body_size);
        // Another sidecar's clock may be ahead.
        envelope.due_at = envelope.due_at.min(now + plan.rules.retry.max_backoff).min(envelope.expires_at());
        (self.count, self.bytes) = (self.count + 1, self.bytes + cost);
        let (origin, queue) = (Origin::Window(delivery.tag, plan.queue.set_aside()), plan.queue.clone());
        let must_renew = !dead_letters && was_requeued_before(&message);
        let body = Arc::new(Body { message, lease: shared.windows.lease(cost) });
        let job = Job { origin, queue, body, envelope, tries: 0 };
        self.rotation.on_entry();
        if must_renew {
            self.renewals.push_back(job)
        } else {
            self.insert(job, now)
        }
        None
    }

    pub fn on_acked(&mut self, job: &Job) {
        self.count -= 1;
        self.bytes -= job.body.lease.amount();
    }

    pub fn put_back(&mut self, mut job: Job, now: Time) {
        if job.has_failed_to_move() {
            job.envelope.due_at = job.envelope.due_at.max(now + AFTER_A_FAILED_MOVE);
        }
        self.insert(job, now);
    }

    pub fn put_back_given_up(&mut self, job: Job, now: Time) {
        self.put_back(Job { tries: MAX_TRIES, ..job }, now);
    }

    pub fn put_back_refused(&mut self, job: Job) {
        self.due.push_front(Job { tries: 0, ..job });
    }

    /// The app has purged its queue.
    pub fn expect_purge(&mut self, now: Time) {
        self.purged_at = now;
    }

    /// Returns the tags to ack.
    #[must_use]
    pub fn purge(&mut self) -> Vec<u64> {
        let others = [&mut self.due, &mut self.parking, &mut self.renewals].map(std::mem::take);
        let jobs = self.retries.take_if(|_| true).into_iter().chain(others.into_iter().flatten());
        jobs.inspect(|job| self.on_acked(job)).filter_map(|job| job.tag()).collect()
    }

    pub fn needs_new_channel(&mut self, is_consuming: bool, queue: &Queue, now: Time) -> bool {
        if !is_consuming {
            return self.must_reopen;
        }
        let fits = (MAX_BYTES * 3 / 4 / (self.bytes / self.count.max(1) as u64).max(1)).min(LARGEST_SIZE.into());
        if !queue.is_paused() && self.is_full() && now >= self.may_grow_at && fits >= u64::from(self.size) * 2 {
            self.resize(fits);
        }
        let heard_at = self.retries.outages_heard_at(&queue.retries());
        if self.is_shared && !self.must_reopen && now - heard_at.max(self.filled_at) >= GIVE_WAY_AFTER {
            (self.must_reopen, self.away_until) = (true, now + GIVE_WAY_FOR);
        }
        // The broker's consumer timeout would close the channel, perhaps with copies in flight.
        let is_stale = !self.is_empty() && now - self.filled_at >= queue.longest_unacked();
        self.must_reopen || is_stale || self.size != self.wanted_size(queue)
    }

    /// Gives the copier whatever is ready to move.
    pub fn advance(&mut self, copier: &mut Copier, out: &mut PublishChannel<'_>) {
        let can_renew = !out.routes.status(Route::Wait).is_hopeless() && !copier.has_refused(Route::Wait);
        while !self.renewals.is_empty() && (!can_renew || copier.may_publish(Route::Wait, None, out)) {
            let Some(job) = self.renewals.pop_front() else { break };
            if can_renew { self.send(job, Route::Wait, copier, out) } else { self.insert(job, out.now) }
        }
        while let Some(next) = self.parking.front()
            && (!next.has_failed_to_move() || out.now >= next.envelope.due_at)
            && copier.may_publish(Route::Failed, Some(next), out)
            && let Some(job) = self.parking.pop_front()
        {
            self.send(job, Route::Failed, copier, out);
        }
        if out.routes.is_queue_gone {
            self.park_orphans(out)
        } else {
            self.release_due(copier, out)
        }
        self.rotate(copier, out);
    }

    fn release_due(&mut self, copier: &mut Copier, out: &mut PublishChannel<'_>) {
        let (now, queue) = (out.now, &out.plan.queue);
        if !self.retries.is_empty() && !self.has_retry_due() && now < self.may_release_at {
            return out.wake.set(Timer::RetryDue, self.may_release_at);
        }
        let scale = queue.depths().waiting.unwrap_or(0).max(self.count as u64) as f64 / self.count.max(1) as f64;
        while !(self.retries.is_empty() && self.due.is_empty()) && copier.may_publish(Route::Back, None, out) {
            if self.has_retry_due() && !queue.is_paused() {
                if !out.has_room_for_retry() {
                    return;
                }
                self.due.pop_front().into_iter().for_each(|job| self.send(job, Route::Back, copier, out));
                continue;
            }
            let mut engine = queue.retries();
            let (retry, mut job) = match self.retries.take(&mut engine, scale, now) {
                Ok(due) => due,
                Err(again_at) => return out.wake.set(Timer::RetryDue, again_at),
            };
            (job.envelope.attempts, job.envelope.due_at) = (retry.failures, retry.due_at);
            job.envelope.outage = retry.outage.map(|mark| engine.outages().updated(retry.facts.kind, mark));
            // A larger batch would leave the window empty for part of the time.
            self.may_release_at = now + engine.pacer().time_to_gather((self.size / 4).into());
            drop(engine);
            self.due.push_back(job);
            if !out.has_room_for_retry() {
                // The worker then counts the queue.
                return out.wake.set(Timer::Continue, now);
            }
        }
    }

    fn park_orphans(&mut self, out: &mut PublishChannel<'_>) {
        let is_due = |job: &Job| out.now >= job.envelope.due_at;
        for mut job in self.retries.take_if(is_due).into_iter().chain(std::mem::take(&mut self.due)) {
            job.envelope.diagnosis = Some(job.queue.retries().health().diagnose(job.envelope.first_failed_at));
            job.envelope.error = Some("404 its queue was deleted while it waited".to_owned());
            self.parking.push_back(job);
            out.wake.set(Timer::Continue, out.now + Duration::from_millis(1));
        }
    }

    /// Copies entries that block a full window to the tail, where one that is due sooner may be waiting.
    fn rotate(&mut self, copier: &mut Copier, out: &mut PublishChannel<'_>) {
        let (now, queue) = (out.now, &out.plan.queue);
        let (waiting, is_moving) = (queue.depths().waiting, self.retries.next_due_at() < now + NEARLY_DUE);
        let (recoveries, is_queue_out) = {
            let engine = queue.retries();
            (engine.outages().recoveries(), engine.outages().is_queue_out())
        };
        let beyond = waiting.map(|waiting| waiting.saturating_sub(self.count as u64));
        let passes_outages = self.rotation.must_pass_outages(beyond, recoveries);
        if self.is_empty() || !self.is_full() || is_moving || beyond == Some(0) || queue.is_paused() {
            return;
        }
        // Where an outage fills most of the window, the few others have only just got through.
        let is_outage = self.retries.waiting_for_outages() > self.count / 2;
        let Some(mut batch) = self.rotation.begin_batch(is_outage, out.wake, now) else { return };
        let cannot_park = copier.cannot_park(&out.routes) || out.routes.status(Route::Failed) != Status::Ready;
        // While nothing succeeds, only a kind that is crowded out could gain.
        let keep = if is_queue_out { self.count / 2 } else { 0 };
        // Kept aside, or the same one would be next again and use up the batch.
        let mut unsent = Vec::new();
        while batch.has_room() && copier.may_publish(Route::Wait, None, out) {
            let next = if cannot_park { self.parking.pop_front() } else { None }.or_else(|| match is_outage {
                true => passes_outages.then(|| self.retries.take_from_largest_outage(keep))?,
                // An outage may fill its place, and must then be passed again.
                false => {
                    self.retries.take_due_after(now + FAR_FROM_DUE).inspect(|_| self.rotation.must_reach_the_tail())
                }
            });
            let Some(job) = next else { break };
            batch.add(job.body.lease.amount());
            unsent.extend(copier.publish(job, Route::Wait, out));
        }
        unsent.into_iter().for_each(|job| self.put_back_given_up(job, now));
        self.rotation.end_batch(batch, waiting, out.wake, now);
    }

    fn send(&mut self, job: Job, route: Route, copier: &mut Copier, out: &mut PublishChannel<'_>) {
        if let Some(unsent) = copier.publish(job, route, out) {
            self.put_back_given_up(unsent, out.now);
        }
    }

    fn insert(&mut self, job: Job, now: Time) {
        if job.envelope.diagnosis.is_some() {
            return self.parking.push_back(job);
        }
        let (retry, queue, body) = (job.to_retry(), job.queue.clone(), job.body.clone());
        self.retries.push(retry, job, &mut queue.retries(), now);
        queue.name_kind(retry.facts.kind, &queue.head_of(&body.message));
    }

    fn is_full(&self) -> bool {
        self.count >= self.size.into()
    }

    /// While paused, entries stay where the broker's own tools count them.
    fn wanted_size(&self, queue: &Queue) -> u16 {
        if queue.is_paused() { 1 } else { self.next_size.unwrap_or(FIRST_SIZE) }
    }

    fn resize(&mut self, size: u64) {
        (self.next_size, self.must_reopen) = (Some(size.clamp(1, LARGEST_SIZE.into()) as u16), true);
    }
}

#[cfg(test)]
mod tests {
    use damper_codec::{Header, Property, TableBuilder};

    use super::*;
    use crate::mover::fixtures::{at, at_millis, sent};
    use crate::mover::timers::Wake;
    use crate::mover::worker::fixtures::{Bench, envelope, message, requeued_before};

    /// Entry `n` is due at second `n`.
    fn with_entries(tags: impl IntoIterator<Item = u64>) -> (WaitWindow, Copier, Bench) {
        let (mut window, bench) = (WaitWindow::default(), Bench::new());
        window.begin(&bench.plan.queue);
        for tag in tags {
            let entry = bench.stored(tag, Route::Wait, |envelope| envelope.due_at = at(tag));
            assert_eq!(window.on_entry(entry, true, &bench.plan, &bench.connection, at(0)), None);
        }
        (window, Copier::default(), bench)
    }

    #[test]
    fn an_entry_goes_back_when_due_and_counts_until_it_is_acked() {
        let (mut window, mut copier, mut bench) = with_entries([5, 2]);
        window.advance(&mut copier, &mut bench.outlet(at(1)));
        assert_eq!(bench.wake, Wake { at: at(2), timer: Timer::RetryDue });
        window.advance(&mut copier, &mut bench.outlet(at(2)));
        assert_eq!(sent(&mut bench.connection), ["basic.publish"]);
        assert_eq!((copier.confirms().count_on(Route::Back), window.len()), (1, 2));
    }

    fn padded_entry(tag: u64, padding: usize, envelope: &Envelope, bench: &Bench) -> Message {
        let mut headers = TableBuilder::default();
        headers.text("padding", "x".repeat(padding));
        let header = Header::default().with_headers(headers.table());
        envelope.seal(header, Route::Wait, &bench.plan.names, b"guest", at(0), |sealed| message(tag, false, sealed))
    }

    /// It expired at second 1, and has a header of `padding` bytes.
    fn with_expired_entry(padding: usize) -> (WaitWindow, Copier, Bench) {
        let (mut window, copier, bench) = with_entries([]);
        let header = Header::default().with(Property::Expiration, Some(b"1000"));
        let entry = padded_entry(1, padding, &Envelope::new("q", b"", b"q", &header, at(0)), &bench);
        assert_eq!(window.on_entry(entry, true, &bench.plan, &bench.connection, at(2)), None);
        (window, copier, bench)
    }

    #[test]
    fn an_expired_entry_waits_after_a_failed_move() {
        let (mut window, mut copier, mut bench) = with_expired_entry(0);
        let job = window.retries.take_if(|_| true).remove(0);
        window.put_back_given_up(job, at(2));
        window.advance(&mut copier, &mut bench.outlet(at(2)));
        assert_eq!((copier.confirms().count_on(Route::Back), bench.wake.at), (0, at(3)));
        window.advance(&mut copier, &mut bench.outlet(at(3)));
        assert_eq!(copier.confirms().count_on(Route::Back), 1);
    }

    #[test]
    fn an_expired_entry_whose_header_fits_no_frame_is_kept_without_spinning() {
        let (mut window, mut copier, mut bench) = with_expired_entry(1 << 20);
        window.advance(&mut copier, &mut bench.outlet(at(2)));
        assert_eq!((copier.is_idle(), window.len(), bench.wake.at), (true, 1, at(3)));
    }

    #[test]
    fn any_consumer_but_its_own_shares_the_wait_queue() {
        let mut window = WaitWindow::default();
        let counts = [(0, false), (1, true), (1, false), (2, true), (u32::MAX, false), (u32::MAX, true)];
        let is_shared = counts.map(|(consumers, includes_own)| {
            window.counted_consumers(consumers, includes_own);
            window.is_shared
        });
        assert_eq!(is_shared, [false, false, true, true, true, true]);
    }

    #[test]
    fn a_pause_holds_retries_back_and_asks_for_a_window_of_one() {
        let (mut window, mut copier, mut bench) = with_entries([1]);
        assert!(!window.needs_new_channel(true, &bench.plan.queue, at(2)));
        bench.plan.queue.set_paused(true, at(2));
        window.advance(&mut copier, &mut bench.outlet(at(2)));
        assert!(copier.is_idle() && bench.wake.timer == Timer::RetryDue);
        assert!(window.needs_new_channel(true, &bench.plan.queue, at(2)) && window.begin(&bench.plan.queue) == 1);
    }

    #[test]
    fn a_full_window_with_nothing_due_rotates() {
        let (mut window, mut copier, mut bench) = with_entries(5..5 + u64::from(FIRST_SIZE));
        window.advance(&mut copier, &mut bench.outlet(at(0)));
        assert_eq!(copier.confirms().count_on(Route::Wait), 50);
        assert_eq!(bench.wake, Wake { at: at_millis(100), timer: Timer::Rotation });
    }

    #[test]
    fn an_entry_whose_header_fits_no_frame_does_not_keep_the_others_from_rotating() {
        let (mut window, mut copier, mut bench) = with_entries(5..4 + u64::from(FIRST_SIZE));
        let frame_max = bench.connection.client().tune().frame_max as usize;
        let entry = padded_entry(99, frame_max, &Envelope { due_at: at(100), ..envelope() }, &bench);
        assert_eq!(window.on_entry(entry, true, &bench.plan, &bench.connection, at(0)), None);
        window.advance(&mut copier, &mut bench.outlet(at(0)));
        assert_eq!((copier.confirms().count_on(Route::Wait), window.retries.len()), (49, 15));
    }

    #[test]
    fn a_purge_takes_what_failed_before_it_even_if_that_was_on_its_way() {
        let (mut window, _, bench) = with_entries([1, 2]);
        window.expect_purge(at(1));
        assert_eq!(window.purge(), [1, 2]);
        let acked = [(3, at(0)), (4, at(1))].map(|(tag, failed_at)| {
            let entry = bench.stored(tag, Route::Wait, |envelope| envelope.last_failed_at = failed_at);
            window.on_entry(entry, true, &bench.plan, &bench.connection, at(1))
        });
        assert_eq!((acked, window.len()), ([Some(3), None], 1));
    }

    #[test]
    fn an_entry_that_one_more_return_could_delete_is_renewed() {
        let (mut window, mut copier, mut bench) = with_entries([]);
        assert_eq!(window.on_entry(requeued_before(1), false, &bench.plan, &bench.connection, at(0)), None);
        window.advance(&mut copier, &mut bench.outlet(at(0)));
        assert_eq!(copier.confirms().count_on(Route::Wait), 1);
    }

    #[test]
    fn an_entry_whose_queue_has_gone_is_to_be_parked() {
        let (mut window, mut copier, mut bench) = with_entries([1]);
        bench.routes.is_queue_gone = true;
        window.advance(&mut copier, &mut bench.outlet(at(1)));
        assert!(copier.is_idle() && window.next_to_park().is_some_and(Job::is_to_park));
    }

    #[test]
    fn an_entry_that_is_rotated_is_fetched_again_past_any_outage() {
        let (mut window, mut copier, mut bench) = with_entries(5..5 + u64::from(FIRST_SIZE));
        assert!(!window.rotation.must_pass_outages(Some(0), 0));
        window.advance(&mut copier, &mut bench.outlet(at(0)));
        assert!(window.rotation.must_pass_outages(Some(50), 0));
    }
}
