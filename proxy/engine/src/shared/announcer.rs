//! News that one connection has for others, so that none of them has to poll for it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::task::Waker;

#[derive(Default)]
pub struct Listener {
    has_news: Cell<bool>,
    waker: OnceCell<Waker>,
}

impl Listener {
    pub fn set_waker(&self, waker: &Waker) {
        self.waker.get_or_init(|| waker.clone());
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.get()
    }

    pub fn clear(&self) {
        self.has_news.set(false);
    }
}

/// Keeps at most one entry for each connection.
#[derive(Default)]
pub struct Announcer(RefCell<BTreeMap<usize, Weak<Listener>>>);

impl Announcer {
    /// For the next announcement only.
    pub fn subscribe(&self, listener: &Rc<Listener>) {
        self.0.borrow_mut().entry(Rc::as_ptr(listener).addr()).or_insert_with(|| Rc::downgrade(listener));
    }

    pub fn announce(&self) {
        for listener in std::mem::take(&mut *self.0.borrow_mut()).values().filter_map(Weak::upgrade) {
            listener.has_news.set(true);
            if let Some(waker) = listener.waker.get() {
                waker.wake_by_ref();
            }
        }
    }

    pub fn forget_departed(&self) {
        self.0.borrow_mut().retain(|_, listener| listener.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_lasts_for_one_announcement() {
        let announcer = Announcer::default();
        let listener = Rc::default();
        announcer.subscribe(&listener);
        announcer.announce();
        assert!(listener.has_news());
        listener.clear();
        announcer.announce();
        assert!(!listener.has_news());
    }
}
