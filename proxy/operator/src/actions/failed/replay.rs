//! `replay`: moves parked messages back to their queue, with a fresh count.

use std::str::FromStr;
use std::time::{Duration, Instant};

use damper_host::clock;
use damper_policy::Time;

use super::destinations::{Destinations, connect};
use super::filter::Filter;
use super::look::{list, summarize};
use super::queue::FailedQueue;
use super::summary::{Others, Summary};
use super::walk::{Walk, walk};
use crate::actions::caller::Update;
use crate::actions::error::Result;
use crate::actions::receipts::Recorder;
use crate::actions::scan::{Purpose, Scan};
use crate::actions::text::messages;

/// At a low rate, take only this many seconds' worth at a time: the broker limits how long a message is held.
const HOLD_SECONDS: f64 = 60.0;
/// After a stall, the pace makes up for at most this much.
const MAX_CATCH_UP: Duration = Duration::from_millis(100);

/// Messages a second.
#[derive(Clone, Copy)]
pub struct Rate(f64);

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.strip_suffix("/s").unwrap_or(text).parse().ok().filter(|rate| (0.01..=1e9).contains(rate));
        rate.map(Self).ok_or("give messages a second, from 0.01 up, such as 50")
    }
}

#[derive(Default)]
pub struct Replayed {
    pub moved: u64,
    start: Time,
    /// In the failed queue at the start.
    total: u64,
    /// Eight bytes for each message, and only for a watch.
    fingerprints: Option<Vec<u64>>,
    unsendable: u64,
    why_unsendable: String,
}

/// What was parked since the replay began.
#[derive(Default)]
pub struct Watched {
    pub again: u64,
    pub not_replayed: u64,
}

pub fn dry_run(failed: &FailedQueue, filter: &Filter) -> Result<Summary> {
    connect(failed).and_then(|_| list(failed, filter))
}

/// The inner error ended a replay that had begun. `Replayed::watch` needs `for_watch`.
pub fn replay(
    failed: &FailedQueue,
    filter: &Filter,
    rate: Option<Rate>,
    for_watch: bool,
) -> Result<(Replayed, Result<Others>)> {
    failed.require_certainty()?;
    let destinations = Destinations::open(failed)?;
    let replayed = Replayed { start: clock::now(), fingerprints: for_watch.then(Vec::new), ..Replayed::default() };
    let mut replay = Replay { failed, destinations, recorder: failed.begin_receipt("replay", filter), replayed };
    let outcome = walk(failed, filter, Purpose::Remove, |walk| {
        replay.replayed.total = walk.scan.count().total;
        let sent = replay.send_all(walk, rate);
        replay.confirm(walk.scan).and(sent)
    });
    let Replay { recorder, replayed, .. } = replay;
    recorder.finish(replayed.moved, &outcome.as_ref().map_err(Clone::clone).and_then(|_| replayed.check_all_sent()));
    Ok((replayed, outcome.map(|((), others)| others).map_err(|it| format!("{it}\nThe rest are still parked."))))
}

impl Replayed {
    /// An error if some that matched could not be sent.
    pub fn check_all_sent(&self) -> Result {
        match self.unsendable {
            0 => Ok(()),
            count => Err(format!("{} stayed parked: {}", messages(count), self.why_unsendable)),
        }
    }

    /// Waits for `span`, and then looks at the failed queue again.
    pub fn watch(&mut self, failed: &FailedQueue, span: Duration) -> Result<Watched> {
        failed.job.caller.tell(Update::Watching(span));
        failed.job.caller.sleep(span)?;
        let (fingerprints, mut watched) = (self.fingerprints.get_or_insert_default(), Watched::default());
        fingerprints.sort_unstable();
        summarize(failed, &Filter::default(), |parked, scan| {
            // Position tells where clocks differ, and time where older messages have expired.
            let replayed = fingerprints.binary_search(&parked.fingerprint()).is_ok();
            let stands_last = scan.count().seen > self.total - self.moved;
            if stands_last || parked.failed_at() > Some(self.start) {
                *if replayed { &mut watched.again } else { &mut watched.not_replayed } += 1;
            }
        })?;
        Ok(watched)
    }
}

struct Replay<'a> {
    failed: &'a FailedQueue,
    destinations: Destinations<'a>,
    recorder: Recorder<'a>,
    replayed: Replayed,
}

impl Replay<'_> {
    fn confirm(&mut self, scan: &mut Scan<'_>) -> Result {
        let confirms = self.destinations.confirm();
        confirms.accepted.iter().for_each(|unacked| self.failed.note_removed(&unacked.message, &mut self.recorder));
        scan.settle(confirms, &mut self.replayed.moved)
    }

    fn send_all(&mut self, walk: &mut Walk, rate: Option<Rate>) -> Result {
        let failed = self.failed;
        let interval = rate.map_or(Duration::ZERO, |Rate(rate)| Duration::from_secs_f64(1.0 / rate));
        let wanted = rate.map_or(u64::MAX, |Rate(rate)| (rate * HOLD_SECONDS) as u64);
        let mut due = Instant::now();
        while let Some(unacked) = walk.next(wanted)? {
            if due > Instant::now() {
                let waited = self.confirm(walk.scan);
                if let Err(problem) = waited.and_then(|()| failed.job.caller.sleep(due - Instant::now())) {
                    walk.scan.keep(unacked);
                    return Err(problem);
                }
            }
            due = (due + interval).max(Instant::now().checked_sub(MAX_CATCH_UP).unwrap_or(due));
            let Replayed { fingerprints, unsendable, why_unsendable, .. } = &mut self.replayed;
            let fingerprint = fingerprints.as_ref().map(|_| failed.read(&unacked.message).fingerprint());
            match self.destinations.send(unacked) {
                Ok(is_full) => {
                    fingerprints.iter_mut().for_each(|all| all.extend(fingerprint));
                    if is_full {
                        self.confirm(walk.scan)?;
                    }
                }
                Err((unacked, problem)) => {
                    (*unsendable, *why_unsendable) = (*unsendable + 1, problem);
                    walk.scan.keep(unacked);
                }
            }
        }
        Ok(())
    }
}
