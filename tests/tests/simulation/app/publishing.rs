//! What a channel publishes, and the answers that it gets.

use std::collections::BTreeMap;

use damper_codec::{Outcome, Settle};
use damper_policy::Time;

use super::worker::{Context, Phase, Worker};
use crate::audit::Id;
use crate::env::millis;
use crate::message::Spec;
use crate::scenario::{AMQPLIB, Act, Assurance, Habit, OnFailure};

#[derive(Default)]
pub struct Outbox {
    burst_at: Time,
    published: u64,
    unconfirmed: BTreeMap<u64, (Id, Time)>,
    /// Whether it still waits for any of them. With nobody to nack it, one that the broker withholds is not awaited.
    pub awaits_confirms: bool,
    has_given_up: bool,
    /// Of the result that it has published for another connection.
    pub ticket: Option<u64>,
    /// That result, if it was nacked.
    pub nacked: Option<Id>,
    pub uncommitted: Vec<Id>,
}

impl Worker {
    pub fn has_published_all(&self) -> bool {
        self.left_to_publish == 0 && !self.outbox.awaits_confirms
    }

    /// How it ends its connection, once a request is served.
    pub fn farewell(&self) -> Option<Act> {
        let is_served = self.outbox.published > 0 && !self.outbox.awaits_confirms && self.calls.is_empty();
        self.role.publishing?.then.filter(|_| is_served)
    }

    /// Like a real client, it blocks while its socket is full.
    pub fn publish_burst(&mut self, cx: &mut Context<'_>) {
        let Some(publishing) = self.role.publishing.filter(|_| self.left_to_publish > 0) else { return };
        let is_caller = self.role.habit == Habit::WaitsForConfirms;
        if is_caller && self.outbox.awaits_confirms {
            return;
        }
        if cx.out.is_empty() && cx.env.is_due(self.outbox.burst_at) {
            let burst = if is_caller { 1 } else { publishing.burst };
            for _ in 0..burst.min(self.left_to_publish) {
                let origin = (cx.app, self.channel, self.left_to_publish);
                self.publish(Spec::new(origin, publishing.queue, publishing.bytes, cx.scenario), cx);
                self.left_to_publish -= 1;
            }
            (self.outbox.burst_at, cx.env.stirred) = (cx.env.now + millis(publishing.pause_millis), true);
            self.end_transaction(true, cx);
        }
    }

    pub fn publish(&mut self, spec: Spec, cx: &mut Context<'_>) -> Id {
        let (id, outbox) = (spec.write(cx.out, self.channel, &mut cx.env.audit), &mut self.outbox);
        cx.env.trace(format_args!("app{}.{}/{} publishes #{id} to {}", cx.app, cx.stream, self.channel, spec.queue));
        cx.env.audit.published(id, cx.stream, self.channel, self.role.assurance);
        outbox.published += 1;
        match self.role.assurance {
            Assurance::None => {}
            Assurance::Confirms => {
                outbox.awaits_confirms = outbox.unconfirmed.insert(outbox.published, (id, cx.env.now)).is_none()
            }
            Assurance::Transactions => outbox.uncommitted.push(id),
        }
        id
    }

    pub fn on_confirm(&mut self, answer: Settle, cx: &mut Context<'_>) {
        if !self.outbox.unconfirmed.contains_key(&answer.tag) {
            return cx.env.audit.fail(format!("a publish was answered twice, or never made: {}", answer.tag));
        }
        let first = if answer.multiple { 0 } else { answer.tag };
        let covered: Vec<_> = self.outbox.unconfirmed.range(first..=answer.tag).map(|(number, _)| *number).collect();
        for number in covered {
            let (id, _) = self.outbox.unconfirmed.remove(&number).unwrap();
            cx.env.audit.answered(id, answer.outcome == Outcome::Ack);
            if answer.outcome != Outcome::Ack {
                self.on_nack(id, cx);
            }
        }
    }

    fn on_nack(&mut self, id: Id, cx: &mut Context<'_>) {
        // A lone publish looks like a caller's, unless its library is known.
        let is_last = self.left_to_publish == 0 || self.phase != Phase::Open;
        let is_lone = is_last && self.outbox.unconfirmed.is_empty() && cx.scenario.apps[cx.app].product != AMQPLIB;
        match self.role.habit {
            Habit::PublishesForOthers => self.outbox.nacked = Some(id),
            Habit::NeverLooks if !is_lone => cx.env.audit.refusal_ignored(id),
            // A worker has acked its job by now.
            Habit::GoesOn if self.role.publishing.is_none() => cx.env.audit.refusal_ignored(id),
            _ => {}
        }
    }

    pub fn watch_confirms(&mut self, cx: &mut Context<'_>) {
        let Outbox { unconfirmed, awaits_confirms, has_given_up, .. } = &mut self.outbox;
        let Some((id, published_at)) = unconfirmed.values().next() else { return *awaits_confirms = false };
        let mut consumers = cx.scenario.apps[cx.app].roles.iter().filter_map(|role| role.consuming);
        let may_follow_retry = consumers.any(|consuming| consuming.on_failure == OnFailure::Republish);
        // One that has given up on a lost confirm has shown damper that it goes on without an answer.
        let is_caller = self.role.habit == Habit::WaitsForConfirms && !cx.env.audit.is_confirm_withheld(*id);
        if let Some(due_at) =
            cx.env.audit.answer_due_at(cx.app, *published_at, is_caller && !*has_given_up, may_follow_retry)
        {
            let has_hung = cx.env.is_due(due_at);
            cx.env.audit.require(!has_hung || cx.env.audit.is_severed(cx.stream), *id, "a publisher hung");
        } else {
            *awaits_confirms = unconfirmed.values().any(|(id, _)| !cx.env.audit.is_confirm_withheld(*id));
            *has_given_up |= !*awaits_confirms;
        }
    }
}
