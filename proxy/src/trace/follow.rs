//! Follows one channel's calls and consumers, so that a method that names no queue is still known by one.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::rc::Rc;

use amq_protocol::protocol::{AMQPClass, queue};
use damper_codec::{Method, Settle, Via, decode_method};
use damper_engine::session::Label;
use damper_engine::shared::{Lease, Pool};

use super::line::Direction;

/// Calls that a client has sent ahead of their answers.
const MAX_CALLS: usize = 256;
/// What a map's entry costs beside its text.
const ENTRY_BYTES: usize = 128;

pub type Name = Rc<str>;

/// What a method is about.
#[derive(Default)]
pub struct Subject {
    /// Several where it settles or closes on several.
    pub queues: BTreeSet<Name>,
    /// The ids of the messages that it settles, each empty where there is none.
    pub ids: Vec<String>,
}

impl Subject {
    pub fn of(queues: impl IntoIterator<Item = Name>) -> Self {
        Self { queues: queues.into_iter().collect(), ids: Vec::new() }
    }

    fn of_messages(labels: impl IntoIterator<Item = Label>) -> Self {
        let (queues, ids): (Vec<_>, _) = labels.into_iter().map(|label| (label.queue, label.id)).unzip();
        Self { queues: queues.into_iter().flatten().collect(), ids }
    }
}

#[derive(Clone)]
struct Source {
    queue: Name,
    no_ack: bool,
}

pub struct Channel {
    memory: Rc<Pool>,
    /// What an empty name stands for.
    last_declared: Name,
    calls: VecDeque<Source>,
    consumers: HashMap<Vec<u8>, (Source, Lease)>,
    /// With `nowait`, a generated consumer tag first appears in a delivery.
    unnamed_consumer: Option<Source>,
    /// How many labels the session has for each queue's deliveries.
    unsettled: BTreeMap<Name, usize>,
    /// By `Direction`: the tag and the queue of the message whose header comes next.
    unnamed: [Option<(u64, Option<Name>)>; 2],
    /// The session keeps no record of a publish that could carry a label.
    unconfirmed: BTreeMap<u64, Label>,
    /// In confirm mode, the count so far.
    published: Option<u64>,
}

fn name(bytes: &[u8]) -> Name {
    String::from_utf8_lossy(bytes).into()
}

impl Channel {
    pub fn new(memory: &Rc<Pool>) -> Self {
        Self {
            memory: memory.clone(),
            last_declared: Name::default(),
            calls: VecDeque::new(),
            consumers: HashMap::new(),
            unnamed_consumer: None,
            unsettled: BTreeMap::new(),
            unnamed: Default::default(),
            unconfirmed: BTreeMap::new(),
            published: None,
        }
    }

    pub fn follow(&mut self, direction: Direction, method: &Method<'_>, payload: &[u8]) -> Subject {
        self.unnamed[direction as usize] = None;
        let queue = match *method {
            Method::Settle(confirm) => return self.confirmed(confirm),
            Method::ChannelClose(_) | Method::TxCommit | Method::TxRollback => {
                return Subject::of(self.queues_in_use());
            }
            Method::Recover { .. } => {
                let subject = Subject::of(self.queues_in_use());
                self.unsettled.clear();
                return subject;
            }
            Method::ConfirmSelect { .. } => {
                self.published.get_or_insert(0);
                None
            }
            Method::Publish { exchange, routing_key, .. } => {
                let queue = exchange.is_empty().then(|| name(routing_key));
                self.published = self.published.map(|count| count + 1);
                self.unnamed[direction as usize] = self.published.map(|tag| (tag, queue.clone()));
                queue
            }
            Method::Return { exchange, routing_key, .. } => exchange.is_empty().then(|| name(routing_key)),
            Method::Delivery(delivery) => {
                let source = match delivery.via {
                    Via::Consumer(tag) => self.consumer(tag),
                    Via::Get { .. } => self.calls.pop_front(),
                };
                if let Some(Source { queue, no_ack: false }) = &source {
                    self.unnamed[direction as usize] = Some((delivery.tag, Some(queue.clone())));
                }
                source.map(|source| source.queue)
            }
            _ => self.follow_call(direction, method, payload).map(|source| source.queue),
        };
        Subject::of(queue.filter(|queue| !queue.is_empty()))
    }

