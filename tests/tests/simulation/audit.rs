//! The promises. The broker and the apps report what they see, and each report is checked as it comes.

use std::time::Duration;

use damper_policy::{Mode, Retry, Time};

use crate::scenario::{MAX_SIDECARS, Nature, Scenario};

pub type Id = u32;
/// Names one connection of an app. The broker reads it from the connection's name.
pub type Stream = u32;

#[derive(Default)]
pub struct Record {
    pub nature: Nature,
    /// Handlings that failed, and those of them that a cancel, a refused transaction or a hold past the cap excuses.
    pub failures: u32,
    excused: u32,
    failed_at: [Vec<Time>; MAX_SIDECARS],
    successes: u32,
    /// Copies that would survive a restart of the broker.
    copies: u32,
    most_copies: u32,
    parked: u32,
    /// An operator deleted a queue that held it.
    deleted: bool,
    publish: Option<Publish>,
    /// What a worker published before it acked this message.
    result: Option<Id>,
}

#[derive(Clone, Copy, Default)]
struct Publish {
    stream: Stream,
    /// Nothing will tell the app if it does not arrive.
    accepted: bool,
    rolled_back: bool,
    arrived: bool,
    confirmed: bool,
}

#[derive(Default)]
struct StreamRecord {
    last_arrived: Id,
    severed: bool,
}

/// What has been done to the run so far. Each kind earns the allowances that the manual states.
#[derive(Default)]
pub struct Faults {
    pub any: u32,
    pub app_deaths: u32,
    pub sidecar_restarts: u32,
    /// The broker requeues before damper hears of one, so a copy in flight becomes a duplicate.
    pub channel_errors: u32,
    /// Damper's ack of an original waits for the app's commit, which then never comes.
    pub deaths_in_transactions: u32,
}

