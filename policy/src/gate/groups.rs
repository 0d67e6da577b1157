//! The retries of an app that fails batches go in groups. Other deliveries pass them.
//!
//! A group ends when the app settles the first of it. For a batch that is all of it, while an app that settles one by
//! one is never short of work, so a wrong guess costs nothing.

use std::collections::VecDeque;
use std::time::Duration;

use super::withheld::{Turn, Withheld, batch_patience, withdraw};
use crate::{Separation, Time};

pub struct Groups<K, T> {
    line: VecDeque<(K, T)>,
    /// The one that the app has now.
    group: Option<Group>,
    /// The app waits for a full batch, so until then it gets all.
    suspended_until: Time,
}

struct Group {
    began_at: Time,
    members: u32,
    /// The smallest that any member allows.
    size: u32,
}

impl<K: Copy + Eq, T: Withheld> Groups<K, T> {
    pub fn new() -> Self {
        Self { line: VecDeque::new(), group: None, suspended_until: Time::EPOCH }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn withhold(&mut self, owner: K, delivery: T) {
        self.line.push_back((owner, delivery));
    }

    pub fn in_line(&self) -> impl Iterator<Item = &(K, T)> {
        self.line.iter()
    }

    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        withdraw(&mut self.line, owner, leaves)
    }

    /// The app has settled a retry that it got at that time.
    pub fn settled(&mut self, shown_at: Time) {
        self.group.take_if(|group| shown_at >= group.began_at);
    }

    /// Call when the app holds nothing.
    pub fn end_group(&mut self) {
        self.group = None;
    }

    pub fn next_turn(&mut self, has_room: bool, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        let Some((_, next)) = self.line.front().filter(|(owner, _)| can_take(*owner)) else {
            return Turn::Wait(Time::NEVER);
        };
        let (size, patience) = match next.ask(|it| (it.separation(next.attempt()), it.rules().crash_window)) {
            Some((Separation::Group(size), crash_window)) if has_room && now >= self.suspended_until => {
                (size, batch_patience(crash_window))
            }
            _ => (u32::MAX, Duration::ZERO),
        };
        let group = self.group.get_or_insert(Group { began_at: now, members: 0, size });
        if size < u32::MAX && group.members >= group.size.min(size) {
            if now < group.began_at + patience {
                return Turn::Wait(group.began_at + patience);
            }
            self.suspended_until = now + patience.saturating_mul(2);
        }
        (group.members, group.size) = (group.members.saturating_add(1), group.size.min(size));
        let Some((owner, mut delivery)) = self.line.pop_front() else { return Turn::Wait(Time::NEVER) };
        delivery.attempt_mut().began_at = now;
        Turn::Show(owner, delivery)
    }
}