    /// The broker answers a channel's calls in their order.
    fn follow_call(&mut self, direction: Direction, method: &Method<'_>, payload: &[u8]) -> Option<Source> {
        Some(match *method {
            Method::QueueDeclare(declare) => {
                if !(declare.passive && declare.queue.is_empty()) {
                    self.last_declared = name(declare.queue);
                }
                self.call(declare.queue, false, declare.nowait)
            }
            Method::QueueDeclareOk { queue, .. } => {
                if self.calls.pop_front().is_some_and(|call| call.queue.is_empty()) && self.last_declared.is_empty() {
                    self.last_declared = name(queue);
                }
                Source { queue: name(queue), no_ack: false }
            }
            Method::QueuePurge { queue, nowait } | Method::QueueDelete { queue, nowait, .. } => {
                self.call(queue, false, nowait)
            }
            Method::Get { queue, no_ack } => self.call(queue, no_ack, false),
            Method::Consume(consume) => {
                let source = self.call(consume.queue, consume.no_ack, consume.nowait);
                match consume.tag {
                    b"" if consume.nowait => self.unnamed_consumer.insert(source).clone(),
                    b"" => source,
                    tag => self.subscribe(tag, source),
                }
            }
            Method::ConsumeOk { tag } => {
                let source = self.calls.pop_front()?;
                self.subscribe(tag, source)
            }
            // Deliveries may follow the app's cancel.
            Method::Cancel { tag } if direction == Direction::FromApp => self.consumers.get(tag)?.0.clone(),
            Method::Cancel { tag } | Method::CancelOk { tag } => self.consumers.remove(tag)?.0,
            Method::GetEmpty | Method::QueuePurgeOk { .. } | Method::QueueDeleteOk { .. } => self.calls.pop_front()?,
            Method::Other { class: 50, .. } => match decode_method(payload) {
                Ok(AMQPClass::Queue(queue::AMQPMethod::Bind(bind))) => {
                    self.call(bind.queue.as_str().as_bytes(), false, bind.nowait)
                }
                Ok(AMQPClass::Queue(queue::AMQPMethod::Unbind(unbind))) => {
                    self.call(unbind.queue.as_str().as_bytes(), false, false)
                }
                _ if direction == Direction::ToApp => self.calls.pop_front()?,
                _ => return None,
            },
            _ => return None,
        })
    }

    /// Returns a delivery's tag and label, for the session to keep.
    pub fn name_last_message(&mut self, direction: Direction, id: String) -> Option<(u64, Label)> {
        let (tag, queue) = self.unnamed[direction as usize].take()?;
        let bytes = (ENTRY_BYTES + queue.as_deref().map_or(0, str::len) + id.len()) as u64;
        // A quarter of the memory is left for consumers, without which no delivery has a queue.
        let label = Label { queue, id, lease: self.memory.lease_within(bytes, self.memory.limit / 4 * 3)? };
        if direction == Direction::ToApp {
            *self.unsettled.entry(label.queue.clone()?).or_default() += 1;
            return Some((tag, label));
        }
        self.unconfirmed.insert(tag, label);
        None
    }

    /// What the app settles, given the labels of the deliveries that it covers.
    pub fn settled(&mut self, labels: Vec<Label>) -> Subject {
        for queue in labels.iter().filter_map(|label| label.queue.as_ref()) {
            match self.unsettled.get_mut(queue) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.unsettled.remove(queue)),
            }
        }
        // It got no label, or a rollback has made it outstanding again.
        if labels.is_empty() && self.consumers.len() == 1 {
            return Subject::of(self.consumers.values().map(|(source, _)| source.queue.clone()));
        }
        Subject::of_messages(labels)
    }

    pub fn queues_in_use(&self) -> impl Iterator<Item = Name> {
        let sources = self.consumers.values().map(|(source, _)| source).chain(&self.calls);
        sources.map(|source| source.queue.clone()).chain(self.unsettled.keys().cloned())
    }

    fn call(&mut self, queue: &[u8], no_ack: bool, nowait: bool) -> Source {
        let source = Source { queue: if queue.is_empty() { self.last_declared.clone() } else { name(queue) }, no_ack };
        if !nowait && self.calls.len() < MAX_CALLS {
            self.calls.push_back(source.clone());
        }
        source
    }

    fn consumer(&mut self, tag: &[u8]) -> Option<Source> {
        let known = self.consumers.get(tag).map(|(source, _)| source.clone());
        known.or_else(|| self.unnamed_consumer.take().map(|source| self.subscribe(tag, source)))
    }

    fn subscribe(&mut self, tag: &[u8], source: Source) -> Source {
        let bytes = (ENTRY_BYTES + tag.len() + source.queue.len()) as u64;
        if let Some(lease) = self.memory.lease_within(bytes, self.memory.limit) {
            self.consumers.insert(tag.to_vec(), (source.clone(), lease));
        }
        source
    }

    fn confirmed(&mut self, Settle { tag, multiple, .. }: Settle) -> Subject {
        if !multiple {
            return Subject::of_messages(self.unconfirmed.remove(&tag));
        }
        let later = tag.checked_add(1).filter(|_| tag > 0).map(|above| self.unconfirmed.split_off(&above));
        Subject::of_messages(std::mem::replace(&mut self.unconfirmed, later.unwrap_or_default()).into_values())
    }
}

#[cfg(test)]
mod tests {
    use damper_codec::{Consume, Delivery, Table};

    use super::*;

    #[test]
    fn past_its_memory_a_channel_still_knows_its_only_queue() {
        let memory = Pool::new(4096);
        let mut channel = Channel::new(&memory);
        let arguments = Table::default();
        let consume = Consume { queue: b"q", tag: b"", no_ack: false, exclusive: false, nowait: true, arguments };
        channel.follow(Direction::FromApp, &Method::Consume(consume), b"");
        let mut labels = Vec::new();
        for tag in 1..=1000 {
            let delivery = Delivery { via: Via::Consumer(b"generated"), tag, ..Delivery::default() };
            channel.follow(Direction::ToApp, &Method::Delivery(delivery), b"");
            labels.extend(channel.name_last_message(Direction::ToApp, "id".into()));
        }
        assert!(!memory.is_spent() && (1..1000).contains(&labels.len()));
        assert_eq!(channel.settled(Vec::new()).queues, ["q".into()].into());
        drop((channel, labels));
        assert_eq!(memory.used(), 0);
    }
}
