//! How other tasks reach a session's.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::task::Waker;

use damper_engine::mover::SessionId;
use damper_engine::mover::request::Reply;

pub type Mailboxes = RefCell<HashMap<SessionId, Rc<Mailbox>>>;

pub struct Mailbox {
    waker: Waker,
    replies: RefCell<Vec<Reply>>,
    /// For the drain: the client has gone, and the broker has not yet taken all that it published.
    pub has_unsent_publishes: Cell<bool>,
}

impl Mailbox {
    pub fn new(waker: Waker) -> Self {
        Self { waker, replies: RefCell::default(), has_unsent_publishes: Cell::new(false) }
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// The first reply wakes the session, which then collects all that have come.
    pub fn post(&self, reply: Reply) {
        let mut replies = self.replies.borrow_mut();
        if replies.is_empty() {
            self.wake();
        }
        replies.push(reply);
    }

    #[inline]
    pub fn collect(&self) -> Vec<Reply> {
        self.replies.take()
    }
}
