//! One channel of the model broker: its tags, its consumer, its transaction and its confirms.

use std::collections::{BTreeMap, BTreeSet};

use damper_codec::{Assembler, Delivery, Kind, Message, Method, Outcome, Settle, TableBuilder, Via, put};
use damper_policy::Time;
use damper_tests::Args;

use super::store::{Entry, Routed, Store};
use super::topology::{self, Refusal};
use super::{FRAME_MAX, Load};
use crate::audit::{Id, Stream};
use crate::env::{Env, id_of, text};

/// What a channel works on, beyond its own state.
pub struct Context<'a> {
    pub store: &'a mut Store,
    pub env: &'a mut Env,
    pub out: &'a mut Vec<u8>,
    pub load: Load,
    /// 0 for a side connection.
    pub stream: Stream,
}

#[derive(Default)]
pub struct Channel {
    pub number: u16,
    pub is_closing: bool,
    pub assembler: Assembler,
    pub consumer: Option<Consumer>,
    pub unconfirmed: Vec<Confirm>,
    prefetch: usize,
    last_tag: u64,
    unacked: BTreeMap<u64, Entry>,
    transaction: Option<Transaction>,
    /// `None` without confirms.
    published: Option<u64>,
}

pub struct Consumer {
    pub queue: usize,
    tag: Vec<u8>,
    prefetch: usize,
}

#[derive(Default)]
struct Transaction {
    settled: Vec<(u64, Entry, Outcome)>,
    published: Vec<Message>,
}

pub struct Confirm {
    pub at: Time,
    number: u64,
    id: Id,
    routed: Routed,
}

impl Channel {
    pub fn new(number: u16) -> Self {
        Self { number, ..Self::default() }
    }

    pub fn on_method(&mut self, method: Method<'_>, payload: &[u8], cx: &mut Context<'_>) -> Result<(), Refusal> {
        let answer = match method {
            Method::Settle(settle) => return self.settle(settle, cx),
            Method::Other { class: 60, method: 10 } => {
                self.prefetch = u16::from_be_bytes([payload[8], payload[9]]).into();
                Args::method(60, 11)
            }
            Method::Consume(consume) => {
                let queue = topology::consumable(&consume, cx.store)?;
                cx.env.audit.require(self.consumer.is_none(), 0, "a channel got a second consumer");
                self.consumer = Some(Consumer { queue, tag: consume.tag.to_vec(), prefetch: self.prefetch });
                Args::method(60, 21).short(consume.tag)
            }
            Method::Cancel { tag } => {
                self.consumer = None;
                Args::method(60, 31).short(tag)
            }
            Method::Get { queue, .. } => {
                if self.deliver(topology::existing(text(queue), cx.store)?, Via::Get { remaining: 0 }, cx) {
                    return Ok(());
                }
                Args::method(60, 72).short("")
            }
            Method::Recover { .. } => {
                self.requeue_unacked(cx);
                Args::method(60, 111)
            }
            Method::ConfirmSelect { .. } => {
                self.published = Some(0);
                Args::method(85, 11)
            }
            Method::TxSelect => {
                self.transaction = Some(Transaction::default());
                Args::method(90, 11)
            }
            Method::TxCommit => {
                let Transaction { settled, published } = std::mem::take(self.transaction.as_mut().unwrap());
                published.into_iter().for_each(|message| self.route(message, cx));
                settled.into_iter().for_each(|(_, entry, outcome)| cx.store.settle(entry, outcome, cx.stream, cx.env));
                Args::method(90, 21)
            }
            Method::TxRollback => {
                self.roll_back();
                Args::method(90, 31)
            }
            _ => topology::call(method, payload, cx.store)?,
        };
        cx.out.extend(answer.frame(self.number));
        Ok(())
    }

    fn settle(&mut self, Settle { tag, multiple, outcome }: Settle, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let is_all = multiple && tag == 0;
        if !is_all && !self.unacked.contains_key(&tag) {
            cx.env.audit.fail(format!("a tag was settled twice, or never issued: {tag}"));
            return Err((406, format!("PRECONDITION_FAILED - unknown delivery tag {tag}")));
        }
        let covered = if multiple { 0 } else { tag }..=if is_all { u64::MAX } else { tag };
        while let Some(tag) = self.unacked.range(covered.clone()).next().map(|(tag, _)| *tag) {
            let entry = self.unacked.remove(&tag).unwrap();
            match &mut self.transaction {
                Some(transaction) => transaction.settled.push((tag, entry, outcome)),
                None => cx.store.settle(entry, outcome, cx.stream, cx.env),
            }
        }
        Ok(())
    }

    pub fn on_publish(&mut self, message: Message, cx: &mut Context<'_>) -> Result<(), Refusal> {
        let exchange = text(message.delivery().exchange);
        if !exchange.is_empty() && !cx.store.exchanges.contains_key(exchange) {
            return Err(topology::not_found("exchange", exchange));
        }
        match &mut self.transaction {
            Some(transaction) => transaction.published.push(message),
            None => self.route(message, cx),
        }
        Ok(())
    }

