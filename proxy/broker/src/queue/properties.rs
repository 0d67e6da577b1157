//! What the app and the broker have shown about a queue.

use std::time::Duration;

use damper_codec::Declare;

use super::arguments::Arguments;
use super::facts::QueueFacts;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueProperties {
    /// It may be gone at any moment, so it gets no queues beside it.
    pub temporary: bool,
    pub consumer_timeout: Option<Duration>,
    /// The broker has cancelled a consumer whose oldest delivery was this old. It was a timeout if that comes back.
    pub cancelled_after: Option<Duration>,
}

/// What a declare of the app's says, if the broker accepts it.
pub struct Declared {
    pub temporary: bool,
    pub arguments: Arguments,
}

/// All that a declare can change, so that it can be put back if the broker refuses the declare.
pub struct Knowledge {
    pub(super) properties: QueueProperties,
    pub(super) facts: QueueFacts,
}

impl Declared {
    pub fn new(declare: &Declare<'_>) -> Self {
        let expires = declare.arguments.get("x-expires").is_some();
        Self {
            temporary: declare.exclusive || declare.auto_delete || declare.queue.is_empty() || expires,
            arguments: Arguments::of_declare(declare.arguments),
        }
    }
}
