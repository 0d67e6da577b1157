//! Each busy queue's acks and rejects in the last two minutes. A queue itself remembers only ten seconds.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use damper_engine::shared::Queue;
use damper_policy::{Health, Time};

const SECONDS: u64 = 120;
/// How far back a sample looks. More than the time between samples, and within what `Health` keeps.
const RECENT_SECONDS: u64 = 5;
/// About 2 KiB each. Half are kept for queues that have failures.
const MAX_CHARTS: usize = 1000;

/// The second's number since the epoch, its successes and its failures. Oldest first, and none that is all zero.
type Chart = VecDeque<(u64, u32, u32)>;

#[derive(Default)]
pub struct Charts(HashMap<(String, String), Chart>);

fn last_whole(seconds: u64, now: Time) -> std::ops::Range<u64> {
    let current = now.as_millis() / 1000;
    current.saturating_sub(seconds)..current
}

fn recent(health: &Health, now: Time) -> impl Iterator<Item = (u64, u32, u32)> {
    let seconds = last_whole(RECENT_SECONDS, now).map(|second| (second, health.outcomes_in(second)));
    seconds.filter(|(_, outcomes)| *outcomes != (0, 0)).map(|(second, (acks, rejects))| (second, acks, rejects))
}

/// Acks and rejects a second.
pub fn rates(health: &Health, now: Time) -> (f64, f64) {
    let add = |(acks, rejects): (f64, f64), (_, more, worse)| (acks + f64::from(more), rejects + f64::from(worse));
    let (acks, rejects) = recent(health, now).fold((0.0, 0.0), add);
    (acks / RECENT_SECONDS as f64, rejects / RECENT_SECONDS as f64)
}

impl Charts {
    pub fn sample(&mut self, queues: &[Rc<Queue>], now: Time) {
        let oldest = last_whole(SECONDS, now).start;
        self.0.retain(|_, chart| {
            chart.drain(..chart.partition_point(|(second, ..)| *second < oldest));
            !chart.is_empty()
        });
        for queue in queues {
            let seconds: Vec<_> = recent(queue.retries().health(), now).collect();
            let Some(&(first, ..)) = seconds.first() else { continue };
            let room = if seconds.iter().any(|(.., rejects)| *rejects > 0) { MAX_CHARTS } else { MAX_CHARTS / 2 };
            let key = (queue.vhost.clone(), queue.name.clone());
            if self.0.len() < room || self.0.contains_key(&key) {
                let chart = self.0.entry(key).or_default();
                chart.truncate(chart.partition_point(|(second, ..)| *second < first));
                chart.extend(seconds);
            }
        }
    }

    /// Acks and rejects in each second, oldest first. Both are empty for a queue without a chart.
    pub fn of(&self, queue: &Queue, now: Time) -> (Vec<u32>, Vec<u32>) {
        let Some(chart) = self.0.get(&(queue.vhost.clone(), queue.name.clone())) else { return Default::default() };
        let outcomes = |second| {
            let place = chart.binary_search_by_key(&second, |(second, ..)| *second);
            place.map_or((0, 0), |place| (chart[place].1, chart[place].2))
        };
        last_whole(SECONDS, now).map(outcomes).unzip()
    }
}

#[cfg(test)]
mod tests {
    use damper_engine::Settings;
    use damper_engine::shared::Shared;
    use damper_policy::Event;

    use super::*;

    fn at(second: u64) -> Time {
        Time::from_millis((1000 + second) * 1000)
    }

    #[test]
    fn overlapping_samples_count_each_second_once_until_it_is_too_old() {
        let shared = Shared::new(&Settings::default());
        let mut charts = Charts::default();
        let queue = shared.queue("/", "q", at(0)).unwrap();
        for second in 0..30 {
            (0..2).for_each(|_| queue.pretend(Event::Acked, at(second)));
            charts.sample(&shared.queues(), at(second + 1));
        }
        assert_eq!(charts.of(&queue, at(30)).0, [vec![0; 90], vec![2; 30]].concat());
        assert_eq!(rates(queue.retries().health(), at(30)), (2.0, 0.0));
        charts.sample(&shared.queues(), at(150));
        assert!(charts.0.is_empty());
    }

    #[test]
    fn a_failing_queue_gets_a_chart_among_thousands_of_busy_ones() {
        let shared = Shared::new(&Settings::default());
        let mut charts = Charts::default();
        for number in 0..3000 {
            shared.queue("/", &number.to_string(), at(0)).unwrap().pretend(Event::Acked, at(0));
        }
        let failing = shared.queue("/", "z", at(0)).unwrap();
        failing.pretend(Event::Rejected, at(0));
        charts.sample(&shared.queues(), at(1));
        assert_eq!((charts.0.len(), charts.of(&failing, at(1)).1.last()), (MAX_CHARTS / 2 + 1, Some(&1)));
    }
}
