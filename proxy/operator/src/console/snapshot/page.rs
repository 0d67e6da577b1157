//! One page of a snapshot: its causes on a common timeline, and some of its messages.

use damper_codec::Message;
use serde_json::{Value, json};

use super::causes::Causes;
use super::entry::Entry;
use super::spool::Spool;
use crate::actions::error::Result;
use crate::actions::message::parked::Parked;

const MESSAGES_A_PAGE: usize = 25;
const BUCKETS: usize = 60;
const PREVIEW_BYTES: usize = 200;

pub struct Page<'a> {
    causes: &'a Causes,
    /// By cause.
    tallies: Vec<Tally>,
    from: u32,
    bucket_seconds: u32,
    selected: usize,
    number: usize,
    shown: Vec<&'a Entry>,
}

#[derive(Clone)]
struct Tally {
    count: u64,
    first_and_last: Option<(u32, u32)>,
    buckets: [u32; BUCKETS],
}

impl<'a> Page<'a> {
    /// Pages count from 1, and one past the end is the last.
    pub fn new(found: &[&'a Entry], causes: &'a Causes, cause: Option<u16>, number: usize) -> Self {
        let times = || found.iter().map(|entry| entry.failed_at).filter(|at| *at > 0);
        let from = times().min().unwrap_or(0);
        let to = times().max().unwrap_or(0);
        let bucket_seconds = (to - from) / BUCKETS as u32 + 1;
        let mut tallies = vec![Tally { count: 0, first_and_last: None, buckets: [0; BUCKETS] }; causes.len()];
        for &&Entry { failed_at: at, cause, .. } in found {
            let tally = &mut tallies[usize::from(cause)];
            tally.count += 1;
            if at > 0 {
                tally.buckets[((at - from) / bucket_seconds) as usize] += 1;
                let (first, last) = tally.first_and_last.unwrap_or((at, at));
                tally.first_and_last = Some((first.min(at), last.max(at)));
            }
        }
        let chosen = || found.iter().copied().filter(|entry| cause.is_none_or(|cause| entry.cause == cause));
        let selected = chosen().count();
        let number = number.min(selected.div_ceil(MESSAGES_A_PAGE)).max(1);
        let shown = chosen().skip((number - 1) * MESSAGES_A_PAGE).take(MESSAGES_A_PAGE).collect();
        Self { causes, tallies, from, bucket_seconds, selected, number, shown }
    }

    pub fn to_json(&self, spool: &Spool, read: &dyn Fn(&Message) -> Parked<'_>) -> Result<Value> {
        let mut tallies: Vec<_> = self.tallies.iter().enumerate().filter(|(_, tally)| tally.count > 0).collect();
        tallies.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.count));
        let causes = tallies.into_iter().map(|(number, Tally { count, first_and_last, buckets })| {
            json!({ "cause": self.causes.to_json(number), "count": count, "span": first_and_last, "buckets": &buckets[..] })
        });
        let messages = self.shown.iter().map(|entry| Ok(summary(entry, &read(&spool.read(entry.offset)?))));
        Ok(json!({
            "causes": Vec::from_iter(causes), "from": self.from, "bucket_seconds": self.bucket_seconds,
            "selected": self.selected, "page": self.number, "pages": self.selected.div_ceil(MESSAGES_A_PAGE).max(1),
            "messages": messages.collect::<Result<Vec<_>>>()?,
        }))
    }
}

fn summary(entry: &Entry, parked: &Parked<'_>) -> Value {
    let body = parked.unpacked_body().bytes;
    let start = &body[..body.len().min(PREVIEW_BYTES)];
    // The preview may end in the middle of a character, which is an error with no length.
    let is_text = !str::from_utf8(start).is_err_and(|error| error.error_len().is_some());
    json!({
        "identity": format!("{:016x}", entry.identity),
        "id": parked.id().map(String::from_utf8_lossy),
        "failed_at": (entry.failed_at > 0).then_some(entry.failed_at),
        "routing_key": String::from_utf8_lossy(parked.routing_key()),
        "source": parked.dead_letter.as_ref().and_then(|letter| letter.queue.as_ref()),
        "bytes": body.len(),
        "preview": is_text.then(|| String::from_utf8_lossy(start)),
    })
}
