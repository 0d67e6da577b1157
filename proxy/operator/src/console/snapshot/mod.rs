//! A failed queue as one look found it. The messages are in a file, and memory holds 24 bytes for each.

mod causes;
mod entry;
mod page;
mod search;
mod spool;

use std::collections::HashMap;

use damper_codec::Message;
use damper_policy::Time;
use serde::Deserialize;
use serde_json::Value;

use self::causes::Causes;
use self::entry::Entry;
use self::search::Search;
use self::spool::Spool;
use crate::actions::error::Result;
use crate::actions::message::parked::Parked;

const MAX_MESSAGES: usize = 500_000;
const MAX_SPOOL_BYTES: u64 = 2 << 30;

/// What a page shows, and what an action on it takes.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub cause: String,
    pub search: String,
    pub message: String,
}

#[derive(Default)]
pub struct Snapshot {
    spool: Spool,
    entries: Vec<Entry>,
    causes: Causes,
    search: Search,
    /// Past the bounds, messages are only counted.
    omitted: u64,
}

impl Snapshot {
    pub fn add(&mut self, parked: &Parked<'_>) -> Result {
        if self.entries.len() >= MAX_MESSAGES || self.spool.len() >= MAX_SPOOL_BYTES {
            self.omitted += 1;
            return Ok(());
        }
        let failed_at = parked.failed_at().map_or(0, Time::as_millis) / 1000;
        self.entries.push(Entry {
            offset: self.spool.push(parked.message)?,
            identity: parked.identity(),
            failed_at: failed_at.try_into().unwrap_or(0),
            cause: self.causes.number_of(parked),
            is_gone: false,
        });
        Ok(())
    }

    /// Of exact duplicates, one goes for each time that it is named.
    pub fn remove(&mut self, identities: Vec<u64>) {
        if identities.is_empty() {
            return;
        }
        let mut to_remove = HashMap::<u64, usize>::new();
        for identity in identities {
            *to_remove.entry(identity).or_default() += 1;
        }
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_gone) {
            if let Some(count @ 1..) = to_remove.get_mut(&entry.identity) {
                *count -= 1;
                entry.is_gone = true;
            }
        }
    }

    /// A search goes on a little with each call. `read` reads a message as its queue does.
    pub fn page(&mut self, selection: &Selection, page: usize, read: &dyn Fn(&Message) -> Parked<'_>) -> Result<Value> {
        self.search_a_little(&selection.search)?;
        let found: Vec<_> = self.found(&selection.search).collect();
        let cause = self.causes.find(&selection.cause);
        let mut page = page::Page::new(&found, &self.causes, cause, page).to_json(&self.spool, read)?;
        page["omitted"] = self.omitted.into();
        page["all"] = self.found("").count().into();
        page["unsearched"] = self.search.left(&selection.search, self.entries.len()).into();
        Ok(page)
    }

    /// Their identities, and the selection in words.
    pub fn select(&mut self, Selection { cause, search, message }: &Selection) -> Result<(Vec<u64>, String)> {
        if !message.is_empty() {
            return Ok((vec![self.entry(message)?.identity], "one message".to_owned()));
        }
        while self.search.left(search, self.entries.len()) > 0 {
            self.search_a_little(search)?;
        }
        let number = self.causes.find(cause);
        let chosen = self.found(search).filter(|entry| number.is_none_or(|number| entry.cause == number));
        let identities = chosen.map(|entry| entry.identity).collect();
        let mut words = Vec::new();
        if let Some(number) = number {
            words.push(format!("cause: {}", self.causes.describe(number)));
        }
        if !search.is_empty() {
            words.push(format!("search: {search}"));
        }
        let description = if words.is_empty() { "all".to_owned() } else { words.join("; ") };
        Ok((identities, description))
    }

    /// With the number of its exact duplicates.
    pub fn message(&self, identity: &str) -> Result<(Message, usize)> {
        let entry = self.entry(identity)?;
        let duplicates = self.found("").filter(|other| other.identity == entry.identity).count() - 1;
        Ok((self.spool.read(entry.offset)?, duplicates))
    }

    fn entry(&self, identity: &str) -> Result<&Entry> {
        let identity = u64::from_str_radix(identity, 16).ok();
        let entry = self.found("").find(|entry| Some(entry.identity) == identity);
        entry.ok_or_else(|| "this message is not in the queue; it may have been replayed, edited or purged".to_owned())
    }

    fn search_a_little(&mut self, text: &str) -> Result {
        let Self { search, entries, spool, .. } = self;
        search.advance(text, entries.len(), |index| spool.read(entries[index].offset))
    }

    fn found(&self, search: &str) -> impl Iterator<Item = &Entry> {
        let is_found = self.search.verdicts(search);
        let entries = self.entries.iter().enumerate().filter(move |(index, entry)| !entry.is_gone && is_found(*index));
        entries.map(|(_, entry)| entry)
    }
}
