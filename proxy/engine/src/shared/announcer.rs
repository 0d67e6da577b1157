//! News that one connection has for others, so that none of them has to poll for it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Listener {
    has_news: AtomicBool,
    waker: OnceLock<Waker>,
}

impl Listener {
    pub fn set_waker(&self, waker: &Waker) {
        self.waker.get_or_init(|| waker.clone());
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    pub fn clear(&self) {
        self.has_news.store(false, Relaxed);
    }
}

/// Keeps at most one entry for each connection.
#[derive(Default)]
pub struct Announcer(Mutex<BTreeMap<usize, Weak<Listener>>>);

impl Announcer {
    /// For the next announcement only.
    pub fn subscribe(&self, listener: &Arc<Listener>) {
        self.0.lock().entry(Arc::as_ptr(listener).addr()).or_insert_with(|| Arc::downgrade(listener));
    }

    pub fn announce(&self) {
        for listener in std::mem::take(&mut *self.0.lock()).values().filter_map(Weak::upgrade) {
            listener.has_news.store(true, Relaxed);
            if let Some(waker) = listener.waker.get() {
                waker.wake_by_ref();
            }
        }
    }

    pub fn forget_departed(&self) {
        self.0.lock().retain(|_, listener| listener.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_lasts_for_one_announcement() {
        let announcer = Announcer::default();
        let listener = Arc::default();
        announcer.subscribe(&listener);
        announcer.announce();
        assert!(listener.has_news());
        listener.clear();
        announcer.announce();
        assert!(!listener.has_news());
    }
}
