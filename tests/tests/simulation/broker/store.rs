//! The model broker's queues and exchanges.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use damper_codec::{Header, Message, Outcome, Table, TableBuilder, Value};
use damper_policy::Time;

use crate::audit::{Id, Stream};
use crate::env::{Env, id_of, millis, text};
use crate::scenario::{DELAY, FAILED, JOBS, RESULTS, Scenario};

const DELAY_MILLIS: u64 = 150;

pub struct Entry {
    pub id: Id,
    /// Its place in its queue, which it keeps when it is requeued.
    pub serial: u64,
    pub queue: usize,
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub message: Rc<Message>,
    /// In place of the message's own, once it has been dead-lettered.
    pub headers: Option<TableBuilder>,
    pub deliveries: u64,
    was_dead_lettered: bool,
    expires_at: Time,
}

impl Entry {
    pub fn header(&self) -> Header<'_> {
        let header = self.message.header();
        self.headers.as_ref().map_or(header, |headers| header.with_headers(headers.table()))
    }
}

#[derive(Default)]
pub struct Queue {
    pub name: String,
    pub is_quorum: bool,
    pub is_deleted: bool,
    pub arguments: Vec<u8>,
    pub ready: BTreeMap<u64, Entry>,
    pub unacked: usize,
}

#[derive(Default)]
pub struct Store {
    /// A deleted queue keeps its index, and one declared again gets a new one.
    pub queues: Vec<Queue>,
    /// Headers exchanges, each with the header, value and queue of its bindings.
    pub exchanges: BTreeMap<String, BTreeSet<(String, String, usize)>>,
    /// Length limits by queue name, with `reject-publish`, as a policy would set them.
    pub bounds: BTreeMap<&'static str, usize>,
    /// Entries that are not yet confirmed, and so would not survive a restart.
    unsynced: BTreeMap<u64, Id>,
    serial: u64,
    is_version_4: bool,
}

pub enum Routed {
    Nowhere,
    Refused,
    Queued { serial: u64 },
}

impl Store {
    pub fn new(scenario: &Scenario) -> Self {
        let queue = |name: &str| Queue { name: name.to_owned(), is_quorum: scenario.is_quorum, ..Queue::default() };
        Self {
            queues: [JOBS, DELAY, RESULTS].map(queue).into(),
            is_version_4: scenario.is_version_4,
            ..Self::default()
        }
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.queues.iter().position(|queue| queue.name == name && !queue.is_deleted)
    }

    pub fn declare(&mut self, name: &str, arguments: Table<'_>) -> usize {
        let is_quorum = arguments.text("x-queue-type") == Some(b"quorum");
        let (name, arguments) = (name.to_owned(), arguments.bytes().to_vec());
        self.queues.push(Queue { name, is_quorum, arguments, ..Queue::default() });
        self.queues.len() - 1
    }

    pub fn unbind(&mut self, name: &str) {
        let queue = self.find(name);
        self.exchanges.values_mut().for_each(|bindings| bindings.retain(|(.., bound)| Some(*bound) != queue));
    }

    /// Every message is done, parked or gone with a deleted queue.
    pub fn is_drained(&self) -> bool {
        let is_final = |queue: &Queue| queue.is_deleted || queue.name == FAILED || queue.name == RESULTS;
        self.queues.iter().all(|queue| (queue.ready.is_empty() && queue.unacked == 0) || is_final(queue))
    }

    pub fn route(&mut self, message: Message, env: &mut Env, unroutable: impl FnOnce(&Message)) -> Routed {
        let (id, message) = (id_of(&message), Rc::new(message));
        let address = message.delivery();
        let queue = match self.exchanges.get(text(address.exchange)) {
            None if address.exchange.is_empty() => self.find(text(address.routing_key)),
            bindings => {
                let headers = message.header().headers();
                let mut bindings = bindings.into_iter().flatten();
                bindings.find(|(key, value, _)| headers.text(key) == Some(value.as_bytes())).map(|(.., queue)| *queue)
            }
        };
        let Some(queue) = queue else {
            unroutable(&message);
            return Routed::Nowhere;
        };
        let target = &self.queues[queue];
        if self.bounds.get(target.name.as_str()).is_some_and(|bound| target.ready.len() >= *bound) {
            return Routed::Refused;
        }
        if target.name == FAILED {
            env.audit.parked(id);
        }
        let serial = self.enqueue(Entry {
            id,
            serial: 0,
            queue,
            exchange: address.exchange.to_vec(),
            routing_key: address.routing_key.to_vec(),
            message: message.clone(),
            headers: None,
            deliveries: 0,
            was_dead_lettered: false,
            expires_at: Time::NEVER,
        });
        self.unsynced.insert(serial, id);
        Routed::Queued { serial }
    }

