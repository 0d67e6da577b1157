//! The retries of an app that fails batches go in groups. Other deliveries pass them.
//!
//! ```text
//! no group ── a retry comes ─▶ filling ── it has its size ─▶ full ── the app settles nothing ─▶ suspended
//!     ▲                           │                           │             for too long           │
//!     └──── the app settles one of it, or holds nothing ──────┴────────────────────────────────────┘
//! ```
//!
//! A group ends when the app settles the first of it. For a batch that is all of it, while an app that settles one by
//! one is never short of work, so a wrong guess costs nothing. An app that waits for a full batch would never settle a
//! small group, so grouping is then suspended for a while, and all retries go through.

use super::withheld::{Turn, Waiting, Withheld, batch_patience, separation_of, suspension_after};
use crate::{Separation, Time};

const ANY_SIZE: u32 = u32::MAX;

pub struct Groups<K, T> {
    line: Waiting<K, T>,
    /// The one that the app has now.
    group: Option<Group>,
    suspended_until: Time,
}

struct Group {
    began_at: Time,
    members: u32,
    /// The smallest size that any member allows.
    size: u32,
}

impl Group {
    /// Whether it has no place for a retry that allows groups of `size`.
    fn is_full_for(&self, size: u32) -> bool {
        size != ANY_SIZE && self.members >= self.size.min(size)
    }

    fn add_member(&mut self, size: u32) {
        self.members = self.members.saturating_add(1);
        self.size = self.size.min(size);
    }
}

impl<K: Copy + Eq, T: Withheld> Groups<K, T> {
    pub fn new() -> Self {
        Self { line: Waiting::new(), group: None, suspended_until: Time::EPOCH }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn withhold(&mut self, owner: K, delivery: T) {
        self.line.push(owner, delivery);
    }

    pub fn in_line(&self) -> impl Iterator<Item = &(K, T)> {
        self.line.iter()
    }

    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        self.line.withdraw(owner, leaves)
    }

    /// The app has settled a retry that it got at that time. One from an earlier group does not end this one.
    pub fn settled(&mut self, shown_at: Time) {
        if self.group.as_ref().is_some_and(|group| shown_at >= group.began_at) {
            self.end_group();
        }
    }

    pub fn end_group(&mut self) {
        self.group = None;
    }

    /// With no room for bodies, every retry goes through.
    pub fn next_turn(&mut self, has_room: bool, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        let Some((owner, next)) = self.line.first() else { return Turn::Wait(Time::NEVER) };
        if !can_take(owner) {
            return Turn::Wait(Time::NEVER);
        }
        let is_grouping = has_room && now >= self.suspended_until;
        let size = match separation_of(next) {
            Separation::Group(size) if is_grouping => size,
            _ => ANY_SIZE,
        };

        let group = self.group.get_or_insert(Group { began_at: now, members: 0, size });
        if group.is_full_for(size) {
            let patience = batch_patience(next);
            let patience_ends_at = group.began_at + patience;
            if now < patience_ends_at {
                return Turn::Wait(patience_ends_at);
            }
            self.suspended_until = now + suspension_after(patience);
        }
        group.add_member(size);
        self.line.show_first(now)
    }
}
