//! The queue that a worker serves, and the settings that its work depends on.

use std::rc::Rc;
use std::time::Duration;

use damper_broker::stored::{Names, Route};
use damper_policy::{Mode, QueueRules};

use crate::shared::Queue;

pub struct Plan {
    /// For the shared failed queue, the queue that last parked there.
    pub queue: Rc<Queue>,
    pub is_shared: bool,
    pub mode: Mode,
    pub rules: Rc<QueueRules>,
    pub names: Rc<Names>,
    /// That of the queue.
    pub message_ttl: Option<Duration>,
}

impl Plan {
    pub fn of(queue: Rc<Queue>, is_shared: bool) -> Self {
        let (mode, rules, names) = match queue.own_names() {
            _ if is_shared => (Mode::Hold, Rc::default(), Rc::new(Names::shared())),
            Some(names) => (queue.mode(), queue.rules(), names),
            None => (Mode::Off, queue.rules(), Rc::new(Names::shared())),
        };
        let message_ttl = queue.message_ttl().filter(|_| !is_shared);
        Self { queue, is_shared, mode, rules, names, message_ttl }
    }

    pub fn key(&self) -> &str {
        key_of(&self.queue, self.is_shared)
    }

    /// By what is set and known now.
    pub fn successor(&self) -> Self {
        Self::of(self.queue.clone(), self.is_shared)
    }

    /// Whether what was declared under this plan is no use under the other. A switch between waiting and holding is no
    /// such change, since a queue near its length limit makes it often.
    pub fn needs_other_topology(&self, other: &Self) -> bool {
        self.mode.intervenes() != other.mode.intervenes() || self.rules != other.rules || self.names != other.names
    }

    /// Hold mode has no wait queue to pace a replay, so the search itself keeps to the budget.
    pub fn replay_route(&self) -> Route {
        if self.mode == Mode::Hold { Route::Back } else { Route::Wait }
    }
}

/// No queue has an empty name, so that is the key of the shared failed queue's worker.
pub fn key_of(queue: &Queue, is_shared: bool) -> &str {
    if is_shared { "" } else { &queue.name }
}
