//! What a channel publishes, and the answers that it gets.

use std::time::Duration;

use damper_codec::{Header, Outcome, Settle, put};

use super::worker::{Context, Worker};
use crate::audit::Id;
use crate::broker::FRAME_MAX;
use crate::env::{Env, millis};
use crate::scenario::{Assurance, Scenario};

/// `shed.after`, and the pause that a commit or a close on another channel may add.
const ANSWERED_WITHIN: Duration = Duration::from_secs(6);

/// Invents a message of at most `bytes`, and writes its publish.
pub fn write_message(
    out: &mut Vec<u8>,
    channel: u16,
    queue: &str,
    bytes: usize,
    scenario: &Scenario,
    env: &mut Env,
) -> Id {
    let id = env.audit.create(*env.random.choice(&scenario.natures).unwrap());
    let mut body = vec![0; env.random.usize(4..=bytes)];
    body[..4].copy_from_slice(&id.to_be_bytes());
    let mut header = Header::default();
    header.body_size = body.len() as u64;
    let publish = put::Publish { exchange: b"", routing_key: queue.as_bytes(), mandatory: false, header };
    put::publish(out, channel, &publish, [&body[..]], FRAME_MAX);
    id
}

impl Worker {
    /// Like a real client, it blocks while its socket is full.
    pub fn publish_burst(&mut self, cx: &mut Context<'_>) {
        let Some(publishing) = self.role.publishing.filter(|_| self.left_to_publish > 0) else { return };
        if cx.out.is_empty() && cx.env.is_due(self.publish_at) {
            for _ in 0..publishing.burst.min(self.left_to_publish) {
                self.publish(publishing.queue, publishing.bytes, cx);
                self.left_to_publish -= 1;
            }
            self.publish_at = cx.env.now + millis(publishing.pause_millis);
            self.end_transaction(true, cx);
        }
    }

    pub fn publish(&mut self, queue: &str, bytes: usize, cx: &mut Context<'_>) -> Id {
        let id = write_message(cx.out, self.channel, queue, bytes, cx.scenario, cx.env);
        cx.env.audit.published(id, cx.stream, self.role.assurance == Assurance::None);
        self.published += 1;
        match self.role.assurance {
            Assurance::None => {}
            Assurance::Confirms => drop(self.unconfirmed.insert(self.published, (id, cx.env.now))),
            Assurance::Transactions => self.uncommitted.push(id),
        }
        id
    }

    pub fn on_confirm(&mut self, answer: Settle, cx: &mut Context<'_>) {
        if !self.unconfirmed.contains_key(&answer.tag) {
            return cx.env.audit.fail(format!("a publish was answered twice, or never made: {}", answer.tag));
        }
        self.unconfirmed.retain(|number, (id, published_at)| {
            let is_covered = *number == answer.tag || (answer.multiple && *number < answer.tag);
            if is_covered {
                cx.env.audit.answered(*id, answer.outcome == Outcome::Ack);
                let is_prompt = cx.env.now - *published_at <= ANSWERED_WITHIN;
                cx.env.audit.require(is_prompt || !cx.scenario.never_blocks(), *id, "a publisher hung");
            }
            !is_covered
        });
    }
}
