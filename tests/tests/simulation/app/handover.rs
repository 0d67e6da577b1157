//! How a worker's result reaches the broker by another connection of its app, as with a pool of publishers.

use std::collections::{BTreeMap, VecDeque};

use super::worker::{Context, Worker};
use crate::audit::Id;
use crate::message::Spec;

/// What the two connections share. A run has at most one connection that publishes for others.
#[derive(Default)]
pub struct Handover {
    /// Results that are still to be published, with their tickets.
    waiting: VecDeque<(u64, Spec)>,
    /// By ticket: the publish that has had its answer, if that was a nack.
    finished: BTreeMap<u64, Option<Id>>,
    last_ticket: u64,
}

impl Handover {
    pub fn hand_over(&mut self, result: Spec) -> u64 {
        self.last_ticket += 1;
        self.waiting.push_back((self.last_ticket, result));
        self.last_ticket
    }

    pub fn finish(&mut self, ticket: u64, nacked: Option<Id>) {
        self.finished.insert(ticket, nacked);
    }
}

impl Worker {
    /// Publishes the next result, once the last one has had its answer.
    pub fn publish_for_others(&mut self, cx: &mut Context<'_>) {
        if self.outbox.awaits_confirms {
            return;
        }
        if let Some(ticket) = self.outbox.ticket.take() {
            cx.env.handover.finish(ticket, self.outbox.nacked.take());
            cx.env.stirred = true;
        }
        if let Some((ticket, result)) = cx.env.handover.waiting.pop_front() {
            self.publish(result, cx);
            self.outbox.ticket = Some(ticket);
            cx.env.stirred = true;
        }
    }

    /// Whether the handler has got the answer to its result. It goes on to ack its job, whatever that was.
    pub fn takes_answer(&mut self, ticket: u64, cx: &mut Context<'_>) -> bool {
        let Some(nacked) = cx.env.handover.finished.remove(&ticket) else { return false };
        if let Some(id) = nacked {
            cx.env.audit.refusal_ignored(id);
        }
        true
    }
}
