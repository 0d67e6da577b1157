//! What a session asks of its mover, and what the mover answers.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use damper_broker::stored::Envelope;

use crate::shared::{Body, Lease, Queue};

pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// The longest that a mover waits for a copy's confirm.
pub const LONGEST_COPY: Duration = Duration::from_secs(300);

/// Names a session to its mover.
pub type SessionId = u64;

pub enum Request {
    /// The app consumes or polls this queue. Each is followed by one `ConsumerEnded`.
    ConsumerBegan(Rc<Queue>),
    ConsumerEnded(Rc<Queue>),
    /// Park the message if its envelope has a diagnosis, and otherwise put it in the wait queue.
    Copy(Box<CopyOrder>),
    /// The broker has purged or deleted this queue for the app.
    Purge(Rc<Queue>),
    Delete(Rc<Queue>),
    /// The app has deleted this queue, so remove what is beside it and empty.
    TidyUp(Rc<Queue>),
    /// A failure is held, so ask whether there is a pause.
    Holding(Rc<Queue>),
    /// Count its wait queue, and leave the answer in its state.
    CountWaiting(Rc<Queue>),
    /// Deliver what a client that has gone had published. Only for a mover that has that client's own login.
    Publish(Vec<BufferedPublishes>),
    /// Find out whether the broker is in an alarm, and tell its `Node`.
    Probe,
    UpdateSecret(Vec<u8>),
}

pub struct CopyOrder {
    pub ticket: Ticket,
    pub queue: Rc<Queue>,
    pub body: Rc<Body>,
    pub envelope: Envelope,
    /// The session drops its end when it gives the original back, and the copy is then not made.
    pub awaited: Weak<()>,
}

/// Whole publishes of one channel as the client framed them, and the declares and binds among them.
pub struct BufferedPublishes {
    pub frames: Vec<u8>,
    pub publishes: u32,
    /// A publish names direct reply-to, which the broker allows only on a channel that consumes it.
    pub wants_replies: bool,
    /// Its share of the publish buffer.
    pub lease: Lease,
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
pub type SharedUserId = Rc<RefCell<Vec<u8>>>;
