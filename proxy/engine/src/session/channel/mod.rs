//! One channel. It knows whether it is open, and routes each frame to the part that it concerns.
//!
//! ```text
//! Open ─┬─ client's close ─▶ Closing ───────── broker's close-ok, or damper's if it is stuck ─┐
//!       ├─ broker's close ─▶ ClosedByBroker ── client's close-ok ─────────────────────────────┼─▶ Removed
//!       └─ damper's close ─▶ Refusing ──────── client's close-ok ─────────────────────────────┘
//! ```

mod calls;
mod confirms;
mod consumers;
pub mod death;
mod declares;
mod deliveries;
mod failures;
mod incoming;
mod jobs;
mod output;
mod own_acks;
mod publisher;
mod report;
mod republishes;
mod tags;
mod transaction;
mod undecided;
mod unsettled;

use amq_protocol::protocol::{AMQPClass, AMQPSoftError, basic, constants};
use damper_broker::{amqp, frameworks};
use damper_codec::{Close, Flow, Frame, Header, Kind, Method, Outcome, Settle, Via, put};
use damper_policy::{Death, Mode, ShedReason, Time};

use self::calls::{Call, Calls};
use self::consumers::{Consumed, Consumers, Get};
use self::declares::Declares;
pub use self::deliveries::{COPIES_TIMEOUT, Deliveries};
use self::incoming::{Incoming, Sink};
use self::jobs::JobWatch;
use self::output::Output;
use self::publisher::{BUFFER_FULL, ChannelStatus, Decision, Publisher};
use self::republishes::{RepublishWatch, Watched};
use super::context::{Consuming, Context};
use super::delivery::Delivery;
use super::fault::Fault;
use super::timers::Timer;
use super::wire::ClosingChannel;
use crate::mover::request::DIRECT_REPLY_TO;

const MAX_CALLS: usize = 10_000;
const MAX_UNACKED: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The client has asked to close it, or has gone.
    Closing,
    ClosedByBroker,
    /// Damper has closed it to shed load. What the client sends until its close-ok still counts.
    Refusing(Removal),
    Removed(Removal),
}

/// What is left of a channel on the broker once the client is done with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    Nothing,
    /// A close that the broker has yet to answer.
    AwaitedClose {
        owed_close_ok: bool,
    },
}

pub struct Channel {
    number: u16,
    state: State,
    calls: Calls,
    declares: Declares,
    consumers: Consumers,
    incoming: Incoming,
    deliveries: Deliveries,
    jobs: JobWatch,
    republishes: RepublishWatch,
    publisher: Publisher,
    output: Output,
}

