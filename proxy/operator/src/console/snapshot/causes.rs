//! The causes by which a snapshot's messages are grouped.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::actions::failed::summary::{Key, UNKNOWN};
use crate::actions::message::exception::masked;
use crate::actions::message::parked::Parked;

/// Past this many, they are told apart only by reason and diagnosis.
const MAX_CAUSES: usize = 200;
/// No entry has it.
const ABSENT: u16 = u16::MAX;

#[derive(Default)]
pub struct Causes {
    numbers: BTreeMap<Key, u16>,
    /// Each with a name that is the same in every console, for links.
    all: Vec<(Key, String)>,
}

impl Causes {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn number_of(&mut self, parked: &Parked<'_>) -> u16 {
        let mut key = Key { consumer: String::new(), ..Key::of(parked) };
        // A key that holds an order's number would make each message its own cause.
        key.routing_key = key
            .routing_key
            .split('.')
            .map(|word| if word.len() > 2 { masked(word) } else { word.to_owned() })
            .collect::<Vec<_>>()
            .join(".");
        if self.all.len() >= MAX_CAUSES && !self.numbers.contains_key(&key) {
            key = key.lumped();
        }
        *self.numbers.entry(key).or_insert_with_key(|key| {
            let name = format!("{:016x}", xxh3_64(parts(key).join("\0").as_bytes()));
            self.all.push((key.clone(), name));
            self.all.len() as u16 - 1
        })
    }

    /// `None` stands for all. A name that is not known matches nothing.
    pub fn find(&self, name: &str) -> Option<u16> {
        if name.is_empty() {
            return None;
        }
        let position = self.all.iter().position(|(_, known)| known == name);
        Some(position.map_or(ABSENT, |position| position as u16))
    }

    pub fn describe(&self, number: u16) -> String {
        let parts = self.all.get(usize::from(number)).into_iter().flat_map(|(key, _)| parts(key));
        parts.filter(|part| *part != UNKNOWN).collect::<Vec<_>>().join(", ")
    }

    pub fn to_json(&self, number: usize) -> Value {
        let (key, name) = &self.all[number];
        let [queue, reason, diagnosis, routing_key, exception] =
            parts(key).map(|part| (part != UNKNOWN).then_some(part));
        json!({ "name": name, "queue": queue, "reason": reason, "diagnosis": diagnosis, "routing_key": routing_key, "exception": exception })
    }
}

fn parts(key: &Key) -> [&str; 5] {
    [&key.queue, key.reason, key.diagnosis, &key.routing_key, &key.exception]
}
