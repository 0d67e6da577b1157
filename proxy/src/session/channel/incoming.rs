//! Deliveries on their way to the app. A healthy one streams through; one with a history is taken whole,
//! and then shown, restored or kept from the app.

use std::sync::Arc;

use damper_codec::{Frame, Header, Kind, Message, Method, Outcome, Via, put};
use damper_policy::Mode;

use super::calls::Call;
use super::consumers::Subscription;
use super::{Channel, State};
use crate::session::delivery::{Content, Delivery, Fingerprinter, Source};
use crate::session::fault::Fault;
use crate::session::link::Link;
use crate::session::restore::{Marks, Reading};
use crate::shared::{Body, History, Pending, Queue};

const MAX_UNACKED: usize = 1_000_000;
/// RabbitMQ's own ceiling on `max_message_size`.
const MAX_MESSAGE_BYTES: u64 = 512 << 20;
/// After this many hidden messages in a row, a `basic.get` is told that the queue is empty.
const MAX_GET_REPEATS: u32 = 1000;
/// What keeping a message costs beyond its frames.
const BODY_OVERHEAD_BYTES: u64 = 128;

pub enum Incoming {
    Idle,
    /// A delivery's method is in `announcement`.
    Announced,
    Returned {
        forward: bool,
    },
    Body {
        missing: u64,
        sink: Sink,
    },
}

pub enum Sink {
    Forward,
    Drop,
    /// Forwards, and enters the delivery in the ledger at its end.
    Track {
        tag: u64,
        delivery: Delivery,
        keeping: Keeping,
    },
    /// Forwards nothing until the message is whole.
    Stage {
        source: Arc<Source>,
        body: Body,
        get: Option<Box<(Subscription, u32)>>,
    },
}

pub enum Keeping {
    Nothing,
    Whole(Body),
    Fingerprint(Box<Fingerprinter>),
}

impl Channel {
    /// Part of a message has gone to the client, so no other frame of this channel may.
    pub fn is_mid_delivery(&self) -> bool {
        matches!(
            self.incoming,
            Incoming::Returned { forward: true } | Incoming::Body { sink: Sink::Forward | Sink::Track { .. }, .. }
        )
    }

    #[inline]
    pub(super) fn on_delivery(&mut self, frame: Frame<'_>) {
        self.announcement.clear();
        self.announcement.extend_from_slice(frame.bytes);
        self.incoming = Incoming::Announced;
    }

    pub(super) fn on_return(&mut self, frame: Frame<'_>, link: &mut Link) {
        // A client would pin the return of a publish that it was told had failed on its next one.
        let is_late = self.confirms.as_ref().is_some_and(|confirms| confirms.has_only_nacked());
        let forward = !is_late && !matches!(self.state, State::Refusing(_));
        if forward {
            link.to_client.tail().extend_from_slice(frame.bytes);
        }
        self.incoming = Incoming::Returned { forward };
    }

    #[inline]
    pub(super) fn on_delivered_content(&mut self, frame: Frame<'_>, link: &mut Link) -> Result<(), Fault> {
        match (&mut self.incoming, frame.kind) {
            (Incoming::Body { missing, sink }, Kind::Body) => {
                *missing = missing.checked_sub(frame.payload.len() as u64).ok_or(Fault::CONTENT_ORDER)?;
                sink.take(frame, link);
            }
            (Incoming::Announced, Kind::Header) => {
                let announcement = std::mem::take(&mut self.announcement);
                self.incoming = self.begin_delivery(&announcement, frame, link)?;
                self.announcement = announcement;
            }
            (&mut Incoming::Returned { forward }, Kind::Header) => {
                let mut sink = if forward { Sink::Forward } else { Sink::Drop };
                sink.take(frame, link);
                self.incoming = Incoming::Body { missing: Header::body_size(frame.payload)?, sink };
            }
            _ => return Err(Fault::CONTENT_ORDER),
        }
        if matches!(self.incoming, Incoming::Body { missing: 0, .. })
            && let Incoming::Body { sink, .. } = std::mem::replace(&mut self.incoming, Incoming::Idle)
        {
            self.end_delivery(sink, link);
        }
        Ok(())
    }

