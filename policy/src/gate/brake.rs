//! First deliveries that wait while their whole queue is in an outage. They fill the prefetch, so the broker keeps
//! the rest.

use std::collections::VecDeque;

use super::withheld::{Turn, Withheld, withdraw};
use crate::Time;

/// A delivery waits for at most this part of the time that it may be held, since it may yet fail and be held.
const SHARE_OF_LONGEST_HOLD: u32 = 6;

pub struct Brake<K, T> {
    /// One for each queue. None is empty.
    lines: Vec<VecDeque<(K, T)>>,
    waiting: usize,
}

impl<K: Copy + Eq, T: Withheld> Brake<K, T> {
    pub fn new() -> Self {
        Self { lines: Vec::new(), waiting: 0 }
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn withhold(&mut self, owner: K, delivery: T) {
        self.waiting += 1;
        match self.lines.iter_mut().find(|line| line.front().is_some_and(|(_, it)| it.is_of_same_queue(&delivery))) {
            Some(line) => line.push_back((owner, delivery)),
            None => self.lines.push([(owner, delivery)].into()),
        }
    }

    pub fn in_line(&self) -> impl Iterator<Item = &(K, T)> {
        self.lines.iter().flatten()
    }

    pub fn withdraw(&mut self, owner: K, leaves: impl Fn(&T) -> bool) -> Vec<T> {
        let gone: Vec<_> = self.lines.iter_mut().flat_map(|line| withdraw(line, owner, &leaves)).collect();
        self.lines.retain(|line| !line.is_empty());
        self.waiting -= gone.len();
        gone
    }

    /// With no room for bodies the brake lets go.
    pub fn next_turn(&mut self, has_room: bool, can_take: impl Fn(K) -> bool, now: Time) -> Turn<K, T> {
        let mut again_at = Time::NEVER;
        let may_go = |line: &VecDeque<(K, T)>| {
            let Some((_, next)) = line.front().filter(|(owner, _)| can_take(*owner)) else { return false };
            if !has_room || now - next.attempt().began_at >= next.longest_hold() / SHARE_OF_LONGEST_HOLD {
                return true;
            }
            let paid = next.ask(|engine| engine.pass_brake(now)).unwrap_or(Ok(()));
            paid.inspect_err(|at| again_at = again_at.min(*at)).is_ok()
        };
        let next = self.lines.iter().position(may_go).and_then(|at| self.lines[at].pop_front());
        let Some((owner, mut delivery)) = next else { return Turn::Wait(again_at) };
        self.lines.retain(|line| !line.is_empty());
        (self.waiting, delivery.attempt_mut().began_at) = (self.waiting - 1, now);
        Turn::Show(owner, delivery)
    }
}
