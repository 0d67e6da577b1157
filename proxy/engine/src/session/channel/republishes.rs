//! Finds the publishes that send a delivered message round again. Under the cap, it writes their count into them.

use std::sync::Arc;

use damper_broker::frameworks::facts::MessageHead;
use damper_broker::frameworks::{self, Framework};
use damper_broker::stored::Republished;
use damper_codec::{Frame, Header, Kind, Method, Property};
use damper_policy::{Reason, Republish, Time, Withheld};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::session::delivered_message::DeliveredMessage;
use crate::session::delivery::Delivery;
use crate::session::info::ConnectionInfo;
use crate::shared::recent_bodies::{BodyHash, Note, Noted, Sender, address_hash, start_hash};
use crate::shared::{Lease, Offender, Queue, message_id};

/// What a channel keeps allocated between publishes.
const KEPT_BYTES: usize = 1024;

/// For a message that the app gets now.
#[inline]
pub fn note(delivery: &mut Delivery, info: &ConnectionInfo, now: Time) {
    let Some(message) = delivery.body().map(|body| &body.message) else { return };
    let start = || start_hash(message.body().map(|part| part.len() as u64).sum(), message.body().next().unwrap_or(b""));
    if info.shared.recent_bodies.wants_note(start) {
        delivery.noted = make_note(delivery, start(), info, now);
    }
}

#[cold]
fn make_note(delivery: &Delivery, start: u64, info: &ConnectionInfo, now: Time) -> Option<Noted> {
    let (queue, message, mut hasher) = (delivery.queue()?, &delivery.body()?.message, Xxh3Default::new());
    let (republish, is_capped) = delivery.ask(|it| (it.rules().republish, it.rules().caps_republishes()))?;
    if republish == Republish::Off {
        return None;
    }
    let size = message.body().inspect(|part| hasher.update(part)).map(|part| part.len() as u64).sum();
    let (history, noted) = (delivery.attempt.history.as_ref(), Noted::default());
    let copy = history.map(|_| DeliveredMessage::new(message, queue, info));
    let (exchange, key) =
        copy.as_ref().map_or((message.delivery().exchange, message.delivery().routing_key), |it| it.address());
    let note = Note {
        queue: queue.clone(),
        addresses: [(exchange, key), (b"", queue.name.as_bytes())].map(|to| address_hash(&info.vhost, to.0, to.1)),
        sender: sender(&message.header(), info),
        kind: delivery.attempt.facts().kind,
        failures: delivery.attempt.failures(),
        first_failed_at: history.and_then(|history| history.first_failed_at),
        is_capped,
        noted: noted.clone(),
    };
    info.shared.recent_bodies.add(BodyHash { size, start, whole: hasher.digest() }, note, now);
    Some(noted)
}

fn sender(header: &Header<'_>, info: &ConnectionInfo) -> Sender {
    let id = header.get(Property::MessageId).or(header.get(Property::CorrelationId));
    Sender { connection: info.id, id_hash: id.map(xxh3_64), type_hash: header.get(Property::Type).map(xxh3_64) }
}

/// Looks at one channel's publishes before they go on.
#[derive(Default)]
pub struct RepublishWatch {
    stage: Stage,
    /// The method and the header of the publish that is arriving, and its body too if it is held.
    frames: Vec<u8>,
    /// While it is held.
    lease: Option<Lease>,
}

#[derive(Default)]
enum Stage {
    /// It is none.
    #[default]
    Idle,
    Header {
        key_length: usize,
    },
    /// A recent body has its size.
    Start {
        size: u64,
    },
    Body {
        size: u64,
        missing: u64,
        start: u64,
        hasher: Box<Xxh3Default>,
    },
    /// The framework's counter is near the end of the body.
    Counter {
        framework: &'static Framework,
        missing: u64,
    },
}

#[must_use]
pub enum Watched {
    Pass,
    Held,
    /// These go on in its place.
    Released(Vec<u8>),
}

