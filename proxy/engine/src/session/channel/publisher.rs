//! One channel's publishes on their way to the broker: forwarded as they stream in, made to wait, or refused.

use damper_broker::frameworks::{self, Framework};
use damper_codec::{Error, Flow, Frame, Header, Kind, Method, Outcome, Settle, put};
use damper_policy::{BrokerHealth, ShedReason, Time};

use super::confirms::{Admitted, Confirms};
use super::output::Output;
use super::undecided::{Origin, Undecided, Verdict};
use crate::session::context::Publishing;
use crate::session::fault::Fault;
use crate::session::info::ConnectionInfo;
use crate::session::shedder::Shedder;
use crate::session::timers::Timer;
use crate::session::wire::{AlarmFence, Fence};

/// No valid `basic.publish` is as long, and each channel may keep one.
const MAX_METHOD_BYTES: usize = 1024;

pub const BUFFER_FULL: &str = "damper: the broker is not taking messages and the buffer is full; try again later";
const TRANSACTION_IN_ALARM: &str = "damper: the broker is in an alarm; the transaction is rolled back; try again later";

/// What a publish needs to know of its channel.
#[derive(Clone, Copy)]
pub struct ChannelStatus {
    pub is_open: bool,
    pub is_transacted: bool,
    /// The client has been told that the channel is closed, and there is no channel that could deliver a publish.
    pub drops_publishes: bool,
    /// It takes deliveries, so its publishes are a worker's.
    pub takes_jobs: bool,
}

impl ChannelStatus {
    fn is_spared_as_workers(self, shedder: &Shedder) -> bool {
        self.takes_jobs && shedder.refuses_only_callers()
    }
}

/// What is left for the channel to do, once a publish has been decided.
#[must_use]
#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    Nothing,
    Nack(u64),
    /// Close the channel with this text.
    Close(&'static str),
    /// Send the commit that waited with the transaction's publishes.
    Commit,
}

#[derive(Default)]
pub struct Publisher {
    stage: Stage,
    /// The method frame of the publish that is arriving, where its header will be looked at.
    method: Vec<u8>,
    confirms: Option<Box<Confirms>>,
    undecided: Option<Box<Undecided>>,
    may_switch_channels: bool,
    has_forwarded: bool,
    /// The publish that is arriving goes into the buffer, and is nacked once it is whole.
    owes_nack: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    /// It is due for a refusal. Its header shows its size, and whether it is a framework's retry.
    Doubtful(ShedReason),
    /// It was doubtful, and goes on after all.
    Cleared,
    Header(Fate),
    Body {
        fate: Fate,
        size: u64,
        missing: u64,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// With the fence that it began behind.
    Forward(Option<AlarmFence>),
    /// Nacked under this number once it has all been read.
    Nack(u64),
    /// Kept as undecided.
    Keep,
    Drop,
}

impl Publisher {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.stage == Stage::Idle
    }

    pub fn select_confirms(&mut self, info: &ConnectionInfo, shedder: &Shedder) {
        let confirms = self.confirms.get_or_insert_with(|| Box::new(Confirms::new(&info.vhost)));
        if info.client.has_no_threads && shedder.refuses_only_callers() {
            confirms.habit.went_on_without_answer();
        }
        self.may_switch_channels = info.client.may_switch_channels;
    }

    /// A confirm follows each publish, and the publisher has not been seen to go on without it.
    #[inline]
    fn may_await_confirms(&self) -> bool {
        self.confirms.as_ref().is_some_and(|confirms| !confirms.habit.does_not_wait())
    }

    /// Whether its next publish is buffered as one without confirms is. A client that may switch channels is, once what
    /// was nacked and kept has filled the buffer: only a closed channel is a refusal that none of its threads can overlook.
    #[inline]
    fn is_buffered(&self, shedder: &Shedder, now: Time) -> bool {
        let may_not_wait = self.may_switch_channels && shedder.refuses_only_callers();
        !self.may_await_confirms() || (may_not_wait && shedder.has_filled_buffer(now))
    }

    #[inline]
    pub fn undecided_since(&self) -> Option<Time> {
        self.undecided.as_ref().map(|undecided| undecided.published_at)
    }

    /// Call for each method from the client, and then `forward_undecided` if there is such a publish. Returns false
    /// for a method that belongs with the undecided publishes of a transaction.
    #[inline]
    pub fn goes_on_with(&mut self, method: Method<'_>, shedder: &Shedder) -> bool {
        match (&mut self.confirms, &self.undecided) {
            (Some(confirms), undecided) => {
                if (confirms.has_unanswered() || undecided.is_some()) && shedder.refuses_only_callers() {
                    confirms.habit.went_on_without_answer();
                }
                true
            }
            (None, Some(open)) if !open.has_commit => !matches!(method, Method::Publish { .. } | Method::TxCommit),
            (None, _) => true,
        }
    }

