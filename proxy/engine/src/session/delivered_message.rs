//! A whole delivery read against its queue: the history in its headers, its next envelope, and what the app should see.

use std::sync::Arc;
use std::time::Duration;

use damper_broker::frameworks;
use damper_broker::stored::{
    ACQUIRED_COUNT, ATTEMPTS, DELIVERY_COUNT, Envelope, Names, QUEUE, Republished, Route, deaths, is_ours,
};
use damper_codec::{Header, Message, NackMethod, Property, Table, TableBuilder, put};
use damper_policy::{Arrival, Attempt, History, Pending, Reason, Suspicion, Time, WallOffset};

use super::delivery::POLLING_TAG;
use super::info::ConnectionInfo;
use crate::shared::Queue;

/// Whether a quick look shows a delivery to be a copy for this queue, or to have been dead-lettered by it.
#[inline]
pub fn has_history(headers: Table<'_>, queue: &str) -> bool {
    headers.fields().filter(|field| field.key.starts_with(b"x-")).any(|field| {
        (field.key == QUEUE.as_bytes() && field.value.data == queue.as_bytes())
            || (field.key == deaths::HEADER.as_bytes() && deaths::rejections(Some(field.value), queue).is_some())
    })
}

/// How often the app has published it again, by damper's count or its framework's, and when it first did if that is known.
#[cold]
pub fn republishes(headers: Table<'_>, queue: &str) -> Option<(u32, Option<Time>)> {
    let by_framework = || Some((frameworks::counting_retries(b"", headers)?.failures(headers, b"")?, None));
    by_framework().or_else(|| Republished::read(headers, queue).map(|it| (it.attempts, Some(it.first_failed_at))))
}

pub struct DeliveredMessage<'a> {
    message: &'a Message,
    header: Header<'a>,
    queue: &'a Queue,
    names: Arc<Names>,
    /// From the last time that damper copied it for this queue.
    envelope: Option<Envelope>,
    /// It comes straight from damper, not round the app's own dead-lettering and not from a publisher. Only then does
    /// the envelope say where it was first sent, that it has expired, or that it is to be parked.
    is_copy: bool,
    expired_waiting: bool,
    wall_offset: WallOffset,
    counts_acquisitions: bool,
}

impl<'a> DeliveredMessage<'a> {
    pub fn new(message: &'a Message, queue: &'a Queue, info: &ConnectionInfo) -> Self {
        let (header, names) = (message.header(), queue.names().unwrap_or_else(|| Names::shared().into()));
        let (delivery, wall_offset) = (message.delivery(), info.shared.wall_offset());
        let signer = info.signer.as_ref().map(|signer| signer.read().clone()).unwrap_or_default();
        let envelope = Envelope::read(&header, &signer).filter(|envelope| envelope.queue == queue.name);
        let envelope = envelope.map(|envelope| envelope.on_steady_clock(wall_offset));
        let last_death = deaths::entries(header.headers().get(deaths::HEADER)).next();
        let expired_waiting = last_death.is_some_and(|death| death.text("queue") == Some(names.wait.as_bytes()))
            && (delivery.exchange, delivery.routing_key) == (b"", queue.name.as_bytes());
        let is_copy = envelope.is_some() && (delivery.exchange == names.exchange.as_bytes() || expired_waiting);
        let counts_acquisitions = info.broker_counts_acquisitions;
        Self { message, header, queue, names, envelope, is_copy, expired_waiting, wall_offset, counts_acquisitions }
    }

    /// It was moved back with the broker's own tools.
    fn was_parked(&self) -> bool {
        self.envelope.is_some() && self.header.headers().text(Route::HEADER).is_some_and(Route::is_to_queue)
    }

    fn rejections(&self) -> Option<(u32, Time)> {
        let (count, at) = deaths::rejections(self.header.headers().get(deaths::HEADER), &self.queue.name)?;
        Some((count, self.wall_offset.to_steady(at)))
    }

    /// Rejections that no envelope has counted yet. A parked message shows those that its envelope has.
    fn new_rejections(&self) -> Option<(u32, Time)> {
        self.rejections().filter(|_| !self.was_parked())
    }

    fn earlier_rejections(&self) -> Option<(u32, Time)> {
        deaths::rejections(deaths::as_value(&self.envelope.as_ref()?.deaths), &self.queue.name)
    }

