//! One channel of an app: its life, its calls, and the checks on what it is told.

use std::collections::VecDeque;

use damper_codec::{Assembler, Error, Frame, Kind, Method, put};
use damper_policy::Time;
use damper_tests::Args;

use super::consuming::Inbox;
use super::publishing::Outbox;
use super::settling::Settlements;
use crate::audit::{Stream, Subscription};
use crate::env::{Env, text};
use crate::scenario::{Act, Assurance, Death, Habit, Role, Scenario};

pub struct Context<'a> {
    pub scenario: &'a Scenario,
    pub env: &'a mut Env,
    pub out: &'a mut Vec<u8>,
    pub stream: Stream,
    pub app: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Closed {
        open_at: Time,
    },
    Opening,
    Open,
    Cancelling,
    /// It has drawn a channel error.
    Doomed,
    /// It has sent its close, and heeds only the answer.
    Closing,
}

pub struct Worker {
    pub channel: u16,
    pub role: Role,
    pub phase: Phase,
    /// The class and method of each call that awaits its answer.
    pub calls: VecDeque<[u8; 4]>,
    assembler: Assembler,
    pub subscriptions: Vec<Subscription>,
    pub inbox: Inbox,
    pub settlements: Settlements,
    pub outbox: Outbox,
    /// What events have asked of its consumer.
    pub errands: Vec<Act>,
    pub left_to_publish: u32,
}

impl Worker {
    pub fn new(channel: u16, role: Role) -> Self {
        Self {
            channel,
            role,
            phase: Phase::Closed { open_at: Time::EPOCH },
            calls: VecDeque::new(),
            assembler: Assembler::default(),
            subscriptions: Vec::new(),
            inbox: Inbox::default(),
            settlements: Settlements::default(),
            outbox: Outbox::default(),
            errands: Vec::new(),
            left_to_publish: role.publishing.map_or(0, |publishing| publishing.count),
        }
    }

    pub fn reset(&mut self, open_at: Time, env: &mut Env) {
        self.subscriptions.iter().for_each(|subscription| env.audit.unsubscribe(*subscription));
        self.settlements
            .committing
            .drain(..)
            .flatten()
            .for_each(|(job, outcome)| env.audit.uncommitted(job.id, outcome));
        if let Some(ticket) = self.outbox.ticket {
            env.handover.finish(ticket, None);
        }
        let (phase, left_to_publish) = (Phase::Closed { open_at }, self.left_to_publish);
        *self = Self { phase, left_to_publish, ..Self::new(self.channel, self.role) };
    }

    /// It will not look at what is on its way to its consumers.
    pub fn give_up(&mut self, env: &mut Env) {
        self.subscriptions.iter().for_each(|subscription| env.audit.give_up(*subscription));
    }

    pub fn close_abruptly(&mut self, cx: &mut Context<'_>) {
        if self.phase == Phase::Open && self.calls.is_empty() {
            self.give_up(cx.env);
            self.close(cx);
        }
    }

    fn close(&mut self, cx: &mut Context<'_>) {
        put::close(cx.out, self.channel, 200, "");
        self.phase = Phase::Closing;
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. })
    }

    pub fn is_transacted(&self) -> bool {
        self.role.assurance == Assurance::Transactions
    }

    pub fn call(&mut self, call: Args, cx: &mut Context<'_>) {
        self.calls.push_back(*call.0.first_chunk().unwrap());
        cx.out.extend(call.frame(self.channel));
        cx.env.stirred = true;
    }

    /// Returns how the app dies, if a message kills it.
    pub fn step(&mut self, is_draining: bool, cx: &mut Context<'_>) -> Option<Death> {
        let phase = self.phase;
        if phase == Phase::Open {
            self.watch_confirms(cx);
        }
        match phase {
            _ if !self.calls.is_empty() => {}
            Phase::Closed { open_at } if !is_draining && cx.env.is_due(open_at) => {
                self.call(Args::method(20, 10).short(""), cx);
                cx.env.audit.opens(cx.stream, self.channel);
                self.phase = Phase::Opening;
            }
            Phase::Opening => self.set_up(cx),
            Phase::Open if is_draining && self.inbox.awaited_result.is_none() => self.cancel(cx),
            Phase::Open if self.role.habit == Habit::PublishesForOthers => self.publish_for_others(cx),
            Phase::Open => {
                self.publish_burst(cx);
                return self.consume(cx);
            }
            Phase::Cancelling if self.hand_back(cx) => self.close(cx),
            _ => {}
        }
        None
    }

    fn set_up(&mut self, cx: &mut Context<'_>) {
        match self.role.assurance {
            Assurance::None => {}
            Assurance::Confirms => self.call(Args::method(85, 10).u8(0), cx),
            Assurance::Transactions => self.call(Args::method(90, 10), cx),
        }
        if let Some(consuming) = self.role.consuming.filter(|consuming| !consuming.polls) {
            self.call(Args::method(60, 10).u32(0).u16(consuming.prefetch).u8(0), cx);
            for queue in consuming.queues() {
                let subscription = cx.env.audit.subscribe(cx.stream, consuming.no_ack);
                let consume = Args::method(60, 20).u16(0).short(queue).short(subscription.to_string());
                self.call(consume.u8(u8::from(consuming.no_ack) << 1).long([]), cx);
                self.subscriptions.push(subscription);
            }
        }
        (self.phase, cx.env.stirred) = (Phase::Open, true);
    }

    pub fn on_frame(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let method = (frame.kind == Kind::Method).then(|| Method::parse(frame.payload)).transpose()?;
        cx.env.audit.require(!self.is_closed(), 0, "an app got a frame on a closed channel");
        let Some(method) = method.filter(|method| !matches!(method, Method::Delivery(_))) else {
            if let Some(message) = self.assembler.push(frame)? {
                cx.env.trace_message(format_args!("app{}.{}", cx.app, cx.stream), self.channel, &message);
                self.on_delivery(&message, cx);
            }
            return Ok(());
        };
        if !matches!(self.assembler, Assembler::Idle) {
            return Err(Error::ContentOrder);
        }
        cx.env.trace_method(format_args!("app{}.{}", cx.app, cx.stream), self.channel, method);
        match method {
            Method::Settle(answer) => self.on_confirm(answer, cx),
            Method::ChannelClose(close) => {
                match close.code {
                    311 => cx.env.audit.refused_channel(),
                    404 if self.phase == Phase::Doomed => {}
                    406 if text(close.text).contains("timed out") => {}
                    code => cx.env.audit.fail(format!("an app's channel was closed: {code} {}", text(close.text))),
                }
                put::close_ok(cx.out, self.channel);
                // After closes that crossed, the answer to its own is still to come.
                if self.phase != Phase::Closing {
                    self.reset(cx.env.after_millis(0..=300), cx.env);
                }
            }
            Method::ChannelCloseOk if self.phase == Phase::Closing => self.reset(Time::EPOCH, cx.env),
            _ => {
                if method == Method::TxCommitOk {
                    self.settlements.committing.pop_front();
                }
                let [_, class, _, answer] = *frame.payload.first_chunk().unwrap();
                self.on_answer([0, class, 0, answer / 10 * 10], cx);
            }
        }
        Ok(())
    }

    pub fn on_answer(&mut self, call: [u8; 4], cx: &mut Context<'_>) {
        if self.calls.pop_front() != Some(call) {
            cx.env.audit.fail(format!("an app got an answer to a call that it had not made: {call:?}"));
        }
    }
}
