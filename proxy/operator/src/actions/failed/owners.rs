//! Whose a dead letter is that names only the exchange and key that it came by, as Spring's do.
//!
//! Several services may share the queue that holds it. So its owner is known only if that address leads to one queue,
//! or the operator vouches for it.

use damper_broker::stored::Names;
use damper_codec::{Table, Value};
use parking_lot::Mutex;

use crate::actions::job::Job;
use crate::actions::management::{Reach, Routing};
use crate::actions::text::{messages, shell_word};

pub struct Owners {
    cluster: String,
    /// The job's queue, unless that is the one that holds the dead letters.
    named: Option<String>,
    /// The routing key of the messages that the operator says are `named`'s.
    vouched_key: Option<String>,
    /// Read when a message first needs it.
    routing: Mutex<Option<Routing>>,
    /// A command may read the queue twice, and says this once.
    last_note: Mutex<String>,
}

/// Why a message's owner is not known.
pub struct Doubt {
    why: String,
    key: String,
}

/// The messages that one pass over a queue has left alone for that reason.
#[derive(Default)]
pub struct Unowned {
    count: u64,
    first: Option<Doubt>,
}

impl Unowned {
    pub fn add(&mut self, doubt: Option<Doubt>) {
        let Some(doubt) = doubt else { return };
        self.count += 1;
        self.first.get_or_insert(doubt);
    }
}

impl Owners {
    pub fn new(cluster: &str, named: Option<&str>) -> Self {
        Self {
            cluster: cluster.to_owned(),
            named: named.map(str::to_owned),
            vouched_key: None,
            routing: Mutex::default(),
            last_note: Mutex::default(),
        }
    }

    pub fn vouch_for(&mut self, routing_key: Option<&str>) {
        self.vouched_key = routing_key.map(str::to_owned);
    }

    /// The queue that failed a message. `None` if that is one of several, and none of them is the job's.
    pub fn find(&self, job: &Job, [exchange, key]: &[Vec<u8>; 2], headers: Table<'_>) -> Result<Option<String>, Doubt> {
        let exchange = String::from_utf8_lossy(exchange);
        let key = String::from_utf8_lossy(key);
        // A retry or a replay comes through the queue's own exchange.
        if let Some(queue) = Names::owner_of_exchange(&exchange) {
            return Ok(Some(queue.to_owned()));
        }
        let keys: Vec<_> = [&*key].into_iter().chain(further_keys(headers)).collect();
        let Reach { mut queues, doubt } = self.follow(job, &exchange, &keys);
        let surely_reaches_named = doubt.is_none() && self.named.as_ref().is_some_and(|named| queues.contains(named));
        let why = match (doubt, queues.len()) {
            (Some(doubt), _) => doubt,
            (None, 0) => format!("'{exchange}' now sends that key to no queue"),
            (None, 1) => return Ok(queues.pop_first()),
            (None, _) if !surely_reaches_named => return Ok(None),
            (None, count) => format!("'{exchange}' sends that key to {count} queues, and any may have failed it"),
        };
        // `--force` is given for other reasons too, so by itself it claims nothing.
        if job.force && self.vouched_key.as_deref() == Some(&key) {
            return Ok(self.named.clone());
        }
        Err(Doubt { why, key: key.into_owned() })
    }

    /// Tells the operator how many stayed, and how to settle that.
    pub fn report(&self, job: &Job, Unowned { count, first }: Unowned) {
        let Some(Doubt { why, key }) = first else { return };
        let has_api = job.broker.management.reach(&self.cluster).is_ok();
        let note = format!(
            "warning: {} stayed, since the queue that failed each is not known. The first has the routing key '{key}', \
             and {why}. {}If you know that all with that key belong to '{}', run the command with --routing-key {} --force",
            messages(count),
            if has_api { "" } else { "With --management, damper follows the bindings. " },
            job.queue,
            shell_word(&key),
        );
        let mut last_note = self.last_note.lock();
        if *last_note != note {
            job.note(&note);
            *last_note = note;
        }
    }

    fn follow(&self, job: &Job, exchange: &str, keys: &[&str]) -> Reach {
        let management = &job.broker.management;
        let read = || management.routing(management.exchanges(&self.cluster), management.policies(&self.cluster));
        self.routing.lock().get_or_insert_with(read).follow(exchange, keys)
    }
}

/// The broker routes by those in the header `CC` too.
fn further_keys(headers: Table<'_>) -> impl Iterator<Item = &str> {
    let keys = headers.get("CC").and_then(Value::array).into_iter().flat_map(|keys| keys.values());
    keys.filter_map(|key| str::from_utf8(key.text()?).ok())
}
