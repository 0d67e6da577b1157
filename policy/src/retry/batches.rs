//! Whether an app fails its messages in batches. If so, a failure says little about each, and retries go in ever
//! smaller groups.

use std::time::Duration;

use crate::Time;

/// Settlements that follow each other within this are one stroke.
const STROKE_GAP: Duration = Duration::from_millis(10);
/// With this many more messages settled singly than failed in bursts, a burst is only a fast consumer's.
const SINGLY_TO_DOUBT: u8 = 3;
const MOST_SINGLY: u8 = 16;
/// No prefetch is larger.
const LARGEST_BATCH: u32 = u16::MAX as u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stroke {
    /// One message was settled by itself, while the app held others that came with it.
    Single,
    /// So many single rejects have followed each other. A fast consumer looks the same.
    Burst(u32),
    /// One reject covered so many.
    Multiple(u32),
}

/// One ack or reject from the app.
#[derive(Clone, Copy)]
pub struct Settlement {
    pub is_failure: bool,
    pub count: u32,
    /// Of the newest message that it covers, and of the oldest that the app still holds.
    pub delivered_at: Time,
    pub next_delivered_at: Option<Time>,
}

/// Finds the strokes in one channel's settlements.
#[derive(Default)]
pub struct Strokes {
    is_failure: bool,
    count: u32,
    began_at: Time,
    last_at: Time,
    left_others: bool,
}

impl Strokes {
    #[inline]
    pub fn settled(&mut self, settlement: Settlement, now: Time) -> Option<Stroke> {
        let Settlement { is_failure, count, delivered_at, next_delivered_at } = settlement;
        let goes_on =
            is_failure == self.is_failure && now - self.last_at <= STROKE_GAP && delivered_at <= self.began_at;
        let was_single = !goes_on && self.count == 1 && self.left_others;
        if !goes_on {
            (self.is_failure, self.count, self.began_at) = (is_failure, 0, now);
            self.left_others = next_delivered_at.is_some_and(|next| next <= delivered_at + STROKE_GAP);
        }
        (self.count, self.last_at) = (self.count.saturating_add(count), now);
        match (is_failure, count, self.count) {
            (true, 2.., _) => Some(Stroke::Multiple(count)),
            (true, _, 2..) => Some(Stroke::Burst(self.count)),
            _ => was_single.then_some(Stroke::Single),
        }
    }
}

/// What one queue's strokes have shown.
#[derive(Default)]
pub struct Batches {
    largest: u32,
    singly: u8,
    /// One reject has covered several, and no long run of single settlements has followed.
    is_certain: bool,
    /// Retries that have succeeded since the last batch failed.
    successes: u32,
    /// Since when the app has had a retry, and has settled nothing.
    unsettled_since: Option<Time>,
}

impl Batches {
    pub fn saw(&mut self, stroke: Stroke) {
        let (Stroke::Burst(size) | Stroke::Multiple(size)) = stroke else {
            self.singly = (self.singly + 1).min(MOST_SINGLY);
            return self.is_certain &= self.singly < MOST_SINGLY;
        };
        let is_multiple = matches!(stroke, Stroke::Multiple(_));
        self.is_certain |= is_multiple;
        (self.singly, self.successes) = (if is_multiple { 0 } else { self.singly.saturating_sub(1) }, 0);
        self.learn(size);
    }

    /// A copy says that another sidecar has seen batches of this size.
    pub fn learn(&mut self, size: u32) {
        self.largest = self.largest.max(size).min(LARGEST_BATCH);
    }

    pub(super) fn retry_arrived(&mut self, now: Time) {
        self.unsettled_since.get_or_insert(now);
    }

    #[inline]
    pub(super) fn app_settled(&mut self) {
        self.unsettled_since = None;
    }

    /// Whether the app seems to wait for a full batch, because it has had a retry for `patience` and settled nothing.
    pub(super) fn is_app_filling_one(&self, patience: Duration, now: Time) -> bool {
        self.size().is_some() && self.unsettled_since.is_some_and(|since| now - since >= patience)
    }

    pub(super) fn retry_succeeded(&mut self) {
        self.successes = self.successes.saturating_add(1);
    }

    /// `None` unless the app seems to fail batches.
    pub fn size(&self) -> Option<u32> {
        (self.largest > 1 && (self.is_certain || self.singly < SINGLY_TO_DOUBT)).then_some(self.largest)
    }

    /// How many retries may go together with a message that has `spare` attempts before its last, of `cap` in all.
    pub(super) fn group_size(&self, spare: u32, cap: u32) -> Option<u32> {
        let size = self.size()?;
        // So long a run shows that the batches failed in an outage, and groups would only slow the recovery.
        let is_recovery = spare > 0 && self.successes >= size * 2;
        let share = f64::from(spare) / f64::from(cap.max(2) - 1);
        (!is_recovery).then(|| f64::from(size).powf(share).round() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The app got all of them at once, and settles one after each gap. `x` fails.
    fn size_after(outcomes: &str, gap_millis: u64) -> Option<u32> {
        let (mut strokes, mut batches, at) = (Strokes::default(), Batches::default(), Time::from_millis(1000));
        for (index, outcome) in (1..).zip(outcomes.chars()) {
            let next_delivered_at = (index < outcomes.len() as u64).then_some(at);
            let settlement = Settlement { is_failure: outcome == 'x', count: 1, delivered_at: at, next_delivered_at };
            let stroke = strokes.settled(settlement, at + Duration::from_millis(index * gap_millis));
            stroke.into_iter().for_each(|stroke| batches.saw(stroke));
        }
        batches.size()
    }

    #[test]
    fn a_burst_is_a_batch_unless_the_app_also_settles_singly() {
        assert_eq!(size_after("xxxxx.....", 1), Some(5));
        assert_eq!(size_after("xxxxx", 20), None);
        assert_eq!(size_after("xx..x..x..x..", 1), None);
    }

    #[test]
    fn one_multiple_nack_is_forgotten_in_an_app_that_settles_singly() {
        let mut batches = Batches::default();
        batches.saw(Stroke::Multiple(2));
        let sizes = [(); 16].map(|()| (batches.saw(Stroke::Single), batches.size()).1);
        assert_eq!(sizes[14..], [Some(2), None]);
    }

    #[test]
    fn groups_shrink_to_one_and_only_that_outlasts_a_recovery() {
        let mut batches = Batches::default();
        batches.saw(Stroke::Multiple(50));
        assert_eq!([3, 2, 1, 0].map(|spare| batches.group_size(spare, 5)), [19, 7, 3, 1].map(Some));
        (0..100).for_each(|_| batches.retry_succeeded());
        assert_eq!([3, 0].map(|spare| batches.group_size(spare, 5)), [None, Some(1)]);
    }
}
