//! How other tasks reach a session's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use damper_engine::mover::SessionId;
use damper_engine::mover::request::Reply;
use dashmap::DashMap;
use parking_lot::Mutex;

pub type Mailboxes = DashMap<SessionId, Arc<Mailbox>>;

pub struct Mailbox {
    waker: Waker,
    has_replies: AtomicBool,
    replies: Mutex<Vec<Reply>>,
    /// For the drain: the client has gone, and the broker has not yet taken all that it published.
    pub has_unsent_publishes: AtomicBool,
}

impl Mailbox {
    pub fn new(waker: Waker) -> Self {
        Self { waker, has_replies: false.into(), replies: Mutex::default(), has_unsent_publishes: false.into() }
    }

    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    pub fn post(&self, reply: Reply) {
        self.replies.lock().push(reply);
        if !self.has_replies.swap(true, Relaxed) {
            self.wake();
        }
    }

    #[inline]
    pub fn collect(&self) -> Vec<Reply> {
        if !self.has_replies.load(Relaxed) {
            return Vec::new();
        }
        self.has_replies.store(false, Relaxed);
        std::mem::take(&mut self.replies.lock())
    }
}
