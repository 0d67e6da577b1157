//! Workers that wait for something, in the order in which they came.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

/// Each worker is in it at most once, by its key.
#[derive(Default)]
pub struct Line {
    order: VecDeque<Rc<str>>,
    members: BTreeSet<Rc<str>>,
}

impl Line {
    /// One that waits already keeps its place.
    pub fn join(&mut self, key: &str) {
        if !self.members.contains(key) {
            let key = Rc::<str>::from(key);
            self.members.insert(key.clone());
            self.order.push_back(key);
        }
    }

    pub fn take_first(&mut self) -> Option<Rc<str>> {
        let key = self.order.pop_front()?;
        self.members.remove(&key);
        Some(key)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}