impl RepublishWatch {
    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    #[inline]
    pub fn on_method(&mut self, method: Frame<'_>, routing_key: &[u8], info: &ConnectionInfo) {
        if info.shared.recent_bodies.is_active() {
            self.frames.clear();
            self.frames.extend_from_slice(method.bytes);
            self.stage = Stage::Header { key_length: routing_key.len() };
        }
    }

    /// A frame that is out of order passes, and is for the publisher to refuse.
    #[inline]
    pub fn on_content(&mut self, frame: Frame<'_>, info: &ConnectionInfo, now: Time) -> Watched {
        let recent = &info.shared.recent_bodies;
        self.stage = match (std::mem::take(&mut self.stage), frame.kind) {
            (Stage::Header { key_length }, Kind::Header) => {
                self.on_header(frame, key_length, info, now).unwrap_or_default()
            }
            (Stage::Start { size }, Kind::Body) => match start_hash(size, frame.payload) {
                start if recent.has_start(start) => {
                    return self.on_body(
                        frame,
                        Stage::Body { size, missing: size, start, hasher: Box::default() },
                        info,
                        now,
                    );
                }
                _ => Stage::Idle,
            },
            (stage @ (Stage::Body { .. } | Stage::Counter { .. }), Kind::Body) => {
                return self.on_body(frame, stage, info, now);
            }
            _ => Stage::Idle,
        };
        self.pass_or_hold(frame, None)
    }

    #[inline]
    fn on_header(&mut self, frame: Frame<'_>, key_length: usize, info: &ConnectionInfo, now: Time) -> Option<Stage> {
        let ((size, headers), recent) = (Header::skim(frame.payload).ok()?, &info.shared.recent_bodies);
        // Only the flags and the frame's end follow the routing key.
        let key_end = self.frames.len().checked_sub(2)?;
        let framework =
            frameworks::counting_retries(self.frames.get(key_end.checked_sub(key_length)?..key_end)?, headers);
        if framework.is_none() && !recent.has_size(size) {
            return None;
        }
        self.frames.extend_from_slice(frame.bytes);
        if let Some(framework) = framework {
            if framework.counts_in_body() {
                return (size > 0).then_some(Stage::Counter { framework, missing: size });
            }
            if self.report_counted(framework, b"", info, now).is_some() || framework.owns(headers) {
                return None;
            }
        }
        if size > 0 && recent.has_capped_size(size) {
            let bodies = &info.shared.bodies;
            self.lease = bodies.lease_within(size.saturating_add(frame.bytes.len() as u64), bodies.limit / 3 * 2);
        }
        (size > 0).then_some(Stage::Start { size })
    }

    #[cold]
    fn on_body(&mut self, frame: Frame<'_>, mut stage: Stage, info: &ConnectionInfo, now: Time) -> Watched {
        if let Stage::Body { hasher, .. } = &mut stage {
            hasher.update(frame.payload);
        }
        // An empty frame ends the look, since any number of them could be held.
        if let Stage::Body { missing, .. } | Stage::Counter { missing, .. } = &mut stage
            && (1..*missing).contains(&(frame.payload.len() as u64))
        {
            *missing -= frame.payload.len() as u64;
            self.stage = stage;
            return self.pass_or_hold(frame, None);
        }
        let header = match stage {
            Stage::Body { size, start, hasher, .. } => {
                self.report_equal(BodyHash { size, start, whole: hasher.digest() }, frame.channel, info, now)
            }
            Stage::Counter { framework, .. } => self.report_counted(framework, frame.payload, info, now).and(None),
            _ => None,
        };
        self.pass_or_hold(frame, header)
    }

    /// At the end of the look, what is held goes on, with `header` in place of its own.
    #[inline]
    fn pass_or_hold(&mut self, frame: Frame<'_>, header: Option<Vec<u8>>) -> Watched {
        if self.lease.is_none() {
            if self.frames.capacity() > KEPT_BYTES && self.is_idle() {
                self.frames = Vec::new();
            }
            return Watched::Pass;
        }
        if frame.kind != Kind::Header || self.is_idle() {
            self.frames.extend_from_slice(frame.bytes);
        }
        if !self.is_idle() {
            return Watched::Held;
        }
        self.lease = None;
        let mut frames = std::mem::take(&mut self.frames);
        let lengths: Vec<_> = Frame::all(&frames).take(2).map(|frame| frame.bytes.len()).collect();
        let replaced = lengths.iter().take(1 + usize::from(header.is_some())).sum::<usize>();
        frames.splice(..replaced, header.unwrap_or_default());
        Watched::Released(frames)
    }

