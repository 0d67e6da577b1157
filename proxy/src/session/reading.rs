//! Reads the history in a delivery's headers.

use std::sync::Arc;

use damper_codec::{Header, Message, Table};
use damper_policy::{Reason, Time};

use crate::shared::{History, Queue, Suspicion};
use crate::stored::{DELIVERY_COUNT, DIAGNOSIS, Envelope, Names, QUEUE, Route, deaths};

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
    pub fn of(headers: Table<'_>, queue: &str) -> Self {
        let mut marks = Self::None;
        for field in headers.fields().filter(|field| field.key.starts_with(b"x-")) {
            let is_for_queue = || headers.text(QUEUE) == Some(queue.as_bytes());
            if field.key == DIAGNOSIS.as_bytes() && !is_for_queue() {
                return Self::PassThrough;
            }
            if (field.key == QUEUE.as_bytes() && field.value.data == queue.as_bytes())
                || (field.key == deaths::HEADER.as_bytes() && deaths::rejections(Some(field.value), queue).is_some())
            {
                marks = Self::History;
            }
        }
        marks
    }
}

/// A whole delivery, read against its queue.
pub struct Reading<'a> {
    pub(super) message: &'a Message,
    pub(super) header: Header<'a>,
    queue: &'a Queue,
    pub(super) names: Arc<Names>,
    /// From the last time that damper copied it for this queue.
    pub(super) envelope: Option<Envelope>,
    /// It comes straight from damper, not round the app's own dead-lettering.
    pub(super) is_copy: bool,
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
        self.envelope.is_some() && self.header.headers().text(Route::HEADER).is_some_and(Route::is_to_queue)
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

    pub(super) fn all_deaths(&self, envelope: &Envelope) -> Vec<u8> {
        let newer = self.header.headers().get(deaths::HEADER);
        let older = deaths::as_value(&envelope.deaths).filter(|_| !self.was_parked());
        deaths::merge(newer, older, &self.names.wait, &self.names.exchange, &envelope.exchange)
    }

    pub(super) fn queue_count(&self) -> u64 {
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
}