    fn route(&mut self, message: Message, cx: &mut Context<'_>) {
        let id = id_of(&message);
        if cx.stream > 0 {
            cx.env.audit.arrived(id, self.transaction.is_some());
        }
        let routed = cx.store.route(message, cx.env, |message| {
            if let Some(Method::Publish { exchange, routing_key, mandatory: true }) = message.method() {
                let returned = Args::method(60, 50).u16(312).short("NO_ROUTE").short(exchange).short(routing_key);
                cx.out.extend(returned.frame(self.number));
                cx.out.extend(message.content_frames());
            }
        });
        match (&mut self.published, routed) {
            (Some(number), routed) => {
                *number += 1;
                let at = cx.env.after_millis(0..=cx.load.confirm_millis) + cx.load.publish_takes;
                self.unconfirmed.push(Confirm { at, number: *number, id, routed });
            }
            (None, Routed::Queued { serial }) => cx.store.sync(serial, cx.env),
            (None, _) => {}
        }
    }

    /// Confirms come in any order. A run of acks with nothing unconfirmed before it may come as one.
    pub fn send_confirms(&mut self, cx: &mut Context<'_>) {
        let due: Vec<_> = self.unconfirmed.extract_if(.., |confirm| cx.env.is_due(confirm.at)).collect();
        let mut acks = BTreeSet::new();
        for Confirm { number, id, routed, .. } in due {
            match routed {
                Routed::Refused => {
                    put::settle(cx.out, self.number, Settle::one(number, Outcome::Discard));
                    continue;
                }
                Routed::Queued { serial } => cx.store.sync(serial, cx.env),
                Routed::Nowhere => {}
            }
            if cx.stream > 0 {
                cx.env.audit.confirmed(id);
            }
            acks.insert(number);
        }
        let singles = acks.split_off(&self.unconfirmed.first().map_or(u64::MAX, |oldest| oldest.number));
        if let Some(&tag) = acks.last() {
            put::settle(cx.out, self.number, Settle { tag, multiple: acks.len() > 1, outcome: Outcome::Ack });
        }
        singles.into_iter().rev().for_each(|tag| put::settle(cx.out, self.number, Settle::one(tag, Outcome::Ack)));
    }

    /// Gives the consumer one message, if it has room. Returns whether it did.
    pub fn feed_consumer(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(Consumer { queue, tag, prefetch }) = &self.consumer else { return false };
        if cx.store.queues[*queue].is_deleted {
            cx.out.extend(Args::method(60, 30).short(tag).u8(1).frame(self.number));
            self.consumer = None;
            return true;
        }
        let held = self.unacked.len() + self.transaction.as_ref().map_or(0, |transaction| transaction.settled.len());
        let is_due = !cx.store.queues[*queue].ready.is_empty() && (*prefetch == 0 || held < *prefetch);
        is_due && self.deliver(*queue, Via::Consumer(&tag.clone()), cx)
    }

    fn deliver(&mut self, queue: usize, via: Via<'_>, cx: &mut Context<'_>) -> bool {
        let Some(entry) = cx.store.take(queue) else { return false };
        self.last_tag += 1;
        let (tag, redelivered) = (self.last_tag, entry.deliveries > 0);
        let delivery = Delivery { via, tag, redelivered, exchange: &entry.exchange, routing_key: &entry.routing_key };
        put::delivery(cx.out, self.number, &delivery);
        let header = entry.header();
        if redelivered && cx.store.queues[queue].is_quorum {
            let mut headers = TableBuilder::keeping(header.headers(), |key| key != b"x-delivery-count");
            header
                .with_headers(headers.integer("x-delivery-count", entry.deliveries).table())
                .write(cx.out, self.number);
        } else {
            header.write(cx.out, self.number);
        }
        for part in entry.message.body().flat_map(|part| part.chunks(FRAME_MAX - 8)) {
            put::frame(cx.out, Kind::Body, self.number, |out| out.extend_from_slice(part));
        }
        self.unacked.insert(tag, entry);
        true
    }

    fn roll_back(&mut self) {
        let settled = self.transaction.as_mut().map(std::mem::take).into_iter().flat_map(|undone| undone.settled);
        self.unacked.extend(settled.map(|(tag, entry, _)| (tag, entry)));
    }

    fn requeue_unacked(&mut self, cx: &mut Context<'_>) {
        for entry in std::mem::take(&mut self.unacked).into_values() {
            cx.store.settle(entry, Outcome::Requeue, cx.stream, cx.env);
        }
    }

    /// What was published stays, though nobody is told.
    pub fn end(&mut self, cx: &mut Context<'_>) {
        self.roll_back();
        self.requeue_unacked(cx);
        for confirm in self.unconfirmed.drain(..) {
            if let Routed::Queued { serial } = confirm.routed {
                cx.store.sync(serial, cx.env);
            }
        }
        (self.consumer, self.is_closing) = (None, true);
    }
}
