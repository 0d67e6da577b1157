//! Who in this sidecar uses one queue: consumers, movers' workers, and messages that damper has set aside.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use damper_policy::Time;

/// Stands for a message that damper has taken out of its queue's sight, and has in memory. It counts until it is
/// dropped.
#[derive(Clone, Default)]
pub struct SetAside(Rc<()>);

#[derive(Default)]
pub(super) struct Usage {
    /// There can be one for each login and broker node.
    workers: Cell<u64>,
    /// Each message holds a clone of this.
    set_aside: SetAside,
    has_had_consumer: Cell<bool>,
    last_used_at: RefCell<Time>,
    is_idle: Cell<bool>,
}

impl Usage {
    pub fn new(now: Time) -> Self {
        Self { last_used_at: now.into(), ..Self::default() }
    }

    pub fn worker_began(&self) {
        self.workers.update(|count| count + 1);
    }

    pub fn worker_ended(&self) {
        self.workers.update(|count| count - 1);
    }

    pub fn has_worker(&self) -> bool {
        self.workers.get() > 0
    }

    pub fn set_aside(&self) -> SetAside {
        self.set_aside.clone()
    }

    pub fn count_set_aside(&self) -> u64 {
        let clones = Rc::strong_count(&self.set_aside.0) - 1;
        clones as u64
    }

    pub fn note_consumer(&self) {
        self.has_had_consumer.set(true);
    }

    pub fn has_had_consumer(&self) -> bool {
        self.has_had_consumer.get()
    }

    /// The queue becomes idle once nothing has used it for `idle_after`.
    pub fn review(&self, is_in_use: bool, idle_after: Duration, now: Time) {
        let mut last_used_at = self.last_used_at.borrow_mut();
        if is_in_use {
            *last_used_at = now;
        }
        self.is_idle.set(now - *last_used_at >= idle_after);
    }

    pub fn is_idle(&self) -> bool {
        self.is_idle.get()
    }
}