    fn begin_delivery(&mut self, announcement: &[u8], frame: Frame<'_>, link: &mut Link) -> Result<Incoming, Fault> {
        let method = Frame::all(announcement).next().map(|method| Method::parse(method.payload));
        let Some(Ok(Method::Delivery(announced))) = method else { return Err(Fault::CONTENT_ORDER) };
        let header = Header::parse(frame.payload)?;
        let missing = header.body_size;
        if missing > MAX_MESSAGE_BYTES {
            return Err(Fault::Limit("a message is over 512 MiB"));
        }
        if self.ledger.len() + self.aside.len() + self.uncommitted() >= MAX_UNACKED {
            return Err(Fault::Limit("1,000,000 deliveries on one channel are unacked; set a prefetch with basic.qos"));
        }
        if matches!(self.state, State::Refusing(_)) {
            return Ok(Incoming::Body { missing, sink: Sink::Drop });
        }
        let (source, get) = match announced.via {
            Via::Consumer(tag) => (self.consumers.source(tag), None),
            Via::Get { .. } => match self.calls.take(|call| matches!(call, Call::Get { .. })) {
                Some(Call::Get { subscription, repeats }) => {
                    (self.polled(&subscription, link), Some(Box::new((subscription, repeats))))
                }
                _ => (Arc::default(), None),
            },
        };
        let cost = missing + (announcement.len() + frame.bytes.len()) as u64 + BODY_OVERHEAD_BYTES;
        let message = || Message::begin(announcement, frame.bytes, missing);
        let bodies = &link.shared.bodies;
        let keeping = match self.treatment(&source, announced.redelivered, &header, link) {
            Treatment::Stage => {
                let body = Body { message: message(), lease: bodies.lease(cost) };
                return Ok(Incoming::Body { missing, sink: Sink::Stage { source, body, get } });
            }
            // A third of the budget is reserved for redeliveries, which are the likeliest to fail.
            Treatment::Keep => {
                match bodies.lease_within(cost, bodies.limit / 3 * (2 + u64::from(announced.redelivered))) {
                    Some(lease) => Keeping::Whole(Body { message: message(), lease }),
                    None => Keeping::Fingerprint(Box::new(Fingerprinter::new(&announced, &header))),
                }
            }
            Treatment::Pass => Keeping::Nothing,
        };
        let (tag, out) = (self.ledger.next_tag(announced.tag), link.to_client.tail());
        if tag == announced.tag {
            out.extend_from_slice(announcement);
        } else {
            put::delivery(out, self.number, &damper_codec::Delivery { tag, ..announced });
        }
        out.extend_from_slice(frame.bytes);
        if source.no_ack || self.is_void() {
            return Ok(Incoming::Body { missing, sink: Sink::Forward });
        }
        let delivery =
            Delivery { broker_tag: announced.tag, source, at: link.now, content: Content::Passive, history: None };
        Ok(Incoming::Body { missing, sink: Sink::Track { tag, delivery, keeping } })
    }

    /// What arrives now goes back to the queue whatever the app does.
    fn is_void(&self) -> bool {
        self.state != State::Open || self.calls.awaits(|call| matches!(call, Call::Recover))
    }

    #[inline]
    fn treatment(&self, source: &Source, redelivered: bool, header: &Header<'_>, link: &Link) -> Treatment {
        let Some(queue) = &source.queue else { return Treatment::Pass };
        let (mode, has_notes) = {
            let state = queue.state();
            (state.mode(), !state.notebook.is_empty())
        };
        match Marks::of(header, &queue.name) {
            _ if mode == Mode::Off => Treatment::Pass,
            Marks::PassThrough => Treatment::Pass,
            Marks::History => Treatment::Stage,
            Marks::None if source.no_ack || self.is_void() => Treatment::Pass,
            Marks::None if (redelivered && has_notes) || link.isolation.is_active() => Treatment::Stage,
            Marks::None => {
                queue.metrics().deliveries.increment(1);
                Treatment::Keep
            }
        }
    }

    #[inline]
    fn end_delivery(&mut self, sink: Sink, link: &mut Link) {
        if !self.deferred_to_client.is_empty() {
            link.to_client.tail().append(&mut std::mem::take(&mut self.deferred_to_client));
        }
        match sink {
            Sink::Track { tag, mut delivery, keeping } if !self.is_void() => {
                delivery.content = match keeping {
                    Keeping::Nothing => Content::Passive,
                    Keeping::Whole(body) => Content::Whole(Arc::new(body)),
                    Keeping::Fingerprint(fingerprinter) => Content::Fingerprint(fingerprinter.finish()),
                };
                self.ledger.insert(tag, delivery);
            }
            Sink::Stage { source, body, get } if !matches!(self.state, State::Refusing(_)) => {
                let shown = self.arrive(source, body, link);
                if let Some(get) = get.filter(|_| !shown) {
                    self.repeat_get(get.0, get.1, link);
                }
            }
            _ => {}
        }
    }