impl Faults {
    fn may_duplicate(&self) -> bool {
        self.any + self.channel_errors + self.deaths_in_transactions > 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub calls: u64,
    pub failures: u64,
    pub parked: u64,
    pub duplicates: u64,
    pub nacked_publishes: u64,
    pub refused_channels: u64,
}

pub struct Audit {
    pub violation: Option<String>,
    pub faults: Faults,
    pub totals: Totals,
    records: Vec<Record>,
    streams: Vec<StreamRecord>,
    retry: Retry,
    sidecars: u32,
    consumers: u32,
    counts_in_memory: bool,
    mixes_manners: bool,
    dead_letters: bool,
}

impl Audit {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            violation: None,
            faults: Faults::default(),
            totals: Totals::default(),
            records: vec![Record::default()],
            streams: vec![StreamRecord::default()],
            retry: scenario.rules.retry.clone(),
            sidecars: scenario.sidecars as u32,
            consumers: scenario.consumers().count() as u32,
            counts_in_memory: scenario.rules.retry.mode == Mode::Hold || scenario.has_small_body_budget(),
            mixes_manners: scenario.dead_letters() && scenario.requeues(),
            dead_letters: scenario.dead_letters(),
        }
    }

    pub fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    pub fn require(&mut self, holds: bool, id: Id, violation: &str) {
        if !holds {
            self.fail(format!("{violation}: #{id}"));
        }
    }

    pub fn record(&mut self, id: Id) -> &mut Record {
        &mut self.records[id as usize]
    }

    pub fn create(&mut self, nature: Nature) -> Id {
        self.records.push(Record { nature, ..Record::default() });
        self.records.len() as Id - 1
    }

    pub fn open_stream(&mut self) -> Stream {
        self.streams.push(StreamRecord::default());
        self.streams.len() as Stream - 1
    }

    /// What is in the sockets and in damper's buffer may be lost.
    pub fn sever(&mut self, stream: Stream) {
        self.streams[stream as usize].severed = true;
    }

    pub fn stored(&mut self, id: Id) {
        self.record(id).copies += 1;
    }

    /// The broker has let go of a copy, on an ack from `stream` or on a discard.
    pub fn removed(&mut self, id: Id, was_stored: bool, stream: Stream) {
        let record = self.record(id);
        record.copies -= u32::from(was_stored);
        let (is_safe, result) = (record.copies > 0 || record.successes > 0 || record.deleted, record.result);
        let is_apps_ack = record.copies == 0 && record.most_copies <= 1;
        self.require(is_safe, id, "lost: acked with no confirmed copy");
        let result = result.and_then(|result| self.record(result).publish).filter(|_| is_apps_ack);
        let overtakes = result.is_some_and(|result| result.stream == stream && result.accepted && !result.arrived);
        self.require(!overtakes, id, "an ack overtook an accepted publish");
    }

    pub fn deleted(&mut self, id: Id, was_stored: bool) {
        self.record(id).deleted = true;
        self.record(id).copies -= u32::from(was_stored);
    }

    pub fn parked(&mut self, id: Id) {
        self.totals.parked += 1;
        self.record(id).parked += 1;
        let failures = self.record(id).failures + self.faults.app_deaths;
        self.require(failures >= self.retry.max_attempts, id, "parked before it had used its attempts");
        self.count_ending(id);
    }

    /// An app behind `sidecar` calls its handler.
    pub fn handled(&mut self, id: Id, sidecar: usize, now: Time) {
        self.totals.calls += 1;
        let (is_faulty, max_backoff) = (self.faults.may_duplicate(), self.retry.max_backoff);
        let notes = if self.faults.channel_errors > 0 { self.consumers } else { 1 };
        let record = self.record(id);
        record.most_copies = record.most_copies.max(record.copies + record.successes);
        let (nature, charged) = (record.nature, record.failures.saturating_sub(record.excused));
        let lineages = if is_faulty { record.most_copies.max(1) } else { 1 };
        let since_failure =
            |back: u32| now - record.failed_at[sidecar].iter().rev().nth(back as usize).copied().unwrap_or_default();
        let (rested, is_its_turn) = (since_failure(0), since_failure(lineages * notes - 1) >= max_backoff);
        let is_paced = record.excused == 0 && charged > 0 && nature != Nature::Killer;
        if is_faulty && charged >= self.retry.max_attempts && is_its_turn {
            // What cannot be copied is shown once in each `max_backoff`, for each count that a sidecar keeps of it.
            self.record(id).excused += 1;
        } else {
            self.require(charged < self.cap(nature) * lineages, id, "delivered past the cap");
        }
        if is_paced && !is_faulty && !self.dead_letters && (self.sidecars == 1 || !self.counts_in_memory) {
            // Due times travel in whole milliseconds.
            let is_late_enough = rested + Duration::from_millis(1) >= self.retry.backoff / 2;
            self.require(is_late_enough, id, "retried before its backoff");
        }
    }

    fn cap(&self, nature: Nature) -> u32 {
        let (cap, faults) = (self.retry.max_attempts, &self.faults);
        // A first death in company charges nobody.
        let cap = cap + u32::from(nature == Nature::Killer);
        if self.counts_in_memory || faults.may_duplicate() || nature == Nature::Killer {
            // Each memory counts alone, and dead-lettering changes the fingerprint that it counts by.
            (cap * self.memories() + faults.any) * if self.mixes_manners { cap } else { 1 }
        } else {
            cap
        }
    }

    fn memories(&self) -> u32 {
        // After a channel error, a message can reach any consumer before its note is written.
        (if self.faults.channel_errors > 0 { self.consumers } else { self.sidecars }) + self.faults.sidecar_restarts
    }

    pub fn failed(&mut self, id: Id, sidecar: usize, now: Time) {
        self.totals.failures += 1;
        self.record(id).failures += 1;
        self.record(id).failed_at[sidecar].push(now);
    }

    /// A failure just before a cancel looks like a hand-back, and one in a refused transaction is undone.
    pub fn excuse(&mut self, id: Id) {
        let record = self.record(id);
        record.excused = record.failures.min(record.excused + 1);
    }

    pub fn succeeded(&mut self, id: Id, result: Option<Id>) {
        self.record(id).successes += 1;
        self.record(id).result = result;
        self.count_ending(id);
    }

    fn count_ending(&mut self, id: Id) {
        if self.record(id).successes + self.record(id).parked > 1 {
            self.totals.duplicates += 1;
            self.require(self.faults.may_duplicate(), id, "duplicated without a fault");
        }
    }

    pub fn published(&mut self, id: Id, stream: Stream, accepted: bool) {
        self.record(id).publish = Some(Publish { stream, accepted, ..Publish::default() });
    }

    pub fn rolled_back(&mut self, id: Id) {
        let publish = self.publish(id);
        publish.rolled_back = true;
        let arrived = publish.arrived;
        self.require(!arrived, id, "damper committed the app's open transaction");
    }

    pub fn arrived(&mut self, id: Id, is_transacted: bool) {
        let Publish { stream, arrived, rolled_back, .. } = *self.publish(id);
        self.publish(id).arrived = true;
        self.require(!arrived && !rolled_back, id, "a publish arrived twice, or after its rollback");
        if !is_transacted {
            let last = std::mem::replace(&mut self.streams[stream as usize].last_arrived, id);
            self.require(last < id, id, "publishes arrived out of order");
        }
    }

    pub fn confirmed(&mut self, id: Id) {
        self.publish(id).confirmed = true;
    }

    pub fn answered(&mut self, id: Id, is_ack: bool) {
        let is_true = if is_ack { self.publish(id).confirmed } else { self.faults.any > 0 };
        self.totals.nacked_publishes += u64::from(!is_ack);
        self.require(is_true, id, "a publish was acked that the broker had not confirmed, or nacked without a fault");
    }

    pub fn refused_channel(&mut self) {
        self.totals.refused_channels += 1;
        self.require(self.faults.any > 0, 0, "a channel was refused without a fault");
    }

    pub fn close_books(&mut self) {
        for id in 0..self.records.len() as Id {
            let Some(publish) = self.record(id).publish else { continue };
            let is_owed = publish.accepted && !self.streams[publish.stream as usize].severed;
            self.require(publish.arrived || !is_owed, id, "an accepted publish never arrived");
        }
    }

    fn publish(&mut self, id: Id) -> &mut Publish {
        self.record(id).publish.as_mut().unwrap()
    }
}
