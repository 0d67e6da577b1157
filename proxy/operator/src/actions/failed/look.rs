//! `list`, `show` and `export`, which leave every message parked.

use std::io::{self, BufWriter, Write};

use super::filter::Filter;
use super::queue::FailedQueue;
use super::summary::{Others, Summary, Tally};
use super::walk::walk;
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::{Job, Lifting};
use crate::actions::message::json;
use crate::actions::message::parked::Parked;
use crate::actions::message::shown::Shown;
use crate::actions::scan::{Purpose, Scan, require_safe_hand_back};

const EXPORT_BUFFER_BYTES: usize = 64 << 10;

pub fn list(failed: &FailedQueue, filter: &Filter) -> Result<Summary> {
    summarize(failed, filter, |_, _| {})
}

/// Shows `look` each message, until it fails.
pub fn each(failed: &FailedQueue, mut look: impl FnMut(&Parked<'_>) -> Result) -> Result<Others> {
    let looked = walk(failed, &Filter::default(), Purpose::Look, |walk| {
        while let Some(unacked) = walk.next(u64::MAX)? {
            let looked = look(&failed.read(&unacked.message));
            walk.scan.keep(unacked);
            looked?;
        }
        Ok(())
    });
    looked.map(|((), others)| others)
}

/// As `list`, and shows `look` each match.
pub(super) fn summarize(
    failed: &FailedQueue,
    filter: &Filter,
    mut look: impl FnMut(&Parked, &Scan),
) -> Result<Summary> {
    let mut tally = Tally::default();
    let ((), others) = walk(failed, filter, Purpose::Look, |walk| {
        while let Some(unacked) = walk.next(u64::MAX)? {
            let parked = failed.read(&unacked.message);
            tally.add(&parked);
            look(&parked, walk.scan);
            walk.scan.keep(unacked);
        }
        Ok(())
    })?;
    Ok(tally.summary(others))
}

/// The match after the first `skip`, or else how many there are.
pub fn show(failed: &FailedQueue, filter: &Filter, skip: u64) -> Result<(Result<Shown, u64>, Others)> {
    walk(failed, filter, Purpose::Look, |walk| {
        while let Some(unacked) = walk.next(1)? {
            let found = (walk.matched() > skip).then(|| failed.read(&unacked.message).into());
            walk.scan.keep(unacked);
            if let Some(shown) = found {
                return Ok(Ok(shown));
            }
        }
        Ok(Err(walk.matched()))
    })
}

/// Writes JSON Lines, and says how many. A write that stalls should give way to a cancel, since messages are held.
pub fn export(failed: &FailedQueue, filter: &Filter, out: impl Write) -> Result<(io::Result<u64>, Others)> {
    let mut out = BufWriter::with_capacity(EXPORT_BUFFER_BYTES, out);
    walk(failed, filter, Purpose::Look, |walk| {
        while let Some(unacked) = walk.next(u64::MAX)? {
            let written = out.write_all(json::to_line(&unacked.message).as_bytes());
            walk.scan.keep(unacked);
            if let Err(error) = written {
                return Ok(Err(error));
            }
        }
        Ok(out.flush().map(|()| walk.matched()))
    })
}

/// Lifts any delivery limit that stands in the way of a look at `queue`, and returns once that is in effect.
pub fn lift_limit(mut job: Job, queue: &str) -> Result {
    job.lifting = Lifting::Agreed;
    require_safe_hand_back(&job, &Client::connect(&job.broker)?, queue)
}
