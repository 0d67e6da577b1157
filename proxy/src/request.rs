//! What a session asks of its mover, and what the mover answers.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::shared::{Body, Queue};
use crate::stored::Envelope;

pub enum Request {
    /// The app consumes or polls this queue. Each is followed by one `Leave`.
    Attend(Arc<Queue>),
    Leave(Arc<Queue>),
    /// Park the message if its envelope has a diagnosis, and otherwise put it in the wait queue.
    Copy(Box<CopyOrder>),
    /// The broker has purged or deleted this queue for the app.
    Purge(Arc<Queue>),
    Delete(Arc<Queue>),
    /// Find out whether the broker is in an alarm, and tell its `Node`.
    Probe,
    UpdateSecret(Vec<u8>),
}

pub struct CopyOrder {
    pub ticket: Ticket,
    pub queue: Arc<Queue>,
    pub body: Arc<Body>,
    pub envelope: Envelope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub channel: u16,
    /// Unique in its session, so that an answer cannot reach a later channel of the same number.
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// The broker has confirmed the copy and not returned it.
    Stored(Ticket),
    NotStored(Ticket),
    Probed,
}

/// The user that a side connection publishes as. The mover may have to learn it from the broker.
pub type Signer = Arc<RwLock<Vec<u8>>>;
