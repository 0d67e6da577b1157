//! The bytes on their way to the broker, in the client's order, with fences that hold back what follows them.
//!
//! ```text
//! socket ◀─ ready ◀─ fence │ segment ◀─ fence │ segment ◀─ the client's next frame
//! ```

use std::collections::VecDeque;

use damper_broker::amqp::outbox::Outbox;
use damper_codec::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// A publish would get the connection blocked. Acks wait behind it, since they may vouch for it.
    Alarm,
    /// The broker has not yet closed the last channel of this number.
    Reopen(u16),
}

/// Tells one alarm's fence from the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AlarmFence(u32);

#[derive(Default)]
pub struct BrokerOutbox {
    ready: Outbox,
    /// What is unsent of a frame that the socket has taken in part.
    frame_rest: usize,
    fenced: VecDeque<Segment>,
    /// The bytes in all segments but the last, which still grows.
    sealed_bytes: usize,
    behind_alarm: bool,
    last_alarm_fence: AlarmFence,
}

/// A fence, and the frames between it and the next.
struct Segment {
    /// It is `None` once lifted. The segment then waits only for those before it.
    fence: Option<Fence>,
    bytes: Vec<u8>,
}

impl BrokerOutbox {
    /// Where the client's next frame goes.
    #[inline]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        match self.fenced.back_mut() {
            Some(segment) => &mut segment.bytes,
            None => self.ready.tail(),
        }
    }

    /// For frames that have no place in the client's order, such as heartbeats.
    pub fn ahead_of_fences(&mut self) -> &mut Vec<u8> {
        self.ready.tail()
    }

    /// Puts frames last among those that do not wait for the alarm's end.
    #[cold]
    pub fn put_before_alarm(&mut self, frames: &[u8]) {
        match self.alarm_position() {
            None => self.tail().extend_from_slice(frames),
            Some(0) => self.ready.tail().extend_from_slice(frames),
            Some(at) => {
                self.fenced[at - 1].bytes.extend_from_slice(frames);
                self.sealed_bytes += frames.len();
            }
        }
    }

    /// Holds back all that is added from now on. An alarm needs only one fence.
    pub fn fence(&mut self, fence: Fence) {
        if fence == Fence::Alarm {
            if self.behind_alarm {
                return;
            }
            self.behind_alarm = true;
            self.last_alarm_fence.0 = self.last_alarm_fence.0.wrapping_add(1);
        }
        self.sealed_bytes += self.last_segment_bytes();
        self.fenced.push_back(Segment { fence: Some(fence), bytes: Vec::new() });
    }

    /// Lifts the oldest such fence.
    pub fn lift(&mut self, fence: Fence) {
        if fence == Fence::Alarm {
            self.behind_alarm = false;
        }
        if let Some(segment) = self.fenced.iter_mut().find(|segment| segment.fence == Some(fence)) {
            segment.fence = None;
        }
        while let Some(Segment { fence: None, bytes }) = self.fenced.front() {
            self.ready.tail().extend_from_slice(bytes);
            self.sealed_bytes = self.sealed_bytes.saturating_sub(bytes.len());
            self.fenced.pop_front();
        }
    }

    pub fn is_behind_alarm(&self) -> bool {
        self.behind_alarm
    }

    /// The alarm's fence that stands now, if any.
    #[inline]
    pub fn alarm_fence(&self) -> Option<AlarmFence> {
        self.behind_alarm.then_some(self.last_alarm_fence)
    }

    pub fn fences(&self) -> usize {
        self.fenced.len()
    }

    pub fn unsent(&self) -> &[u8] {
        self.ready.unsent()
    }

    /// The socket has taken `count` bytes. `sent` gets the whole frames that begin among them.
    #[inline]
    pub fn advance(&mut self, count: usize, sent: impl FnOnce(&[u8])) {
        let unsent = self.ready.unsent();
        // This becomes the end of the last frame that the socket has begun. If it took all, there is no need to search.
        let mut end = if count == unsent.len() { count } else { self.frame_rest };
        while end < count
            && let Some(frame) = Frame::all(&unsent[end..]).next()
        {
            end += frame.bytes.len();
        }
        sent(&unsent[self.frame_rest..end]);
        self.frame_rest = end.saturating_sub(count);
        self.ready.advance(count);
    }

    /// All bytes that the broker's socket has not taken.
    pub fn backlog(&self) -> usize {
        self.unsent().len() + self.sealed_bytes + self.last_segment_bytes()
    }

    pub fn frames_behind_alarm(&self) -> impl Iterator<Item = Frame<'_>> {
        let first = self.alarm_position().unwrap_or(self.fenced.len());
        self.fenced.range(first..).flat_map(|segment| Frame::all(&segment.bytes))
    }

    /// Takes the alarm's fence away, and with it all that is behind it.
    pub fn take_behind_alarm(&mut self) -> Vec<Vec<u8>> {
        let taken = self.fenced.split_off(self.alarm_position().unwrap_or(self.fenced.len()));
        self.behind_alarm = false;
        self.sealed_bytes = self.fenced.iter().rev().skip(1).map(|segment| segment.bytes.len()).sum();
        taken.into_iter().map(|segment| segment.bytes).collect()
    }

    /// Takes the frames that the socket has not begun. Nothing more may be sent on it.
    pub fn take_all(&mut self) -> Vec<Vec<u8>> {
        let frames = self.take_unbegun();
        *self = Self::default();
        frames
    }

    /// The same, but the frame that it has begun is finished, so that a goodbye can follow.
    pub fn take_unbegun(&mut self) -> Vec<Vec<u8>> {
        let Self { ready, frame_rest, fenced, .. } = std::mem::take(self);
        let (begun, unbegun) = ready.unsent().split_at(frame_rest);
        self.ready.tail().extend_from_slice(begun);
        self.frame_rest = frame_rest;
        let mut taken = vec![unbegun.to_vec()];
        taken.extend(fenced.into_iter().map(|segment| segment.bytes));
        taken
    }

    #[inline]
    fn last_segment_bytes(&self) -> usize {
        self.fenced.back().map_or(0, |segment| segment.bytes.len())
    }

    fn alarm_position(&self) -> Option<usize> {
        self.fenced.iter().position(|segment| segment.fence == Some(Fence::Alarm))
    }
}
