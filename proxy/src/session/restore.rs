//! Reads the history in a delivery's headers, and turns a copy back into the message that the app knows.

use damper_codec::{Header, Message, Property, TableBuilder, put};
use damper_policy::{Reason, Time};

use crate::shared::{History, Queue, Suspicion};
use crate::stored::{ATTEMPTS, DELIVERY_COUNT, Envelope, Names, Route, deaths, is_ours};

/// What a quick look at a delivery's headers shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Marks {
    None,
    /// It is a copy for this queue, or this queue has dead-lettered it.
    History,
    /// It was parked here for another queue.
    PassThrough,
}

impl Marks {
    #[inline]
    pub fn of(header: &Header<'_>, queue: &str) -> Self {
        let mut marks = Self::None;
        for field in header.headers().fields().filter(|field| field.key.starts_with(b"x-")) {
            match field.key {
                b"x-death" if deaths::rejections(Some(field.value), queue).is_some() => marks = Self::History,
                b"x-damper-queue" if field.value.data == queue.as_bytes() => marks = Self::History,
                b"x-damper-diagnosis" if header.headers().text("x-damper-queue") != Some(queue.as_bytes()) => {
                    return Self::PassThrough;
                }
                _ => {}
            }
        }
        marks
    }
}

/// A whole delivery, read against its queue.
pub struct Reading<'a> {
    message: &'a Message,
    header: Header<'a>,
    queue: &'a Queue,
    names: std::sync::Arc<Names>,
    /// From the last time that damper copied it for this queue.
    envelope: Option<Envelope>,
    /// It comes straight from damper, not round the app's own dead-lettering.
    is_copy: bool,
    expired_waiting: bool,
}

impl<'a> Reading<'a> {
    pub fn new(message: &'a Message, queue: &'a Queue, signer: &[u8]) -> Self {
        let (header, names) = (message.header(), queue.state().names.clone().unwrap_or_else(|| Names::shared().into()));
        let envelope = Envelope::read(&header, signer).filter(|envelope| envelope.queue == queue.name);
        let last_death = deaths::entries(header.headers().get(deaths::HEADER)).next();
        let expired_waiting = last_death.is_some_and(|death| death.text("queue") == Some(names.wait.as_bytes()));
        // One that is still marked as parked was moved back with the broker's own tools.
        let is_copy = envelope.as_ref().is_some_and(|envelope| {
            message.delivery().exchange == names.exchange.as_bytes() || expired_waiting || envelope.diagnosis.is_some()
        });
        Self { message, header, queue, names, envelope, is_copy, expired_waiting }
    }

    fn was_parked(&self) -> bool {
        self.envelope.is_some() && self.header.headers().text(Route::HEADER) == Some(Route::Failed.name().as_bytes())
    }

    /// Rejections that no envelope has counted yet. A parked message shows those that its envelope has.
    fn new_rejections(&self) -> Option<(u32, Time)> {
        deaths::rejections(self.header.headers().get(deaths::HEADER), &self.queue.name).filter(|_| !self.was_parked())
    }

    fn earlier_rejections(&self) -> Option<(u32, Time)> {
        deaths::rejections(deaths::as_value(&self.envelope.as_ref()?.deaths), &self.queue.name)
    }

    pub fn history(&self) -> History {
        let counted = self.envelope.as_ref().filter(|envelope| envelope.attempts > 0);
        let (rejections, rejected_at) = self.new_rejections().unzip();
        let crashed = counted.filter(|envelope| self.is_copy && envelope.reason == Reason::CrashLoop);
        History {
            attempts: counted.map_or(0, |envelope| envelope.attempts).saturating_add(rejections.unwrap_or(0)),
            first_failed_at: (counted.map(|envelope| envelope.first_failed_at))
                .or_else(|| Some(self.queue.state().health.place_failure(rejected_at?))),
            came_round: rejections.is_some() || self.earlier_rejections().is_some(),
            suspicion: crashed.map(|envelope| Suspicion {
                deaths: 1,
                held_millis: envelope.handling.as_millis().try_into().unwrap_or(u32::MAX),
            }),
            ..History::default()
        }
    }

    /// It has just come round the app's own dead-letter loop, so it is a retry that nobody has paid for.
    pub fn is_return(&self) -> bool {
        !self.is_copy && !self.message.delivery().redelivered && self.new_rejections().is_some()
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

    /// A first reject is always forwarded, so it may have been the message's last attempt.
    pub fn is_first_return(&self) -> bool {
        // Even if redelivered: its first arrival may have met a closing channel or a recover.
        !self.is_copy
            && self.earlier_rejections().is_none()
            && self.new_rejections().is_some_and(|(count, _)| count == 1)
    }

    /// It is at the cap, and a policy pushed it out of the wait queue before there was room to park it.
    pub fn awaits_parking(&self) -> bool {
        self.envelope.as_ref().is_some_and(|envelope| envelope.diagnosis.is_some()) && !self.was_parked()
    }

    pub fn has_expired(&self, now: Time) -> bool {
        let running = self.is_copy && !self.was_parked();
        running
            && self
                .envelope
                .as_ref()
                .and_then(|envelope| envelope.expiry.as_ref())
                .is_some_and(|expiry| now >= expiry.at)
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

    fn queue_count(&self) -> u64 {
        let before = self.envelope.as_ref().filter(|_| self.is_copy).and_then(|envelope| envelope.delivery_count);
        before.unwrap_or(0).saturating_add(self.header.headers().unsigned(DELIVERY_COUNT).unwrap_or(0))
    }

    /// For the next copy of a message that arrived at `at`, and that the app has `seen` since or not.
    pub fn next_envelope(&self, seen: bool, at: Time) -> Envelope {
        let delivery = self.message.delivery();
        let fresh = Envelope::new(&self.queue.name, delivery.exchange, delivery.routing_key, &self.header, at);
        let delivery_count = Some(self.queue_count().saturating_add(seen.into()));
        let Some(last) = self.envelope.clone() else { return Envelope { delivery_count, ..fresh } };
        let deaths = self.all_deaths(&last);
        if self.is_copy {
            Envelope { delivery_count, deaths, diagnosis: None, ..last }
        } else {
            Envelope { delivery_count, deaths, user: last.user, auto_replayed: last.auto_replayed, ..fresh }
        }
    }

    /// Writes the delivery as the app should see it. `noted` says that memory adds to the count in its headers.
    pub fn write(&self, out: &mut Vec<u8>, channel: u16, tag: u64, attempts: u32, noted: bool, frame_max: usize) {
        if self.envelope.is_none() && !noted {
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
                delivery.redelivered |= envelope.attempts > 0 && envelope.reason != Reason::DeadLetterLoop;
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
        let counts_on = self.is_copy && envelope.delivery_count.is_some();
        let died_waiting = |which| arrived.text(which) == Some(self.names.wait.as_bytes());
        for field in arrived.fields() {
            match field.key {
                key if is_ours(key) || key == deaths::HEADER.as_bytes() => continue,
                key if counts_on && key == DELIVERY_COUNT.as_bytes() => continue,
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
        if counts_on {
            headers.integer(DELIVERY_COUNT, self.queue_count());
        }
        headers
    }
}

/// Writes a delivery with no change but its tag.
pub fn write_unedited(message: &Message, out: &mut Vec<u8>, channel: u16, tag: u64) {
    put::delivery(out, channel, &damper_codec::Delivery { tag, ..message.delivery() });
    out.extend_from_slice(message.content_frames());
}