    pub fn history(&self) -> History {
        let counted = self.envelope.as_ref().filter(|envelope| envelope.attempts > 0);
        let (rejections, rejected_at) = self.new_rejections().unzip();
        let crashed = counted.filter(|envelope| {
            (self.is_copy || self.was_parked()) && (envelope.reason.kills_its_consumer() || envelope.passes > 0)
        });
        let attempts = counted.map_or(0, |envelope| envelope.attempts).saturating_add(rejections.unwrap_or(0));
        History {
            // The mark of a parked message stays on it in the app's own loop, and must not stop the count.
            attempts: attempts.max(self.rejections().map_or(0, |(count, _)| count)),
            first_failed_at: (counted.map(|envelope| envelope.first_failed_at))
                .or_else(|| Some(self.queue.retries().health().place_failure(rejected_at?))),
            came_round: self.rejections().is_some() || self.earlier_rejections().is_some(),
            suspicion: crashed.map(|envelope| Suspicion {
                deaths: 1,
                is_charged: true,
                of_poller: envelope.consumer.ends_with(POLLING_TAG),
                held_millis: envelope.handling.as_millis().try_into().unwrap_or(u32::MAX),
            }),
            passes: crashed.map_or(0, |envelope| envelope.passes),
            outage: counted.and_then(|envelope| envelope.outage),
            ..History::default()
        }
    }

    /// A failure that the message shows and that nobody has counted yet. `history` is left with those before it.
    pub fn uncounted_failure(&self, history: &mut History, now: Time) -> Option<Reason> {
        let Some(envelope) = &self.envelope else {
            let is_capped = self.queue.retries().rules().caps_republishes();
            let (attempts, first_at) = republishes(self.header.headers(), &self.queue.name)
                .filter(|(attempts, _)| is_capped && *attempts > history.attempts)?;
            history.attempts = attempts - 1;
            history.first_failed_at = first_at.map(|at| self.wall_offset.to_steady(at).min(now));
            return Some(Reason::RepublishLoop);
        };
        // A sidecar cannot copy what a timeout or a recover has taken from it. This one has been out for long enough to
        // have failed so again.
        let is_recovered = envelope.reason == Reason::RequeueLoop && envelope.passes == 1;
        let has_failed_again = (envelope.reason == Reason::TimeoutLoop || is_recovered)
            && self.is_copy
            && self.message.delivery().redelivered
            && now - envelope.last_failed_at >= envelope.handling / 10 * 9;
        (has_failed_again && envelope.diagnosis.is_none()).then_some(envelope.reason)
    }

    /// The exchange and routing key that the app sees.
    pub fn address(&self) -> (&[u8], &[u8]) {
        let delivery = self.message.delivery();
        let copy = self.envelope.as_ref().filter(|_| self.is_copy);
        copy.map_or((delivery.exchange, delivery.routing_key), |copy| (&copy.exchange, &copy.routing_key))
    }

    pub fn arrival(&self) -> Arrival {
        match self.new_rejections().filter(|_| !self.is_copy) {
            _ if self.awaits_parking() => Arrival::Unparked,
            _ if self.left_waiting_early() => Arrival::Early,
            Some((count, _)) => Arrival::DeadLettered {
                // Even if redelivered: its first arrival may have met a closing channel or a recover.
                for_the_first_time: count == 1 && self.earlier_rejections().is_none(),
                is_unpaid: !self.message.delivery().redelivered,
            },
            None => Arrival::Otherwise,
        }
    }

    pub fn batch(&self) -> Option<u32> {
        self.envelope.as_ref()?.batch
    }

    pub fn left_waiting_early(&self) -> bool {
        self.is_copy && self.expired_waiting
    }

    /// A mover has just released it from the wait queue.
    pub fn is_retry(&self) -> bool {
        self.is_copy
            && !self.message.delivery().redelivered
            && self.envelope.as_ref().is_some_and(|envelope| envelope.attempts > 0)
    }

    /// It is at the cap, and a policy pushed it out of the wait queue before there was room to park it.
    fn awaits_parking(&self) -> bool {
        self.is_copy
            && self.envelope.as_ref().is_some_and(|envelope| envelope.diagnosis.is_some())
            && !self.was_parked()
    }

    pub fn has_expired(&self, now: Time) -> bool {
        let running = self.is_copy && !self.was_parked();
        running && self.envelope.as_ref().is_some_and(|envelope| now >= envelope.expires_at())
    }

    /// Whether the broker would expire it at once if it had it back, and so give the true reason in `x-death`.
    pub fn expires_if_requeued(&self) -> bool {
        self.header.get(Property::Expiration) == Some(b"0") && !self.message.delivery().redelivered
    }

