//! A scan of the failed queue that gives out only what matches, and keeps the rest.

use damper_host::clock;
use damper_policy::Time;

use super::filter::{Filter, Verdict};
use super::owners::Unowned;
use super::queue::FailedQueue;
use super::summary::Others;
use super::unfinished_edit::{self, Originals};
use crate::actions::error::Result;
use crate::actions::message::body::MAX_UNPACKED_BYTES;
use crate::actions::scan::{Purpose, Scan, Source, Unacked};
use crate::actions::text::messages;

pub struct Walk<'a, 'b> {
    pub scan: &'a mut Scan<'b>,
    failed: &'a FailedQueue,
    filter: &'a Filter,
    left_out: Originals,
    start: Time,
    matched: u64,
    others: u64,
    too_large: u64,
    unowned: Unowned,
}

/// Runs `work` once on the messages that match, and then says how many belong to others. The original of an edit that
/// was cut off is never among them.
pub fn walk<T>(
    failed: &FailedQueue,
    filter: &Filter,
    purpose: Purpose,
    mut work: impl FnMut(&mut Walk) -> Result<T>,
) -> Result<(T, Others)> {
    let FailedQueue { job, names, .. } = failed;
    let source = Source { job, names, queue: &names.failed, purpose };
    let mut run = |scan: &mut Scan<'_>, left_out| {
        let start = clock::now();
        let unowned = Unowned::default();
        let mut walk = Walk { scan, failed, filter, left_out, start, matched: 0, others: 0, too_large: 0, unowned };
        let result = work(&mut walk)?;
        Ok((result, walk.finish()))
    };
    // The flag is sought under the scan's lock, since an edit may be killed while this waits for that.
    let unless_flagged = Scan::run(source, |scan| {
        if scan.count().total > 0 && unfinished_edit::has_editing_flag(scan.client(), source)? {
            return Ok(None);
        }
        run(scan, Originals::new()).map(Some)
    })?;
    if let Some(done) = unless_flagged {
        return Ok(done);
    }
    if purpose != Purpose::Look {
        unfinished_edit::finish_any_edit(job, names)?;
        return Scan::run(source, |scan| run(scan, Originals::new()));
    }
    let originals = unfinished_edit::find_originals(job, names)?;
    if !originals.is_empty() {
        job.note(
            "warning: an edit was cut off. The mended message is shown, and the original is left out. The next replay, \
             edit or purge removes that.",
        );
    }
    Scan::run(source, |scan| run(scan, originals))
}

impl Walk<'_, '_> {
    pub fn matched(&self) -> u64 {
        self.matched
    }

    /// The next match. As `Scan::next`.
    pub fn next(&mut self, wanted: u64) -> Result<Option<Unacked>> {
        while self.matched < self.filter.limit() {
            // Once a message has been passed over, the limit no longer says how many more are needed.
            let has_passed_over_any = self.scan.count().seen > self.matched;
            let left = self.filter.limit() - self.matched;
            let wanted = if has_passed_over_any { wanted } else { wanted.min(left) };
            let Some(unacked) = self.scan.next(wanted)? else { break };
            if self.count(&unacked) == Verdict::Match {
                return Ok(Some(unacked));
            }
            self.scan.keep(unacked);
        }
        Ok(None)
    }

    /// Judges one message, and counts it for the report at the end.
    fn count(&mut self, unacked: &Unacked) -> Verdict {
        let (parked, doubt) = self.failed.read_with_doubt(&unacked.message);
        // An identity is a hash of the whole message, so it is worked out only where it can matter.
        if !self.left_out.is_empty() && self.left_out.contains(&parked.identity()) {
            return Verdict::NoMatch;
        }
        if !self.failed.covers(&parked) {
            self.others += 1;
            self.unowned.add(doubt);
            return Verdict::NoMatch;
        }
        let verdict = self.filter.judge(&parked, self.start);
        match verdict {
            Verdict::Match => self.matched += 1,
            Verdict::TooLarge => self.too_large += 1,
            Verdict::NoMatch => {}
        }
        verdict
    }

    fn finish(self) -> Others {
        if let Some(owners) = &self.failed.owners {
            owners.report(&self.failed.job, self.unowned);
        }
        if self.too_large > 0 {
            let count = messages(self.too_large);
            let mib = MAX_UNPACKED_BYTES >> 20;
            self.failed.job.note(format!("warning: of {count}, only the first {mib} MiB were unpacked and searched"));
        }
        Others { count: self.others, complete: self.matched < self.filter.limit() }
    }
}
