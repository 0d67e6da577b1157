//! A scan of the failed queue that gives out only what matches, and keeps the rest.

use damper_policy::Time;

use super::filter::{Filter, Verdict};
use super::owners::Unowned;
use super::queue::FailedQueue;
use super::summary::Others;
use crate::actions::error::Result;
use crate::actions::message::body::MAX_UNPACKED_BYTES;
use crate::actions::scan::{Purpose, Scan, Source, Unacked};
use crate::actions::text::messages;
use crate::system::clock;

pub struct Walk<'a, 'b> {
    pub scan: &'a mut Scan<'b>,
    failed: &'a FailedQueue,
    filter: &'a Filter,
    start: Time,
    matched: u64,
    others: u64,
    too_large: u64,
    unowned: Unowned,
}

/// Runs `work` on the messages that match, and then says how many belong to others.
pub fn walk<T>(
    failed: &FailedQueue,
    filter: &Filter,
    purpose: Purpose,
    work: impl FnOnce(&mut Walk) -> Result<T>,
) -> Result<(T, Others)> {
    let FailedQueue { job, names, .. } = failed;
    Scan::run(Source { job, names, queue: &names.failed, purpose }, |scan| {
        let unowned = Unowned::default();
        let mut walk = Walk { scan, failed, filter, start: clock::now(), matched: 0, others: 0, too_large: 0, unowned };
        let result = work(&mut walk)?;
        if let Some(owners) = &failed.owners {
            owners.report(job, walk.unowned);
        }
        if walk.too_large > 0 {
            let (count, mib) = (messages(walk.too_large), MAX_UNPACKED_BYTES >> 20);
            job.note(format!("warning: of {count}, only the first {mib} MiB were unpacked and searched"));
        }
        Ok((result, Others { count: walk.others, complete: walk.matched < filter.limit() }))
    })
}

impl Walk<'_, '_> {
    pub fn matched(&self) -> u64 {
        self.matched
    }

    /// The next match. As `Scan::next`.
    pub fn next(&mut self, wanted: u64) -> Result<Option<Unacked>> {
        while let left @ 1.. = self.filter.limit() - self.matched {
            // Once a message has been passed over, the limit no longer says how many more are needed.
            let wanted = if self.scan.count().seen > self.matched { wanted } else { wanted.min(left) };
            let Some(unacked) = self.scan.next(wanted)? else { break };
            let (parked, doubt) = self.failed.read_with_doubt(&unacked.message);
            match self.failed.covers(&parked).then(|| self.filter.judge(&parked, self.start)) {
                None => {
                    self.others += 1;
                    self.unowned.add(doubt);
                }
                Some(Verdict::NoMatch) => {}
                Some(Verdict::TooLarge) => self.too_large += 1,
                Some(Verdict::Match) => {
                    self.matched += 1;
                    return Ok(Some(unacked));
                }
            }
            self.scan.keep(unacked);
        }
        Ok(None)
    }
}