    /// The queues that it goes round, such as `main → retry → main`.
    pub fn path(&self) -> String {
        let history = self.header.headers().get(deaths::HEADER);
        let others = deaths::entries(history).filter_map(|death| death.text("queue")).map(String::from_utf8_lossy);
        let mut stops: Vec<_> = others.take_while(|stop| *stop != self.queue.name).collect();
        stops.reverse();
        let here = || std::iter::once(self.queue.name.as_str().into());
        here().chain(stops).chain(here()).collect::<Vec<_>>().join(" → ")
    }

    fn all_deaths(&self, envelope: &Envelope) -> Vec<u8> {
        let newer = self.header.headers().get(deaths::HEADER);
        let older = deaths::as_value(&envelope.deaths).filter(|_| !self.was_parked());
        deaths::merge(newer, older, &self.names.wait, &self.names.exchange, &envelope.exchange)
    }

    /// What a quorum queue would show in `x-delivery-count` and `x-acquired-count`, had the message never left it.
    fn queue_counts(&self) -> [u64; 2] {
        let before = self.envelope.as_ref().filter(|_| self.is_copy);
        let before = before.map_or([None; 2], |envelope| [envelope.delivery_count, envelope.acquired_count]);
        let since = [DELIVERY_COUNT, ACQUIRED_COUNT].map(|key| self.header.headers().unsigned(key));
        std::array::from_fn(|which| before[which].unwrap_or(0).saturating_add(since[which].unwrap_or(0)))
    }

    /// For the next copy, after this attempt by that consumer. `method` is how the app requeued it, if it did.
    pub fn next_envelope(&self, attempt: &Attempt, consumer: &str, method: NackMethod, now: Time) -> Envelope {
        let history = attempt.history.as_deref().cloned().unwrap_or_default();
        let seen = history.failure.as_ref().is_some_and(|failure| failure.at >= attempt.began_at);
        let has_crashed = history.failure.as_ref().is_some_and(|failure| failure.reason == Reason::CrashLoop);
        let mut envelope = self.carried_envelope(attempt.began_at);
        self.carry_counts(&mut envelope, seen, has_crashed || method == NackMethod::Reject);
        (envelope.attempts, envelope.passes) = (history.attempts, history.passes);
        envelope.first_failed_at = history.first_failed_at.unwrap_or(now);
        if let Some(failure) = history.failure {
            // One that is only inferred has no error of its own.
            let last_error =
                envelope.error.take().filter(|_| envelope.reason == Reason::TimeoutLoop || history.passes == 1);
            let last_error = last_error.filter(|_| envelope.reason == failure.reason);
            (envelope.reason, envelope.last_failed_at) = (failure.reason, failure.at);
            envelope.handling = Duration::from_millis(failure.handling_millis.into());
            envelope.consumer = failure.consumer.to_string();
            envelope.error = failure.error.map(|error| error.to_string()).or(last_error);
        } else if !self.is_copy {
            envelope.reason = Reason::DeadLetterLoop;
            envelope.consumer = consumer.to_owned();
        }
        if envelope.reason.returns_as_new() {
            // That starts a quorum queue's count again.
            envelope.forget_counts();
        }
        let mut engine = self.queue.retries();
        (envelope.outage, envelope.batch) = (history.outage, engine.batches().size());
        match history.pending {
            Some(Pending::Retry { due_at }) => envelope.due_at = due_at,
            _ => envelope.diagnosis = Some(engine.diagnose(envelope.first_failed_at, history.outage.is_some())),
        }
        envelope
    }

    /// What lasts from copy to copy, for a message that arrived at `at`.
    fn carried_envelope(&self, at: Time) -> Envelope {
        let delivery = self.message.delivery();
        let fresh = Envelope::new(&self.queue.name, delivery.exchange, delivery.routing_key, &self.header, at);
        let envelope = match self.envelope.clone() {
            None => fresh,
            Some(last) if self.is_copy => {
                Envelope { deaths: self.all_deaths(&last), diagnosis: None, is_hurried: false, ..last }
            }
            Some(last) => {
                let (deaths, Envelope { user, auto_replayed, lookalikes, .. }) = (self.all_deaths(&last), last);
                Envelope { deaths, user, auto_replayed, lookalikes, ..fresh }
            }
        };
        Envelope { wall_offset: self.wall_offset, ..envelope }
    }

