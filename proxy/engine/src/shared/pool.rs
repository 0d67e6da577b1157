//! Process-wide budgets. What is taken from one goes back when its lease is dropped.

use std::cell::Cell;
use std::rc::Rc;

use damper_codec::Message;

/// A message in memory, and its share of a budget.
#[derive(Debug)]
pub struct Body {
    pub message: Message,
    pub lease: Lease,
}

#[derive(Debug)]
pub struct Pool {
    used: Cell<u64>,
    pub limit: u64,
}

impl Pool {
    pub fn new(limit: u64) -> Rc<Self> {
        Rc::new(Self { used: Cell::new(0), limit })
    }

    pub fn used(&self) -> u64 {
        self.used.get()
    }

    pub fn is_spent(&self) -> bool {
        self.used() >= self.limit
    }

    /// Takes `amount` if the total then stays within `ceiling`.
    pub fn lease_within(self: &Rc<Self>, amount: u64, ceiling: u64) -> Option<Lease> {
        (self.used().saturating_add(amount) <= ceiling).then(|| self.lease(amount))
    }

    /// Takes `amount` even past the limit. The caller then stops reading until it has given some back.
    pub fn lease(self: &Rc<Self>, amount: u64) -> Lease {
        self.used.update(|used| used + amount);
        Lease { pool: self.clone(), amount }
    }
}

#[derive(Debug)]
pub struct Lease {
    pool: Rc<Pool>,
    amount: u64,
}

impl Lease {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    pub fn resize(&mut self, amount: u64) {
        self.pool.used.update(|used| used - self.amount + amount);
        self.amount = amount;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}
