//! The search of a snapshot for one text, a little at a time, so that pages stay quick.

use std::time::{Duration, Instant};

use damper_codec::Message;
use memchr::memmem::Finder;

use crate::actions::error::Result;
use crate::actions::message::parked::Parked;

const SLICE: Duration = Duration::from_millis(150);
/// So that two tabs do not undo each other's.
const MAX_TEXTS: usize = 4;

/// Each text, with a verdict on each message so far. The one that was used last is last.
#[derive(Default)]
pub struct Search(Vec<(String, Vec<bool>)>);

impl Search {
    pub fn advance(&mut self, text: &str, total: usize, read: impl Fn(usize) -> Result<Message>) -> Result {
        if text.is_empty() {
            return Ok(());
        }
        let known = self.0.iter().position(|(its, _)| its == text).map(|at| self.0.remove(at));
        let (text, mut verdicts) = known.unwrap_or_else(|| (text.to_owned(), Vec::new()));
        let start = Instant::now();
        let lowered = text.to_ascii_lowercase();
        let finder = Finder::new(&lowered);
        while verdicts.len() < total && start.elapsed() < SLICE {
            verdicts.push(has_text(&read(verdicts.len())?, &finder));
        }
        self.0.drain(..self.0.len().saturating_sub(MAX_TEXTS - 1));
        self.0.push((text, verdicts));
        Ok(())
    }

    pub fn left(&self, text: &str, total: usize) -> usize {
        if text.is_empty() { 0 } else { total - self.known(text).len() }
    }

    pub fn verdicts<'a>(&'a self, text: &str) -> impl Fn(usize) -> bool + use<'a> {
        let is_empty = text.is_empty();
        let known = self.known(text);
        move |index| is_empty || known.get(index) == Some(&true)
    }

    fn known(&self, text: &str) -> &[bool] {
        self.0.iter().find(|(its, _)| its == text).map_or(&[], |(_, verdicts)| verdicts)
    }
}

/// In its id, its routing key, the text of a header or its body.
fn has_text(message: &Message, finder: &Finder<'_>) -> bool {
    let parked = Parked::read(message, b"");
    let header = message.header();
    let has = |text: &[u8]| finder.find(&text.to_ascii_lowercase()).is_some();
    let headers = header.headers().fields().filter(|field| !field.key.starts_with(b"x-damper-"));
    let texts = headers.filter_map(|field| field.value.text()).chain(parked.id()).chain([parked.routing_key()]);
    texts.into_iter().any(has) || has(&parked.unpacked_body().bytes)
}