    /// Counts this delivery as a quorum queue would have, if the app has `seen` it. From RabbitMQ 4.3 only a
    /// `basic.reject` or a consumer's death raises `x-delivery-count`, and the header is absent until one does.
    fn carry_counts(&self, envelope: &mut Envelope, seen: bool, is_reject_or_crash: bool) {
        let [deliveries, acquisitions] = self.queue_counts();
        if self.counts_acquisitions {
            let deliveries = deliveries.saturating_add((seen && is_reject_or_crash).into());
            envelope.delivery_count = Some(deliveries).filter(|count| *count > 0);
            envelope.acquired_count = Some(acquisitions.saturating_add(seen.into()));
        } else {
            envelope.delivery_count = Some(deliveries.saturating_add(seen.into()));
            envelope.acquired_count = None;
        }
    }

    /// Writes the delivery as the app should see it. `is_remembered` says that memory adds to the count in its headers.
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        channel: u16,
        tag: u64,
        attempts: u32,
        is_remembered: bool,
        frame_max: usize,
    ) {
        if self.envelope.is_none() && !is_remembered {
            return write_unedited(self.message, out, channel, tag);
        }
        let mut delivery = damper_codec::Delivery { tag, ..self.message.delivery() };
        let mut header = self.header;
        let mut headers = match &self.envelope {
            None => TableBuilder::keeping(header.headers(), |key| key != ATTEMPTS.as_bytes()),
            Some(envelope) => self.original_headers(envelope),
        };
        if let Some(envelope) = &self.envelope {
            if let Some(user) = envelope.user.as_ref().filter(|user| user.trusted) {
                header = header.with(Property::UserId, Some(&user.name));
            }
            if self.is_copy {
                (delivery.exchange, delivery.routing_key) = (&envelope.exchange, &envelope.routing_key);
                delivery.redelivered |= envelope.attempts > 0 && !envelope.reason.returns_as_new();
                if envelope.deadline.is_some() && envelope.expiry.is_none() {
                    // It stands for the queue's TTL, and the publisher set none.
                    header = header.with(Property::Expiration, None);
                }
            }
        }
        let uncounted = headers.clone();
        if attempts > 0 {
            headers.integer(ATTEMPTS, attempts.into());
        }
        // Some clients drop the connection over a frame beyond the agreed size.
        let fits = frame_max == 0 || header.with_headers(headers.table()).frame_size() <= frame_max;
        let shown = if fits { headers.table() } else { uncounted.table() };
        put::delivery(out, channel, &delivery);
        header.with(Property::Headers, Some(shown.bytes()).filter(|bytes| !bytes.is_empty())).write(out, channel);
        out.extend_from_slice(self.message.body_frames());
    }

    fn original_headers(&self, envelope: &Envelope) -> TableBuilder {
        let (arrived, mut headers) = (self.header.headers(), TableBuilder::default());
        let carried = [(DELIVERY_COUNT, envelope.delivery_count), (ACQUIRED_COUNT, envelope.acquired_count)];
        let counts_on =
            |key: &[u8]| self.is_copy && carried.iter().any(|(name, count)| count.is_some() && key == name.as_bytes());
        let died_waiting = |which| arrived.text(which) == Some(self.names.wait.as_bytes());
        for field in arrived.fields() {
            match field.key {
                key if is_ours(key) || key == deaths::HEADER.as_bytes() => continue,
                key if counts_on(key) => continue,
                key if key.starts_with(b"x-first-death-") && died_waiting("x-first-death-queue") => continue,
                key if key.starts_with(b"x-last-death-") && died_waiting("x-last-death-queue") => continue,
                b"x-first-death-exchange" | b"x-last-death-exchange"
                    if field.value.data == self.names.exchange.as_bytes() =>
                {
                    headers.value(field.key, damper_codec::Value { kind: b'S', data: &envelope.exchange })
                }
                _ => headers.value(field.key, field.value),
            };
        }
        if let Some(history) = deaths::as_value(&self.all_deaths(envelope)) {
            headers.value(deaths::HEADER, history);
        }
        for ((name, _), count) in carried.into_iter().zip(self.queue_counts()) {
            if counts_on(name.as_bytes()) {
                headers.integer(name, count);
            }
        }
        for field in envelope.lookalikes.table().fields() {
            if headers.table().fields().all(|shown| shown.key != field.key) {
                headers.value(field.key, field.value);
            }
        }
        headers
    }
}

/// Writes a delivery with no change but its tag.
pub fn write_unedited(message: &Message, out: &mut Vec<u8>, channel: u16, tag: u64) {
    put::delivery(out, channel, &damper_codec::Delivery { tag, ..message.delivery() });
    out.extend_from_slice(message.content_frames());
}