    fn enqueue(&mut self, entry: Entry) -> u64 {
        self.serial += 1;
        self.queues[entry.queue].ready.insert(self.serial, Entry { serial: self.serial, ..entry });
        self.serial
    }

    pub fn sync(&mut self, serial: u64, env: &mut Env) {
        if let Some(id) = self.unsynced.remove(&serial) {
            env.audit.stored(id);
        }
    }

    pub fn lose_unsynced(&mut self) {
        for serial in std::mem::take(&mut self.unsynced).into_keys() {
            self.queues.iter_mut().for_each(|queue| drop(queue.ready.remove(&serial)));
        }
    }

    pub fn take(&mut self, queue: usize) -> Option<Entry> {
        let (_, entry) = self.queues[queue].ready.pop_first()?;
        self.queues[queue].unacked += 1;
        Some(entry)
    }

    pub fn settle(&mut self, mut entry: Entry, outcome: Outcome, stream: Stream, env: &mut Env) {
        let queue = &mut self.queues[entry.queue];
        queue.unacked -= 1;
        match outcome {
            _ if queue.is_deleted => self.destroy(&entry, env),
            Outcome::Requeue => {
                entry.deliveries += 1;
                queue.ready.insert(entry.serial, entry);
            }
            Outcome::Discard if queue.name == JOBS => self.dead_letter(entry, "rejected", DELAY, env),
            Outcome::Ack | Outcome::Discard => {
                env.audit.removed(entry.id, self.unsynced.remove(&entry.serial).is_none(), stream);
            }
        }
    }

    pub fn destroy(&mut self, entry: &Entry, env: &mut Env) {
        env.audit.deleted(entry.id, self.unsynced.remove(&entry.serial).is_none());
    }

    pub fn expire(&mut self, env: &mut Env) {
        let delay = 1;
        while let Some(first) =
            self.queues[delay].ready.first_entry().filter(|first| env.is_due(first.get().expires_at))
        {
            let entry = first.remove();
            self.dead_letter(entry, "expired", JOBS, env);
        }
    }

    fn dead_letter(&mut self, entry: Entry, reason: &str, target: &str, env: &mut Env) {
        self.sync(entry.serial, env);
        let (from, old) = (self.queues[entry.queue].name.as_str(), entry.header().headers());
        // RabbitMQ 4 starts the history of a republished message again.
        let history = old.get("x-death").filter(|_| entry.was_dead_lettered || !self.is_version_4);
        let is_same = |death: &Table<'_>| {
            death.text("queue") == Some(from.as_bytes()) && death.text("reason") == Some(reason.as_bytes())
        };
        let deaths = history.and_then(Value::array).into_iter().flat_map(|deaths| deaths.values());
        let (same, others): (Vec<_>, Vec<_>) = deaths.filter_map(Value::table).partition(is_same);
        let earlier = |key| same.first().and_then(|death| death.unsigned(key));
        let time = earlier("time").unwrap_or(env.now.as_millis() / 1000).to_be_bytes();
        let (mut death, mut history) = (TableBuilder::default(), Vec::new());
        death.integer("count", earlier("count").unwrap_or(0) + 1).text("reason", reason).text("queue", from);
        death.value("time", Value { kind: b'T', data: &time }).text("exchange", &entry.exchange);
        for death in [death.table()].into_iter().chain(others) {
            Value { kind: b'F', data: death.bytes() }.write(&mut history);
        }
        let mut headers = TableBuilder::keeping(old, |key| key != b"x-death");
        headers.value("x-death", Value { kind: b'A', data: &history });
        env.stirred = true;
        self.enqueue(Entry {
            queue: self.find(target).unwrap(),
            exchange: Vec::new(),
            routing_key: target.into(),
            headers: Some(headers),
            deliveries: 0,
            was_dead_lettered: true,
            expires_at: env.now + millis(DELAY_MILLIS),
            ..entry
        });
    }
}