    fn head(&self) -> Option<(&[u8], &[u8], Header<'_>)> {
        let mut frames = Frame::all(&self.frames);
        let Method::Publish { exchange, routing_key, .. } = frames.next()?.method()? else { return None };
        Some((exchange, routing_key, Header::parse(frames.next()?.payload).ok()?))
    }

    #[cold]
    fn report_counted(&self, framework: &Framework, body: &[u8], info: &ConnectionInfo, now: Time) -> Option<()> {
        let (exchange, key, header) = self.head()?;
        let (attempts, routing_key) = (framework.failures(header.headers(), body)?, framework.undelayed(key));
        let by_name =
            || info.shared.known_queue(&info.vhost, str::from_utf8(routing_key).ok()?).filter(|_| exchange.is_empty());
        let queue = by_name()
            .or_else(|| info.shared.recent_bodies.queue_at(address_hash(&info.vhost, exchange, routing_key)))?;
        if queue.metrics_if_used().is_none() || queue.is_off() || queue.rules().retry.republish == Republish::Off {
            return None;
        }
        let (head, mut engine) = (MessageHead { queue: &queue.name, routing_key, header }, queue.retries());
        let kind = queue.facts(&head, &engine).kind;
        engine.republished(kind, Some(attempts), now);
        drop(engine);
        queue.name_kind(kind, &head);
        report(&queue, attempts, (routing_key, header), framework.counts_in_body().then_some(0), info, now);
        Some(())
    }

    /// Returns the header frame that carries the count, under the cap.
    fn report_equal(&self, body: BodyHash, channel: u16, info: &ConnectionInfo, now: Time) -> Option<Vec<u8>> {
        let (exchange, key, header) = self.head()?;
        let address = address_hash(&info.vhost, exchange, key);
        let (note, rounds) = info.shared.recent_bodies.published(body, address, sender(&header, info), now)?;
        let attempts = if note.is_capped { note.failures.saturating_add(1) } else { rounds };
        note.queue.retries().republished(note.kind, None, now);
        report(&note.queue, attempts, (key, header), Some(body.whole), info, now);
        self.lease.as_ref().filter(|_| note.is_capped)?;
        let first_failed_at = info.shared.wall_offset().to_wall(note.first_failed_at.unwrap_or(now));
        let (headers, mut frame) =
            (Republished { attempts, first_failed_at }.added_to(header.headers(), &note.queue.name), Vec::new());
        header.with_headers(headers.table()).write(&mut frame, channel);
        (info.frame_max == 0 || frame.len() <= info.frame_max).then_some(frame)
    }
}

fn report(
    queue: &Arc<Queue>,
    attempts: u32,
    (key, header): (&[u8], Header<'_>),
    body_hash: Option<u64>,
    info: &ConnectionInfo,
    now: Time,
) {
    let (reason, rules) = (Reason::RepublishLoop, queue.retries().rules().clone());
    queue.metrics().counter_with("damper_rejects_total", "kind", reason.failure_name()).increment(1);
    // It is named from the cap on, and logged at each doubling.
    if attempts < rules.max_attempts || (rules.caps_republishes() && attempts == rules.max_attempts) {
        return;
    }
    let offender = Offender {
        at: now,
        vhost: queue.vhost.clone(),
        queue: queue.name.clone(),
        id: message_id(&header),
        routing_key: String::from_utf8_lossy(key).into_owned(),
        attempts,
        reason: reason.name(),
        path: String::new(),
        fate: "is published again and again",
        diagnosis: None,
        body_hash,
    };
    info.shared.name_offender(offender, attempts.is_power_of_two());
}