impl Channel {
    pub fn open(frame: Frame<'_>, random: &mut fastrand::Rng, cx: &mut Context) -> Self {
        let (number, now) = (frame.channel, cx.now());
        let (consumers, deliveries) = (Consumers::new(random.u64(..)), Deliveries::new(number, random.u64(..), now));
        let (calls, declares, incoming, republishes, publisher, output) = Default::default();
        let mut channel = Self {
            number,
            state: State::Open,
            calls,
            declares,
            consumers,
            incoming,
            deliveries,
            jobs: JobWatch::default(),
            republishes,
            publisher,
            output,
        };
        // A client that cannot take this is refused at its next publish instead.
        if cx.shedder.refuses_channels(now)
            && !cx.info.client.needs_open_ok
            && cx.shedder.refuse(ShedReason::BufferFull, now)
        {
            channel.refuse(Removal::Nothing, BUFFER_FULL, cx);
            return channel;
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        channel.calls.push(Call::Open, now);
        channel.answer_if_stuck(cx);
        channel
    }

    #[inline]
    pub fn removal(&self) -> Option<Removal> {
        if let State::Removed(removal) = self.state { Some(removal) } else { None }
    }

    pub fn deliveries(&self) -> &Deliveries {
        &self.deliveries
    }

    /// The deliveries that the app would settle with this tag.
    pub fn unsettled_mut(&mut self, tag: u64, multiple: bool) -> impl Iterator<Item = &mut Delivery> {
        self.deliveries.tags.covered_mut(tag, multiple)
    }

    /// Part of a message has gone to the client, so no other may.
    pub fn is_mid_delivery(&self) -> bool {
        self.output.is_mid_delivery()
    }

    #[inline]
    pub fn on_client_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Flow, Fault> {
        if frame.kind != Kind::Method || !self.publisher.is_idle() {
            let is_idle = self.republishes.is_idle();
            match if is_idle { Watched::Pass } else { self.republishes.on_content(frame, &cx.info, cx.timers.now()) } {
                Watched::Pass => self.on_published_content(frame, cx)?,
                Watched::Held => {}
                Watched::Released(frames) => {
                    Frame::all(&frames).try_for_each(|it| self.on_published_content(it, cx))?
                }
            }
            return Ok(Flow::Continue);
        }
        let method = Method::parse(frame.payload)?;
        if self.publisher.goes_on_with(method, &cx.shedder) && self.undecided_since().is_some() {
            self.forward_undecided(cx);
        }
        match (self.state, method) {
            (_, Method::Publish { exchange, routing_key, .. }) => {
                return self.on_publish((frame, exchange, routing_key), cx);
            }
            (_, Method::ChannelClose(close)) => return Ok(self.on_client_close(close, frame, cx)),
            (_, Method::ChannelCloseOk) => return Ok(self.on_client_close_ok(frame, cx)),
            (State::Refusing(Removal::Nothing), _) => {}
            (State::Open | State::Refusing(_), Method::Settle(settle)) => self.on_settle(settle, frame, cx),
            // The app has been told that the channel is closed, so nothing that it did in a transaction may count.
            (State::Refusing(_), Method::TxCommit) => {}
            (State::Open, Method::TxCommit) if self.publisher.keep_commit() => {}
            (State::Open, method) => return self.on_call(method, frame, cx),
            _ => cx.wire.to_broker.tail().extend_from_slice(frame.bytes),
        }
        Ok(Flow::Continue)
    }

    #[inline]
    pub fn on_broker_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Fault> {
        if frame.kind != Kind::Method || !self.incoming.is_idle() {
            return self.on_delivered_content(frame, cx);
        }
        match Method::parse(frame.payload)? {
            Method::Delivery(_) => self.incoming.begin_delivery(frame),
            Method::Return { .. } if self.is_refusing() || self.publisher.is_return_late() => {
                self.incoming.begin_return(frame, Sink::Drop, cx.wire.to_client.tail());
            }
            Method::Return { .. } => {
                self.output.begin_delivery();
                self.incoming.begin_return(frame, Sink::Forward, cx.wire.to_client.tail());
            }
            Method::ChannelClose(close) => self.on_broker_close(close, frame, cx),
            _ if self.is_refusing() => {}
            Method::Settle(answer) => self.publisher.on_confirm(answer, frame, &mut cx.publishing()),
            method => self.on_answer(method, frame, cx),
        }
        Ok(())
    }

    pub fn on_copied(&mut self, serial: u64, is_stored: bool, cx: &mut Context) {
        self.deliveries.failures.on_copied(serial, is_stored, &mut cx.consuming());
        self.flush(cx);
    }

    /// For a delivery whose turn has come.
    pub fn show(&mut self, delivery: Delivery, cx: &mut Context) {
        let (mut consuming, wire) = cx.consuming_and_wire();
        self.deliveries.show(delivery, self.is_void(), wire.to_client.tail(), &mut consuming);
        self.report_jobs(cx);
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.consumers.tick(&mut cx.consuming());
        self.deliveries.tick(self.is_open(), &mut cx.consuming());
        self.flush(cx);
        if self.is_open() {
            for nack in self.publisher.time_out(self.status(), &mut cx.publishing()) {
                put::settle(self.output.client(&mut cx.wire), self.number, nack);
            }
        }
        self.answer_if_stuck(cx);
    }

    #[inline]
    fn is_open(&self) -> bool {
        self.state == State::Open
    }

    #[inline]
    fn is_refusing(&self) -> bool {
        matches!(self.state, State::Refusing(_))
    }

    /// What arrives now goes back to the queue whatever the app does.
    #[inline]
    fn is_void(&self) -> bool {
        !self.is_open() || self.calls.awaits(|call| matches!(call, Call::Recover))
    }

    #[inline]
    fn status(&self) -> ChannelStatus {
        let is_transacted = self.deliveries.is_transacted();
        let drops_publishes =
            matches!(self.state, State::Refusing(removal) if removal == Removal::Nothing || is_transacted);
        ChannelStatus { is_open: self.is_open(), is_transacted, drops_publishes, takes_jobs: self.jobs.takes_jobs() }
    }

    #[inline]
    fn flush(&mut self, cx: &mut Context) {
        self.deliveries.flush(&mut self.calls, &mut self.output, &mut cx.wire, &cx.gate, cx.timers.now());
        self.report_jobs(cx);
    }

    #[inline]
    fn report_jobs(&mut self, cx: &Context) {
        self.jobs.update(self.deliveries.oldest_unfinished(), &cx.info, cx.now());
    }

    // Messages

    #[inline]
    fn on_publish(&mut self, publish: (Frame<'_>, &[u8], &[u8]), cx: &mut Context) -> Result<Flow, Fault> {
        let (status, holds_deliveries) = (self.status(), self.deliveries.len(&cx.gate) > 0);
        // A close would lose what is on its way to a no-ack consumer, and spend the delivery limit of what is unacked.
        let close_would_cost = || holds_deliveries || self.consumers.any_without_acks();
        let flow =
            self.publisher.on_method(publish, status, close_would_cost, &mut self.output, &mut cx.publishing())?;
        if flow == Flow::Continue {
            self.deliveries.touch_transaction();
            self.republishes.on_method(publish.0, publish.2, &cx.info);
        }
        Ok(flow)
    }

    #[inline]
    fn on_published_content(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Fault> {
        let decision = self.publisher.decide(frame, self.status(), &mut self.output, &mut cx.publishing());
        if decision != Decision::Nothing {
            self.carry_out(decision, cx);
        }
        self.publisher.on_content(frame, self.status(), &mut self.output, &mut cx.publishing())
    }

    /// When the client made the publish that is neither forwarded nor refused yet.
    #[inline]
    pub fn undecided_since(&self) -> Option<Time> {
        self.publisher.undecided_since()
    }

    pub fn review_undecided(&mut self, cx: &mut Context) {
        let decision = self.publisher.review_undecided(self.status(), &mut self.output, &mut cx.publishing());
        self.carry_out(decision, cx);
    }

    pub fn forward_undecided(&mut self, cx: &mut Context) {
        let decision = self.publisher.forward_undecided(self.status(), &mut self.output, &mut cx.publishing());
        self.carry_out(decision, cx);
    }

    #[cold]
    fn carry_out(&mut self, decision: Decision, cx: &mut Context) {
        match decision {
            Decision::Nothing => {}
            Decision::Nack(tag) => {
                put::settle(self.output.client(&mut cx.wire), self.number, Settle::one(tag, Outcome::Discard));
            }
            Decision::Close(text) => self.refuse(Removal::AwaitedClose { owed_close_ok: false }, text, cx),
            Decision::Commit => {
                self.deliveries.commit_without_settlements();
                put::method(cx.wire.to_broker.tail(), self.number, &amqp::calls::commit());
                self.calls.push(Call::Commit, cx.now());
            }
        }
    }

    #[inline]
    fn on_settle(&mut self, settle: Settle, frame: Frame<'_>, cx: &mut Context) {
        let (mut consuming, wire) = cx.consuming_and_wire();
        let may_take_over = || self.consumers.queues().any(|queue| queue.retries().may_take_over());
        self.deliveries.on_settle((settle, frame), may_take_over, wire.to_broker.tail(), &mut consuming);
        self.jobs.on_settlement(self.deliveries.oldest_unfinished(), &cx.info, cx.now());
        self.flush(cx);
    }

    #[inline]
    fn on_delivered_content(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Fault> {
        match frame.kind {
            Kind::Body => self.incoming.on_body(frame, cx.wire.to_client.tail())?,
            Kind::Header => self.on_delivered_header(frame, cx)?,
            _ => return Err(Fault::CONTENT_ORDER),
        }
        let Some(sink) = self.incoming.take_complete() else { return Ok(()) };
        self.output.end_delivery(&mut cx.wire);
        match sink {
            Sink::Track { tag, delivery, keeping } if !self.is_void() => {
                self.deliveries.add(tag, Delivery { content: keeping.finish(), ..delivery }, &mut cx.consuming());
                self.report_jobs(cx);
            }
            Sink::Whole { source, body, get } if !self.is_refusing() => {
                let (mut consuming, wire) = cx.consuming_and_wire();
                let is_shown =
                    self.deliveries.arrive(source, body, self.is_void(), wire.to_client.tail(), &mut consuming);
                self.flush(cx);
                get.filter(|_| !is_shown).into_iter().for_each(|get| self.repeat_get(*get, cx));
            }
            _ => {}
        }
        if !self.calls.is_idle() {
            self.answer_if_stuck(cx);
        }
        Ok(())
    }

    #[inline]
    fn on_delivered_header(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Fault> {
        let (is_open, is_void, is_refusing) = (self.is_open(), self.is_void(), self.is_refusing());
        let (mut cx, wire) = cx.consuming_and_wire();
        let Some(head) = self.incoming.on_header(frame, wire.to_client.tail())? else { return Ok(()) };
        wire.count_message();
        // A framework's channel carries only its own messages, so the first one tells.
        if !self.jobs.takes_jobs() && frameworks::is_acked_first(Header::skim(frame.payload)?.1) {
            self.jobs.set_always_busy(cx.info);
        }
        if self.deliveries.len(cx.gate) + cx.gate.waiting_their_turn() >= MAX_UNACKED {
            return Err(Fault::Limit("1,000,000 deliveries on one channel are unacked; set a prefetch with basic.qos"));
        }
        let (size, mut sink) = (head.body_size, Sink::Drop);
        if !is_refusing {
            let origin = match head.announced.via {
                Via::Consumer(tag) => (self.consumers.source(tag, &mut cx), None),
                Via::Get { .. } => {
                    let get = self.calls.take_get();
                    (
                        get.as_ref()
                            .filter(|_| is_open)
                            .map(|get| self.consumers.polled(get, &mut cx))
                            .unwrap_or_default(),
                        get,
                    )
                }
            };
            sink =
                head.open_sink(origin, is_void, |tag| self.deliveries.tags.next_tag(tag), wire.to_client.tail(), &cx)?;
        }
        if sink.forwards() {
            self.output.begin_delivery();
        }
        self.incoming.begin_body(size, sink);
        Ok(())
    }

    /// The app asked for a message, and the one that came is not for its eyes.
    #[cold]
    fn repeat_get(&mut self, get: Get, cx: &mut Context) {
        let Some(get) = get.repeated() else { return self.answer_get_empty(cx) };
        put::method(self.output.broker(&mut cx.wire), self.number, &amqp::calls::get(get.queue()));
        self.calls.push(Call::Get(get), cx.now());
    }

    fn answer_get_empty(&mut self, cx: &mut Context) {
        let answer = AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {}));
        put::method(self.output.client(&mut cx.wire), self.number, &answer);
    }

    // Calls

    #[cold]
    fn on_call(&mut self, method: Method<'_>, frame: Frame<'_>, cx: &mut Context) -> Result<Flow, Fault> {
        if self.calls.len() >= MAX_CALLS {
            return Err(Fault::Limit("10,000 calls on one channel await their answers; wait for them"));
        }
        let now = cx.now();
        match method {
            Method::Consume(consume) => {
                let queue = self.declares.queue_name(consume.queue);
                // From the request on, since a publish may follow before the answer and get the connection blocked.
                if queue != DIRECT_REPLY_TO {
                    cx.shedder.note_consumer();
                    if consume.no_ack {
                        self.jobs.set_always_busy(&cx.info);
                    }
                }
                match self.consumers.on_consume(&consume, queue, &mut cx.consuming())? {
                    Consumed::Begun => {}
                    Consumed::AwaitsAnswer(subscription) => self.calls.push(Call::Consume(subscription), now),
                    Consumed::NeedsAnswer(subscription) => {
                        return Ok(self.ask_for_answer(Call::Consume(subscription), frame, cx));
                    }
                }
            }
            // RabbitMQ takes a client's answer to its own cancel for a cancel.
            Method::Cancel { tag } | Method::CancelOk { tag } => {
                let flow = self.on_cancel(tag, cx);
                if flow == Flow::Pause {
                    return Ok(flow);
                }
            }
            Method::Get { no_ack: false, .. } if cx.gate.is_trying(now) && self.calls.is_idle() => {
                self.answer_get_empty(cx);
                return Ok(Flow::Continue);
            }
            Method::Get { queue, no_ack } => {
                if no_ack {
                    self.jobs.set_always_busy(&cx.info);
                } else {
                    cx.shedder.note_consumer();
                }
                self.calls.push(Call::Get(Get::new(self.declares.queue_name(queue), no_ack)), now);
            }
            Method::Recover { asynchronous, requeue } => return Ok(self.on_recover(asynchronous, requeue, frame, cx)),
            Method::QueueDeclare(declare) => {
                // Nobody else will want a name that the broker makes up.
                if declare.exclusive && !declare.passive && !declare.queue.is_empty() {
                    cx.wire.closing.declared_exclusive_queue();
                    cx.shedder.note_consumer();
                }
                self.declares.on_declare(&declare, &mut self.calls, &cx.consuming());
            }
            Method::QueuePurge { queue, nowait } => {
                return Ok(self.ask_for_effect(self.declares.queue_name(queue), Call::Purge, nowait, frame, cx));
            }
            Method::QueueDelete { queue, conditional, if_empty, nowait } => {
                let queue = self.declares.queue_name(queue);
                return Ok(
                    match if if_empty { declares::has_waiting(&queue, &mut cx.consuming()) } else { Some(false) } {
                        None => Flow::Pause,
                        Some(false) => {
                            self.ask_for_effect(queue, |queue| Call::Delete { queue, conditional }, nowait, frame, cx)
                        }
                        Some(true) => {
                            put::method(cx.wire.to_broker.tail(), self.number, &declares::failing_declare(&queue));
                            self.calls.push(Call::RefuseDelete(queue), now);
                            Flow::Continue
                        }
                    },
                );
            }
            Method::TxSelect => self.deliveries.select_transactions(),
            Method::TxCommit => {
                let (mut consuming, wire) = cx.consuming_and_wire();
                if !self.deliveries.prepare_commit(wire.to_broker.tail(), &mut consuming) {
                    return Ok(Flow::Pause);
                }
                self.calls.push(Call::Commit, now);
            }
            Method::TxRollback => {
                self.deliveries.roll_back();
                self.calls.push(Call::Rollback, now);
            }
            Method::ConfirmSelect { nowait } => {
                if cx.shedder.watches_for().is_some() {
                    self.publisher.select_confirms(&cx.info, &cx.shedder);
                }
                if !nowait {
                    self.calls.push(Call::SelectConfirms, now);
                    self.answer_if_stuck(cx);
                }
            }
            _ => {}
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        self.flush(cx);
        Ok(Flow::Continue)
    }

    /// Sends a call that has `nowait` without it.
    fn ask_for_answer(&mut self, call: Call, frame: Frame<'_>, cx: &mut Context) -> Flow {
        self.calls.push_own(call, cx.now());
        put::awaiting_answer(cx.wire.to_broker.tail(), frame);
        Flow::Continue
    }

    /// Damper repeats a purge or a delete on the wait queue, but only once the broker has allowed the app's.
    fn ask_for_effect(
        &mut self,
        queue: String,
        call: impl FnOnce(String) -> Call,
        nowait: bool,
        frame: Frame<'_>,
        cx: &mut Context,
    ) -> Flow {
        let (mode, call) = (cx.info.shared.mode_of(&queue), call(queue));
        if !nowait {
            self.calls.push(call, cx.now());
        } else if mode.may_wait() || (mode == Mode::Hold && matches!(call, Call::Delete { .. })) {
            return self.ask_for_answer(call, frame, cx);
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        Flow::Continue
    }

    /// The cancel waits for the consumer's copies, since only the acks that are ahead of it are safe from a close.
    fn on_cancel(&mut self, tag: &[u8], cx: &mut Context) -> Flow {
        let Some(source) = self.consumers.cancel(tag, &mut cx.consuming()) else { return Flow::Continue };
        self.deliveries.hand_back(&source, &mut cx.consuming());
        self.flush(cx);
        let has_acks_to_come = self.deliveries.failures.has_acks_for_cancel(&source) && !cx.shedder.health.in_alarm();
        if has_acks_to_come && cx.timers.pause_within(COPIES_TIMEOUT) { Flow::Pause } else { Flow::Continue }
    }

    /// A consumer that has only timed out stays as it is, so that its wait queue is served while it is stuck.
    fn on_cancelled_by_broker(&mut self, tag: &[u8], cx: &mut Consuming<'_>) {
        let Some(source) = self.consumers.get(tag) else { return };
        let has_timed_out = self.is_open() && self.deliveries.on_cancelled_by_broker(&source, cx);
        if !has_timed_out {
            self.consumers.suspend(tag, cx);
        }
        self.deliveries.requeue_waiting(&source, cx);
    }

    fn on_recover(&mut self, asynchronous: bool, requeue: bool, frame: Frame<'_>, cx: &mut Context) -> Flow {
        self.deliveries.failures.end_grace(&mut cx.consuming());
        self.flush(cx);
        if self.deliveries.has_copies_to_finish() && cx.timers.pause_within(COPIES_TIMEOUT) {
            return Flow::Pause;
        }
        self.deliveries.recover(&mut cx.consuming());
        if !asynchronous {
            self.calls.push(Call::Recover, cx.now());
        } else if !cx.info.shared.observe {
            // Only the answer shows which of the deliveries on their way are void.
            self.calls.push_own(Call::Recover, cx.now());
            put::method(cx.wire.to_broker.tail(), self.number, &amqp::calls::recover(requeue));
            return Flow::Continue;
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        Flow::Continue
    }

    #[cold]
    fn on_answer(&mut self, method: Method<'_>, frame: Frame<'_>, cx: &mut Context) {
        let (call, is_wanted) = self.calls.on_answer(method);
        if call.is_some() || method == Method::ChannelCloseOk {
            self.declares.on_answer(call.is_none());
        }
        if is_wanted {
            cx.wire.to_client.tail().extend_from_slice(frame.bytes);
        }
        let consuming = &mut cx.consuming();
        match (method, call) {
            (Method::ChannelCloseOk, _) => return self.state = State::Removed(Removal::Nothing),
            (Method::Cancel { tag }, _) => self.on_cancelled_by_broker(tag, consuming),
            (Method::CancelOk { tag }, _) => {
                if let Some(source) = self.consumers.remove(tag, consuming) {
                    self.deliveries.requeue_waiting(&source, consuming);
                }
            }
            (Method::ConsumeOk { tag }, Some(Call::Consume(asked))) if self.is_open() => {
                self.consumers.subscribe(tag, &asked, consuming)
            }
            (Method::QueueDeclareOk { queue, .. }, Some(Call::Declare(asked))) => {
                self.declares.on_declared(queue, asked, &self.calls, consuming)
            }
            (_, Some(Call::Get(get))) if self.is_open() => drop(self.consumers.polled(&get, consuming)),
            (_, Some(Call::Purge(queue))) => declares::purged(&queue, consuming),
            (_, Some(Call::Delete { queue, conditional })) => declares::deleted(&queue, conditional, consuming),
            _ => {}
        }
        self.flush(cx);
        // A call that damper can answer may have waited behind this one.
        self.answer_if_stuck(cx);
    }

    fn answer_if_stuck(&mut self, cx: &mut Context) {
        let Some(after) = cx.shedder.sheds_after() else { return };
        while matches!(self.state, State::Open | State::Closing) {
            let gives_up = |at| cx.shedder.gives_up_on(at, after, &mut cx.timers) && !self.output.is_mid_delivery();
            let Some(answer) = self.calls.answer_in_brokers_place(self.state == State::Closing, gives_up) else {
                return;
            };
            put::method(self.output.client(&mut cx.wire), self.number, &answer);
            if self.state == State::Closing {
                self.state = State::Removed(Removal::AwaitedClose { owed_close_ok: false });
            }
        }
    }

    // Closing

    #[cold]
    fn on_client_close(&mut self, close: Close<'_>, frame: Frame<'_>, cx: &mut Context) -> Flow {
        match self.state {
            // The two closes crossed.
            State::Refusing(_) => {
                put::close_ok(self.output.client(&mut cx.wire), self.number);
                return Flow::Continue;
            }
            State::Closing if self.calls.awaits(|call| matches!(call, Call::Close)) => {}
            State::Open | State::Closing => {
                if !self.wind_up(&death::closed_by_app(close), cx) {
                    return Flow::Pause;
                }
                self.calls.push(Call::Close, cx.now());
            }
            _ => {}
        }
        cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
        self.answer_if_stuck(cx);
        Flow::Continue
    }

    #[cold]
    fn on_client_close_ok(&mut self, frame: Frame<'_>, cx: &mut Context) -> Flow {
        let State::Refusing(removal) = self.state else {
            cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
            if self.state == State::ClosedByBroker {
                self.state = State::Removed(Removal::Nothing);
            }
            return Flow::Continue;
        };
        if !self.wind_up(&Death::ByDamper, cx) {
            return Flow::Pause;
        }
        if removal != Removal::Nothing {
            put::close(cx.wire.to_broker.tail(), self.number, constants::REPLY_SUCCESS, "damper: shedding load");
        }
        cx.shedder.got_close_ok();
        self.state = State::Removed(removal);
        Flow::Continue
    }

    #[cold]
    fn on_broker_close(&mut self, close: Close<'_>, frame: Frame<'_>, cx: &mut Context) {
        let death = death::closed_by_broker(close, || self.deliveries.oldest_age(&cx.gate, cx.now()));
        self.declares.unlearn();
        self.publisher.drop_undecided();
        self.abandon(&death, self.deliveries.suspects(&death, cx.now()) == 1, cx);
        self.give_back_failures(cx);
        if self.is_refusing() {
            return self.state = State::Refusing(Removal::AwaitedClose { owed_close_ok: true });
        }
        match declares::not_empty(close, frame, &self.calls, &cx.info.vhost) {
            Some(close) => put::method(cx.wire.to_client.tail(), self.number, &close),
            None => cx.wire.to_client.tail().extend_from_slice(frame.bytes),
        }
        self.state = State::ClosedByBroker;
    }

    /// Closes the client's end with 311, the soft "cannot accept this now, try again later".
    #[cold]
    fn refuse(&mut self, removal: Removal, text: &str, cx: &mut Context) {
        put::close(self.output.client(&mut cx.wire), self.number, AMQPSoftError::CONTENTTOOLARGE.get_id(), text);
        self.release_consumers(cx);
        self.deliveries.give_back_waiting(&mut cx.consuming());
        self.flush(cx);
        cx.shedder.closed_channel();
        self.state = State::Refusing(removal);
    }

    /// False while copies of what the app rejected are still being made.
    fn wind_up(&mut self, death: &Death, cx: &mut Context) -> bool {
        self.release_consumers(cx);
        self.abandon(death, self.deliveries.suspects(death, cx.now()) == 1, cx);
        if self.finish_copies(true, cx) && cx.timers.pause_within(COPIES_TIMEOUT) {
            return false;
        }
        self.give_back_failures(cx);
        true
    }

    /// The client will take nothing more on this channel, though the broker may not hear of that for a while.
    pub fn release_consumers(&mut self, cx: &mut Context) {
        let (consumers, wire) = (self.consumers.on_the_broker(), &mut cx.wire);
        let has_nothing = consumers.is_empty() && self.deliveries.len(&cx.gate) == 0;
        if !self.is_open() || has_nothing || wire.closing.contains(self.number) {
            return;
        }
        let can_cancel = !self.output.is_mid_publish() && !self.calls.awaits(|call| matches!(call, Call::Open));
        let (can_requeue, fence) = (!self.deliveries.is_transacted(), wire.to_broker.alarm_fence());
        wire.closing.add(
            self.number,
            ClosingChannel { consumers, can_cancel, can_requeue, fence },
            &mut wire.to_broker,
        );
        self.incoming.unseen().inspect(|arriving| wire.closing.on_delivery(self.number, arriving, &mut wire.to_broker));
    }

    /// Returns whether there were any. What is on its way to them must reach the client before a close does.
    pub fn cancel_no_ack_consumers(&mut self, cx: &mut Context) -> bool {
        let mut frames = Vec::new();
        for (tag, _) in self.consumers.on_the_broker().iter().filter(|(_, acks)| !**acks) {
            put::cancel_nowait(&mut frames, self.number, tag);
        }
        let is_open_on_broker = matches!(self.state, State::Open | State::Closing)
            && !self.calls.awaits(|call| matches!(call, Call::Open | Call::Close));
        if frames.is_empty() || !is_open_on_broker {
            return false;
        }
        if self.output.is_mid_publish() {
            self.output.broker(&mut cx.wire).extend(frames);
        } else {
            cx.wire.to_broker.put_before_alarm(&frames);
        }
        true
    }

    /// The app will settle nothing more.
    pub fn abandon(&mut self, death: &Death, has_one_suspect: bool, cx: &mut Context) {
        let can_ack =
            matches!(death, Death::Crash(None) | Death::CleanClose) && self.is_open() && !self.output.is_mid_publish();
        if self.deliveries.abandon(death, has_one_suspect, can_ack, &mut cx.consuming()) && self.is_open() {
            metrics::counter!("damper_abandoned_channels_total", "cause" => death.name()).increment(1);
        }
        self.incoming
            .take_half_sent()
            .into_iter()
            .for_each(|delivery| self.deliveries.failures.give_back(delivery, cx.now()));
        self.flush(cx);
        if let Death::ConsumerTimeout { after: timeout, .. } = death
            && !timeout.is_zero()
        {
            self.consumers.queues().for_each(|queue| queue.learn(|known| known.consumer_timeout = Some(*timeout)));
        }
        self.consumers.retire_all(&mut cx.consuming());
        if self.is_open() {
            self.state = State::Closing;
        }
    }

    /// Before a close. Returns whether a copy, or the ack of one, is still to be waited for.
    pub fn finish_copies(&mut self, hears_answers: bool, cx: &mut Context) -> bool {
        self.deliveries.failures.end_grace(&mut cx.consuming());
        self.flush(cx);
        let may_call = !self.output.is_mid_publish()
            && !self.calls.awaits(|call| matches!(call, Call::Commit | Call::Close))
            && self.state != State::ClosedByBroker;
        // A close rolls the app's work back anyway. Doing that first lets damper commit the acks of what it has copied.
        if may_call && self.deliveries.is_blocked_by_transaction() {
            self.deliveries.roll_back();
            put::method(cx.wire.to_broker.tail(), self.number, &amqp::calls::roll_back());
            self.calls.push_own(Call::Rollback, cx.now());
            self.flush(cx);
        }
        let awaits_commit =
            self.deliveries.has_own_in_transaction() && self.calls.awaits(|call| matches!(call, Call::Commit));
        if self.deliveries.failures.is_copying() || (hears_answers && awaits_commit) {
            return true;
        }
        self.finish_settling(hears_answers, cx)
    }

    /// The last frames before a close. Returns whether the broker may still lose acks of damper's to that close.
    fn finish_settling(&mut self, hears_answers: bool, cx: &mut Context) -> bool {
        let now = cx.now();
        let is_open_on_broker = self.state == State::Closing && !self.calls.awaits(|call| matches!(call, Call::Close));
        // In an alarm the broker may read nothing, and `release_consumers` has done what can be done.
        let is_stuck = cx.wire.to_broker.is_behind_alarm() || cx.shedder.health.is_blocked();
        if !is_open_on_broker || is_stuck || self.output.is_mid_publish() {
            return false;
        }
        if self.deliveries.failures.own_acks.take_need_to_cancel(now) {
            for tag in self.consumers.with_acks_at_risk() {
                put::cancel(cx.wire.to_broker.tail(), self.number, &tag);
                self.calls.push_own(Call::Cancel(tag), now);
            }
        }
        // From RabbitMQ 4.3 a close counts toward the delivery limit of what is held, and the app's nack would not have.
        if cx.info.broker_counts_acquisitions && !self.deliveries.is_transacted() {
            self.deliveries.failures.requeue_held(&mut cx.consuming());
            self.flush(cx);
        }
        if let Some(until) = self.deliveries.failures.own_acks.close_waits_until(hears_answers, now) {
            cx.timers.set(Timer::PausedFrame, until);
            return true;
        }
        hears_answers && self.calls.awaits(|call| matches!(call, Call::Cancel(_)))
    }

    pub fn give_back_failures(&mut self, cx: &mut Context) {
        self.deliveries.give_back_failures(&mut cx.consuming());
        self.flush(cx);
    }

    pub fn end(mut self, cx: &mut Context) {
        self.declares.unlearn();
        self.abandon(&Death::ByDamper, false, cx);
        self.give_back_failures(cx);
        self.publisher.end(&mut cx.shedder.health);
    }
}