    /// Decides what becomes of a whole message. Returns whether the app is to see it.
    fn arrive(&mut self, source: Arc<Source>, body: Body, link: &mut Link) -> bool {
        let (body, Some(queue)) = (Arc::new(body), source.queue.clone()) else { return true };
        let reading = Reading::new(&body.message, &queue, &link.signer());
        let (announced, is_settled_by_app) = (body.message.delivery(), !source.no_ack && !self.is_void());
        let may_have_note = is_settled_by_app && announced.redelivered && !queue.state().notebook.is_empty();
        let note = may_have_note
            .then(|| Fingerprinter::of(&body.message))
            .and_then(|print| queue.state().notebook.take(print));
        let mut history = note.unwrap_or_else(|| Box::new(reading.history()));
        let intervenes = is_settled_by_app && matches!(queue.state().mode(), Mode::Wait | Mode::Hold);
        let has_expired = intervenes && reading.has_expired(link.now);
        if intervenes && !has_expired {
            history.pending = pending_on_arrival(&history, &reading, &queue, link);
        }
        let is_pending = intervenes && history.pending.is_some();
        let waits_its_turn = intervenes
            && (history.suspicion.is_some() || link.isolation.is_active())
            && !source.polls
            && !source.is_cancelled();
        let content = Content::Whole(body.clone());
        let delivery = Delivery { broker_tag: announced.tag, source, at: link.now, content, history: Some(history) };
        if has_expired || is_pending || waits_its_turn {
            self.ledger.renumber();
        }
        if has_expired {
            queue.metrics().counter("damper_expired_total").increment(1);
            self.settle_own(delivery.broker_tag, Outcome::Discard, link);
        } else if is_pending {
            self.set_aside(delivery, link);
        } else if waits_its_turn {
            self.reordered = true;
            link.isolation.withhold(self.number, delivery, link.now);
        } else {
            self.show(delivery, link);
        }
        !has_expired && !is_pending
    }

    /// Sends the app a message that was taken whole.
    pub fn show(&mut self, mut delivery: Delivery, link: &mut Link) {
        let (Some(body), Some(queue)) = (delivery.body(), delivery.queue()) else { return };
        let (tag, signer) = (self.ledger.next_tag(delivery.broker_tag), link.signer());
        if queue.state().mode() == Mode::Observe {
            crate::session::restore::write_unedited(&body.message, link.to_client.tail(), self.number, tag);
        } else {
            let noted = delivery.history.as_ref().is_some_and(|history| history.failure.is_some());
            let reading = Reading::new(&body.message, queue, &signer);
            reading.write(link.to_client.tail(), self.number, tag, delivery.attempts(), noted, link.frame_max);
        }
        if delivery.source.no_ack || self.is_void() {
            return;
        }
        queue.metrics().deliveries.increment(1);
        if link.shared.bodies.is_spent() {
            delivery.forget_body();
        }
        self.ledger.insert(tag, delivery);
    }

    /// The app asked for a message, and the one that came is not for its eyes.
    fn repeat_get(&mut self, subscription: Subscription, repeats: u32, link: &mut Link) {
        use amq_protocol::protocol::{AMQPClass, basic};
        let number = self.number;
        if repeats >= MAX_GET_REPEATS {
            let empty = AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {}));
            return put::method(self.client_out(link), number, &empty);
        }
        put::method(self.broker_out(link), number, &crate::calls::get(&subscription.queue));
        self.calls.push(Call::Get { subscription, repeats: repeats + 1 }, link.now);
    }
}

enum Treatment {
    Pass,
    Keep,
    Stage,
}

impl Sink {
    #[inline]
    fn take(&mut self, frame: Frame<'_>, link: &mut Link) {
        match self {
            Self::Drop => return,
            Self::Stage { body, .. } => return body.message.push_body(frame),
            Self::Track { keeping: Keeping::Whole(body), .. } => body.message.push_body(frame),
            Self::Track { keeping: Keeping::Fingerprint(fingerprinter), .. } => fingerprinter.update(frame.payload),
            Self::Track { keeping: Keeping::Nothing, .. } | Self::Forward => {}
        }
        link.to_client.tail().extend_from_slice(frame.bytes);
    }
}

fn pending_on_arrival(history: &History, reading: &Reading<'_>, queue: &Queue, link: &Link) -> Option<Pending> {
    let (mut state, now) = (queue.state(), link.now);
    let at_cap = history.attempts >= state.rules.retry.max_attempts;
    match history.pending {
        Some(Pending::Park { show_at }) if now >= show_at => None,
        Some(pending) => Some(pending),
        None if reading.awaits_parking() || (at_cap && reading.is_first_return()) => {
            Some(Pending::Park { show_at: now + state.rules.retry.max_backoff })
        }
        // Those that have waited longer go first.
        None if reading.is_return() && (now < state.retries_due_until || state.pay_for_retry(now).is_err()) => {
            Some(Pending::Retry { due_at: now })
        }
        None => None,
    }
}
