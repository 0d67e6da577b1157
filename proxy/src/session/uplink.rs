//! The bytes on their way to the broker, in the client's order, with fences that hold back what follows them.

use std::collections::VecDeque;

use crate::outbox::Outbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// A publish would get the connection blocked. Acks wait behind it, since they may vouch for it.
    Alarm,
    /// The broker has not yet closed the last channel of this number.
    Reopen(u16),
}

#[derive(Default)]
pub struct Uplink {
    ready: Outbox,
    /// A lifted fence is `None`, and waits for those before it.
    fenced: VecDeque<(Option<Fence>, Vec<u8>)>,
    /// In all but the last of `fenced`, which still grows.
    sealed_bytes: usize,
    behind_alarm: bool,
}

impl Uplink {
    #[inline]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        match self.fenced.back_mut() {
            Some((_, bytes)) => bytes,
            None => self.ready.tail(),
        }
    }

    /// For frames that have no place in the client's order, such as heartbeats.
    pub fn ahead_of_fences(&mut self) -> &mut Vec<u8> {
        self.ready.tail()
    }

    pub fn fence(&mut self, fence: Fence) {
        if fence == Fence::Alarm && std::mem::replace(&mut self.behind_alarm, true) {
            return;
        }
        self.sealed_bytes += self.fenced.back().map_or(0, |(_, bytes)| bytes.len());
        self.fenced.push_back((Some(fence), Vec::new()));
    }

    pub fn lift(&mut self, fence: Fence) {
        self.behind_alarm &= fence != Fence::Alarm;
        if let Some((standing, _)) = self.fenced.iter_mut().find(|(standing, _)| *standing == Some(fence)) {
            *standing = None;
        }
        while let Some((None, bytes)) = self.fenced.front() {
            self.ready.tail().extend_from_slice(bytes);
            self.sealed_bytes = self.sealed_bytes.saturating_sub(bytes.len());
            self.fenced.pop_front();
        }
    }

    pub fn is_behind_alarm(&self) -> bool {
        self.behind_alarm
    }

    pub fn fences(&self) -> usize {
        self.fenced.len()
    }

    pub fn unsent(&self) -> &[u8] {
        self.ready.unsent()
    }

    pub fn advance(&mut self, count: usize) {
        self.ready.advance(count);
    }

    /// All bytes that the broker's socket has not taken.
    pub fn backlog(&self) -> usize {
        self.unsent().len() + self.sealed_bytes + self.fenced.back().map_or(0, |(_, bytes)| bytes.len())
    }
}
