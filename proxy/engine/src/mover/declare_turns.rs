//! Hands the sidecar's turns to create a queue to one side connection's workers, first come first served.

use std::rc::Rc;

use damper_policy::Time;

use super::line::Line;
use crate::shared::Shared;

#[derive(Default, PartialEq, Eq)]
enum Turn {
    #[default]
    NotOurs,
    OfferedTo(Rc<str>),
    InUse,
}

pub struct DeclareTurns {
    shared: Rc<Shared>,
    line: Line,
    turn: Turn,
}

impl DeclareTurns {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, line: Line::default(), turn: Turn::NotOurs }
    }

    pub fn wait_for_turn(&mut self, key: &str) {
        self.line.join(key);
    }

    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    /// Offers the turn to the first in line, or says when to try again. Call `withdraw_offer` afterwards.
    pub fn offer(&mut self, now: Time) -> Result<Rc<str>, Time> {
        if self.line.is_empty() || self.turn == Turn::InUse {
            return Err(Time::NEVER);
        }
        // No two sidecars' clocks agree to the microsecond, and a simulated run stays repeatable.
        let random = &mut fastrand::Rng::with_seed((now - Time::EPOCH).as_micros() as u64);
        self.shared.declare_pace.borrow_mut().ask(random, now)?;
        let key = self.line.take_first().ok_or(Time::NEVER)?;
        self.turn = Turn::OfferedTo(key.clone());
        Ok(key)
    }

    pub fn is_offered_to(&self, key: &str) -> bool {
        matches!(&self.turn, Turn::OfferedTo(offered) if **offered == *key)
    }

    /// Unless it was taken up.
    pub fn withdraw_offer(&mut self, now: Time) {
        if let Turn::OfferedTo(_) = self.turn {
            self.turn = Turn::NotOurs;
            self.shared.declare_pace.borrow_mut().give_back(now);
        }
    }

    pub fn begin_declare(&mut self) {
        self.turn = Turn::InUse;
    }

    pub fn is_declaring(&self) -> bool {
        self.turn == Turn::InUse
    }

    pub fn end_declare(&mut self, now: Time) {
        if std::mem::take(&mut self.turn) == Turn::InUse {
            self.shared.declare_pace.borrow_mut().finished(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mover::fixtures::{at, shared};

    fn await_offer(turns: &mut DeclareTurns, now: Time) -> Result<Rc<str>, Time> {
        turns.offer(now).or_else(|again_at| turns.offer(again_at.min(at(59))))
    }

    #[test]
    fn two_side_connections_never_declare_at_once() {
        let shared = shared();
        let mut first = DeclareTurns::new(shared.clone());
        let mut second = DeclareTurns::new(shared);
        ["a", "b", "a"].into_iter().for_each(|key| first.wait_for_turn(key));
        second.wait_for_turn("c");
        assert_eq!(await_offer(&mut first, at(0)).as_deref(), Ok("a"));
        first.begin_declare();
        first.withdraw_offer(at(1));
        assert!(await_offer(&mut first, at(1)).is_err() && await_offer(&mut second, at(1)).is_err());
        first.end_declare(at(2));
        assert_eq!((await_offer(&mut second, at(2)).as_deref(), first.waiting()), (Ok("c"), 1));
    }
}