    /// Returns whether the commit waits with undecided publishes.
    pub fn keep_commit(&mut self) -> bool {
        let Some(undecided) = &mut self.undecided else { return false };
        undecided.has_commit = true;
        true
    }

    /// Whether it has forwarded a publish that the broker has not confirmed.
    pub fn has_unconfirmed(&self) -> bool {
        match &self.confirms {
            Some(confirms) => confirms.has_in_flight(),
            None => self.has_forwarded,
        }
    }

    /// A client would pin the return of a publish that it was told had failed on its next one.
    pub fn is_return_late(&self) -> bool {
        self.confirms.as_ref().is_some_and(|confirms| confirms.has_only_nacked())
    }

    #[inline]
    pub fn on_method(
        &mut self,
        (frame, exchange, key): (Frame<'_>, &[u8], &[u8]),
        channel: ChannelStatus,
        close_would_cost: impl FnOnce() -> bool,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Result<Flow, Fault> {
        if frame.bytes.len() > MAX_METHOD_BYTES {
            return Err(Fault::Malformed(Error::FrameTooLarge { size: frame.bytes.len(), limit: MAX_METHOD_BYTES }));
        }
        if cx.shedder.waits_for_probe(cx.timers) {
            return Ok(Flow::Pause);
        }
        let now = cx.timers.now();
        if let Some(confirms) = &self.confirms {
            confirms.check_bound()?;
        }
        let is_buffered = self.is_buffered(cx.shedder, now);
        let origin = self.origin(channel);
        let refusal = match (&mut self.confirms, &self.undecided) {
            _ if !channel.is_open || cx.shedder.watches_for().is_none() => None,
            // It must follow the earlier publishes of its transaction.
            (_, Some(undecided)) => Some(undecided.reason),
            (Some(confirms), None) if !is_buffered => {
                match confirms.admit(exchange, key, origin, cx.shedder, cx.timers) {
                    Admitted::Now => None,
                    Admitted::Later => return Ok(Flow::Pause),
                    Admitted::Never(refusal) => Some(refusal),
                }
            }
            _ => {
                let is_workers = channel.is_spared_as_workers(cx.shedder);
                let must_be_spared = || is_workers || close_would_cost();
                cx.shedder.refusal_without_confirms(channel.is_transacted, must_be_spared, now)
            }
        };
        self.method.clear();
        if refusal.is_some()
            || self.confirms.is_some()
            || cx.shedder.health.in_alarm()
            || cx.shedder.health.is_stuck(now)
        {
            self.method.extend_from_slice(frame.bytes);
        }
        cx.wire.count_message();
        cx.shedder.note_publish(!is_buffered, now);
        if let Some(refusal) = refusal {
            if cx.shedder.sheds_after().is_some() {
                self.stage = Stage::Doubtful(refusal);
                return Ok(Flow::Continue);
            }
            // Damper only observes, so this counts the refusal and no more.
            if !may_be_part_of_job(now, channel, cx.shedder) {
                cx.shedder.refuse(refusal, now);
            }
        }
        self.stage = Stage::Header(self.forward(frame.bytes, false, channel, output, cx));
        Ok(Flow::Continue)
    }

    /// Sends a publish's method on, if there is a channel that could deliver it.
    #[inline]
    fn forward(
        &mut self,
        method: &[u8],
        was_kept: bool,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Fate {
        if channel.drops_publishes {
            return Fate::Drop;
        }
        if let Some(confirms) = self.confirms.as_mut().filter(|_| channel.is_open) {
            confirms.accept(&mut cx.shedder.health, cx.timers.now());
        }
        if cx.shedder.health.in_alarm() && cx.shedder.sheds_after().is_some() {
            cx.wire.to_broker.fence(Fence::Alarm);
        }
        let fence = cx.wire.to_broker.alarm_fence();
        let may_have_no_caller = was_kept || fence.is_some() || self.may_switch_channels || !self.may_await_confirms();
        cx.wire.owed.published(may_have_no_caller && !channel.is_transacted);
        self.has_forwarded = true;
        cx.wire.to_broker.tail().extend_from_slice(method);
        output.begin_publish();
        Fate::Forward(fence)
    }

    /// The framework whose retry this header shows the publish to be.
    #[inline]
    fn retried_by(&self, header: Frame<'_>) -> Option<&'static Framework> {
        let Method::Publish { exchange, routing_key, .. } = Frame::all(&self.method).next()?.method()? else {
            return None;
        };
        frameworks::retried_by(frameworks::Publish {
            exchange,
            routing_key,
            headers: Header::skim(header.payload).ok()?.1,
        })
    }

    /// Call before `on_content`. At the header of a publish that is due for a refusal, decides what becomes of it.
    #[inline]
    pub fn decide(
        &mut self,
        frame: Frame<'_>,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Decision {
        let (Stage::Doubtful(reason), Kind::Header) = (self.stage, frame.kind) else { return Decision::Nothing };
        self.stage = Stage::Cleared;
        let retry = self.retried_by(frame).inspect(|framework| {
            metrics::counter!("damper_unrefused_retries_total", "framework" => framework.name).increment(1);
        });
        if retry.is_some() || !channel.is_open {
            return self.forward_undecided(channel, output, cx);
        }
        // `on_content` reports a malformed header.
        let bytes = Header::body_size(frame.payload).unwrap_or_default().saturating_add(frame.bytes.len() as u64);
        let now = cx.timers.now();
        let undecided = match self.undecided.take() {
            Some(of_this_transaction) => Some(of_this_transaction),
            None => {
                Undecided::begin(reason, self.origin(channel), self.confirms.as_deref(), cx.shedder, now).map(Box::new)
            }
        };
        if let Some(mut undecided) = undecided {
            if cx.shedder.has_room_for_undecided(bytes) {
                undecided.push(&self.method);
                undecided.reserve(bytes);
                self.undecided = Some(undecided);
                self.stage = Stage::Header(Fate::Keep);
                cx.timers.set(Timer::Caller, now);
                return Decision::Nothing;
            }
            if undecided.outlives_nack || may_be_part_of_job(now, channel, cx.shedder) {
                return self.forward_all(&undecided, channel, output, cx);
            }
        }
        match self.refuse(reason, cx) {
            Decision::Nack(tag) => {
                self.stage = Stage::Header(Fate::Nack(tag));
                Decision::Nothing
            }
            other => other,
        }
    }

    fn origin(&self, channel: ChannelStatus) -> Origin {
        Origin { is_worker: channel.takes_jobs, may_switch_channels: self.may_switch_channels }
    }

    /// Forwards or refuses the undecided publish, if all of it has come and its time has too.
    #[cold]
    pub fn review_undecided(
        &mut self,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Decision {
        let Some(mut undecided) = self.undecided.take() else { return Decision::Nothing };
        let verdict = if self.is_idle() {
            undecided.review(self.origin(channel), self.confirms.as_deref(), cx.shedder, cx.timers)
        } else {
            undecided.review_partial(cx.shedder, cx.timers)
        };
        match verdict {
            Verdict::Wait => {
                self.undecided = Some(undecided);
                Decision::Nothing
            }
            Verdict::Forward => self.forward_all(&undecided, channel, output, cx),
            Verdict::Refuse(reason) => self.refuse(reason, cx),
            Verdict::NackAndForward => {
                let decision = self.forward_all(&undecided, channel, output, cx);
                let Some(confirms) = &mut self.confirms else { return decision };
                cx.shedder.refuse(ShedReason::Timeout, cx.timers.now());
                Decision::Nack(confirms.time_out_last(cx.timers.now()))
            }
        }
    }

    /// The undecided publish goes to the broker after all, or into the buffer.
    #[cold]
    pub fn forward_undecided(
        &mut self,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Decision {
        let Some(undecided) = self.undecided.take() else { return Decision::Nothing };
        self.forward_all(&undecided, channel, output, cx)
    }

    fn forward_all(
        &mut self,
        undecided: &Undecided,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Decision {
        let mut forwarded = None;
        for frame in undecided.frames() {
            if frame.kind == Kind::Method {
                forwarded = Some(self.forward(frame.bytes, true, channel, output, cx));
            } else {
                cx.wire.to_broker.tail().extend_from_slice(frame.bytes);
            }
        }
        let Some(forwarded) = forwarded else { return Decision::Nothing };
        // The rest of the last one is still to come.
        if let Stage::Header(fate @ Fate::Keep) | Stage::Body { fate: fate @ Fate::Keep, .. } = &mut self.stage {
            *fate = forwarded;
            return Decision::Nothing;
        }
        output.end_publish(cx.wire);
        if let (Some(confirms), Some(after)) = (&mut self.confirms, cx.shedder.watches_for()) {
            confirms.forwarded(undecided.bytes(), after, cx.timers);
        }
        if undecided.has_commit { Decision::Commit } else { Decision::Nothing }
    }

    /// The channel has failed, so nothing more can go on it.
    pub fn drop_undecided(&mut self) {
        self.undecided = None;
    }

    #[cold]
    fn refuse(&mut self, reason: ShedReason, cx: &mut Publishing<'_>) -> Decision {
        let now = cx.timers.now();
        cx.shedder.refuse(reason, now);
        match &mut self.confirms {
            Some(confirms) if reason != ShedReason::BufferFull => {
                cx.shedder.stop_waiting_for_slots();
                return Decision::Nack(confirms.refuse(now));
            }
            // An app that looks can back off. One that never does is held up at twice the buffer, and loses nothing.
            Some(confirms) if confirms.habit.does_not_wait() => {
                self.owes_nack = true;
                return Decision::Nothing;
            }
            _ => {}
        }
        if reason == ShedReason::Alarm {
            return Decision::Close(TRANSACTION_IN_ALARM);
        }
        if cx.shedder.health.in_alarm() {
            // This publish will raise it, and the consumers must be released ahead of it.
            cx.wire.to_broker.fence(Fence::Alarm);
        }
        cx.shedder.begin_refusing_channels();
        Decision::Close(BUFFER_FULL)
    }

    #[inline]
    pub fn on_content(
        &mut self,
        frame: Frame<'_>,
        channel: ChannelStatus,
        output: &mut Output,
        cx: &mut Publishing<'_>,
    ) -> Result<(), Fault> {
        if self.stage == Stage::Cleared {
            self.stage = Stage::Header(self.forward(&self.method.clone(), true, channel, output, cx));
        }
        let (fate, size, missing) = match (self.stage, frame.kind) {
            (Stage::Header(fate), Kind::Header) => {
                let size = Header::body_size(frame.payload)?;
                if channel.is_open && self.retried_by(frame).is_some() {
                    match &mut self.confirms {
                        Some(confirms) => confirms.wait_however_long(),
                        None => cx.shedder.note_retry_without_confirm(),
                    }
                }
                cx.shedder.health.published_bytes(size.saturating_add(frame.bytes.len() as u64), cx.timers.now());
                (fate, size, size)
            }
            (Stage::Body { fate, size, missing }, Kind::Body) => {
                (fate, size, missing.checked_sub(frame.payload.len() as u64).ok_or(Fault::CONTENT_ORDER)?)
            }
            _ => return Err(Fault::CONTENT_ORDER),
        };
        let to_broker = &mut cx.wire.to_broker;
        match fate {
            // Another channel has raised a fence since. A message stays whole on one side of it.
            Fate::Forward(fence) if fence != to_broker.alarm_fence() => to_broker.put_before_alarm(frame.bytes),
            Fate::Forward(_) => to_broker.tail().extend_from_slice(frame.bytes),
            Fate::Keep => self.undecided.iter_mut().for_each(|undecided| undecided.push(frame.bytes)),
            Fate::Nack(_) | Fate::Drop => {}
        }
        if missing > 0 {
            self.stage = Stage::Body { fate, size, missing };
            // Tiny or empty body frames can take far more than the header announced. A partial publish has no commit.
            if fate == Fate::Keep && !cx.shedder.has_room_for_undecided(0) {
                let _nothing = self.forward_undecided(channel, output, cx);
            }
            return Ok(());
        }
        self.stage = Stage::Idle;
        output.end_publish(cx.wire);
        match (fate, &mut self.confirms, cx.shedder.watches_for()) {
            (Fate::Forward(_), Some(confirms), Some(after)) => {
                confirms.forwarded(size, after, cx.timers);
                if std::mem::take(&mut self.owes_nack) && channel.is_open {
                    let nack = Settle::one(confirms.time_out_last(cx.timers.now()), Outcome::Discard);
                    put::settle(output.client(cx.wire), frame.channel, nack);
                }
            }
            (Fate::Keep, ..) => cx.timers.set(Timer::Caller, cx.timers.now()),
            (Fate::Nack(tag), ..) if channel.is_open => {
                put::settle(output.client(cx.wire), frame.channel, Settle::one(tag, Outcome::Discard));
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub fn on_confirm(&mut self, answer: Settle, frame: Frame<'_>, cx: &mut Publishing<'_>) {
        let to_client = cx.wire.to_client.tail();
        match &mut self.confirms {
            Some(confirms) => confirms.on_confirm(answer, frame, to_client, &mut cx.shedder.health, cx.timers.now()),
            None => to_client.extend_from_slice(frame.bytes),
        }
    }

    /// Returns the nacks for the publishes that have waited too long.
    #[must_use]
    pub fn time_out(&mut self, channel: ChannelStatus, cx: &mut Publishing<'_>) -> Vec<Settle> {
        let Some(confirms) = &mut self.confirms else { return Vec::new() };
        confirms.time_out(channel.is_spared_as_workers(cx.shedder), cx.shedder, cx.timers)
    }

    pub fn end(self, health: &mut BrokerHealth) {
        self.confirms.into_iter().for_each(|confirms| confirms.release(health));
    }
}

fn may_be_part_of_job(published_at: Time, channel: ChannelStatus, shedder: &Shedder) -> bool {
    channel.is_spared_as_workers(shedder) || shedder.may_be_part_of_job(published_at)
}
