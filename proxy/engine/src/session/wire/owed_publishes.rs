//! Takes the publishes of a client that has gone out of its connection's bytes, for another connection to deliver.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use damper_codec::{Frame, Header, Kind, Method, Property};
use damper_policy::Time;

use crate::mover::request::{BufferedPublishes, DIRECT_REPLY_TO};
use crate::shared::Pool;

/// The broker says that it is blocked just after it has stopped reading, so what was written this recently may be unread.
pub(super) const IN_DOUBT_FOR: Duration = Duration::from_millis(100);
/// Each consuming connection may keep this much, so it is no more than its slack.
const MAX_IN_DOUBT_BYTES: usize = 256 << 10;
/// That many bytes cannot hold this many publishes, so older runs are never asked for.
const MAX_SENT_RUNS: usize = 8192;
/// A parcel that is in flight when its connection fails is sent again, so this bounds the duplicates.
const PARCEL_BYTES: usize = 256 << 10;
/// A parcel counts for this much more than its frames, so that the buffer also bounds many tiny ones.
const PARCEL_OVERHEAD_BYTES: u64 = 128;

#[derive(Default)]
pub struct OwedPublishes {
    /// The connection's last publishes, newest last.
    runs: VecDeque<Run>,
    /// Whole frames that the broker may not have read, and when they were written.
    in_doubt: VecDeque<(Time, Vec<u8>)>,
    in_doubt_bytes: usize,
}

/// Consecutive publishes that are all owed to the broker, or all not.
struct Run {
    is_owed: bool,
    count: u64,
}

impl OwedPublishes {
    /// Call for each publish that is forwarded. It is not owed if a commit or a confirm speaks for it.
    #[inline]
    pub fn published(&mut self, is_owed: bool) {
        match self.runs.back_mut() {
            Some(run) if run.is_owed == is_owed => run.count += 1,
            _ => self.runs.push_back(Run { is_owed, count: 1 }),
        }
    }

    /// The socket has taken all that was published.
    #[inline]
    pub fn all_sent(&mut self) {
        if self.runs.len() > MAX_SENT_RUNS {
            self.runs.drain(..self.runs.len() - MAX_SENT_RUNS);
        }
    }

    /// Keeps frames that have gone to the socket. The oldest make way where there is no room.
    pub fn remember(&mut self, mut frames: &[u8], now: Time) {
        while self.in_doubt_bytes + frames.len() > MAX_IN_DOUBT_BYTES {
            if self.has_in_doubt() {
                self.forget_oldest();
            } else {
                let first_frame_bytes = Frame::all(frames).next().map_or(frames.len(), |frame| frame.bytes.len());
                frames = &frames[first_frame_bytes..];
            }
        }
        if !frames.is_empty() {
            self.in_doubt_bytes += frames.len();
            self.in_doubt.push_back((now, frames.to_vec()));
        }
    }

    #[inline]
    pub fn has_in_doubt(&self) -> bool {
        !self.in_doubt.is_empty()
    }

    /// Forgets what a broker that is reading has had the time to read.
    #[inline]
    pub fn forget_read(&mut self, now: Time) {
        while self.in_doubt.front().is_some_and(|(written_at, _)| now - *written_at >= IN_DOUBT_FOR) {
            self.forget_oldest();
        }
    }

    #[inline]
    pub fn forget_all(&mut self) {
        while self.has_in_doubt() {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, frames)) = self.in_doubt.pop_front() {
            self.in_doubt_bytes -= frames.len();
        }
        // This gives back the memory of a burst, and leaves room to grow.
        self.in_doubt.shrink_to(self.in_doubt.len() * 4);
    }

    pub fn take_in_doubt(&mut self) -> impl Iterator<Item = Vec<u8>> + use<> {
        self.in_doubt_bytes = 0;
        std::mem::take(&mut self.in_doubt).into_iter().map(|(_, frames)| frames)
    }

    /// `segments` end with the last publish that no earlier call has taken.
    ///
    /// A parcel holds one call, or one channel's run of publishes to one exchange. What ended with the client's
    /// connection can make the broker refuse one, and that must cost no other.
    pub fn pack(&mut self, segments: Vec<Vec<u8>>, pool: &Rc<Pool>) -> Vec<BufferedPublishes> {
        let methods = segments.iter().flat_map(|bytes| Frame::all(bytes)).filter_map(Frame::method);
        let publishes = methods.filter(|method| matches!(method, Method::Publish { .. })).count();
        let mut packer = Packer::default();
        for _ in 0..publishes {
            packer.owed.push(self.pop_publish());
        }
        for segment in segments {
            for frame in Frame::all(&segment) {
                packer.take(frame);
            }
        }
        packer.drafts.into_iter().filter_map(|draft| draft.into_parcel(pool)).collect()
    }

    /// Takes the newest publish off the runs, and returns whether it is owed.
    fn pop_publish(&mut self) -> bool {
        let Some(run) = self.runs.back_mut() else { return false };
        let is_owed = run.is_owed;
        run.count -= 1;
        if run.count == 0 {
            self.runs.pop_back();
        }
        is_owed
    }
}

/// Sorts a connection's frames into parcels.
#[derive(Default)]
struct Packer {
    /// Whether each publish that is still to come is owed, the last one first.
    owed: Vec<bool>,
    drafts: Vec<Draft>,
    /// The index of the draft that each channel adds to.
    open: BTreeMap<u16, usize>,
}

/// A parcel that is being filled.
#[derive(Default)]
struct Draft {
    /// It is `None` for a call.
    exchange: Option<Vec<u8>>,
    frames: Vec<u8>,
    /// The length of `frames` up to the end of the last whole message or call.
    whole_bytes: usize,
    /// How much of the body of its last message is still to come.
    missing: u64,
    publishes: u32,
    wants_replies: bool,
}

impl Packer {
    fn take(&mut self, frame: Frame<'_>) {
        match frame.method() {
            Some(Method::Publish { exchange, .. }) => {
                let is_owed = self.owed.pop().unwrap_or(false);
                if is_owed {
                    self.draft_for_publish(frame.channel, exchange).frames.extend_from_slice(frame.bytes);
                }
            }
            Some(Method::ChannelClose(_)) => {
                self.open.remove(&frame.channel);
            }
            Some(method) if makes_a_route(method) => {
                let draft = self.begin_draft(frame.channel, None);
                draft.frames.extend_from_slice(frame.bytes);
                draft.whole_bytes = draft.frames.len();
            }
            Some(_) => {}
            None => {
                if let Some(&index) = self.open.get(&frame.channel) {
                    self.drafts[index].take_content(frame);
                }
            }
        }
    }

    fn draft_for_publish(&mut self, channel: u16, exchange: &[u8]) -> &mut Draft {
        match self.open.get(&channel) {
            Some(&index) if self.drafts[index].takes_publish_to(exchange) => &mut self.drafts[index],
            _ => self.begin_draft(channel, Some(exchange.to_vec())),
        }
    }

    fn begin_draft(&mut self, channel: u16, exchange: Option<Vec<u8>>) -> &mut Draft {
        let index = self.drafts.len();
        self.drafts.push(Draft { exchange, ..Draft::default() });
        self.open.insert(channel, index);
        &mut self.drafts[index]
    }
}

impl Draft {
    fn takes_publish_to(&self, exchange: &[u8]) -> bool {
        self.exchange.as_deref() == Some(exchange) && self.frames.len() < PARCEL_BYTES
    }

    fn take_content(&mut self, frame: Frame<'_>) {
        // Its publish is not owed, or began before these bytes.
        if self.frames.len() == self.whole_bytes {
            return;
        }
        self.frames.extend_from_slice(frame.bytes);
        if frame.kind == Kind::Header {
            self.missing = Header::body_size(frame.payload).unwrap_or_default();
            let reply_to = Header::parse(frame.payload).ok().and_then(|header| header.get(Property::ReplyTo));
            self.wants_replies |= reply_to == Some(DIRECT_REPLY_TO.as_bytes());
        } else {
            self.missing = self.missing.saturating_sub(frame.payload.len() as u64);
        }
        if self.missing == 0 {
            self.whole_bytes = self.frames.len();
            self.publishes += 1;
        }
    }

    /// A message that is not whole is left out. Returns `None` if nothing remains.
    fn into_parcel(self, pool: &Rc<Pool>) -> Option<BufferedPublishes> {
        let Self { mut frames, whole_bytes, publishes, wants_replies, .. } = self;
        if whole_bytes == 0 {
            return None;
        }
        frames.truncate(whole_bytes);
        frames.shrink_to_fit();
        let lease = pool.lease(frames.len() as u64 + PARCEL_OVERHEAD_BYTES);
        Some(BufferedPublishes { lease, frames, publishes, wants_replies })
    }
}

/// Whether it is a declare or a bind that a later publish may need. What would end with the client's connection is left out.
fn makes_a_route(method: Method<'_>) -> bool {
    const EXCHANGE_DECLARE: Method<'_> = Method::Other { class: 40, method: 10 };
    const EXCHANGE_BIND: Method<'_> = Method::Other { class: 40, method: 30 };
    const QUEUE_BIND: Method<'_> = Method::Other { class: 50, method: 20 };
    match method {
        Method::QueueDeclare(declare) => !declare.passive && !declare.exclusive && !declare.queue.is_empty(),
        other => [EXCHANGE_DECLARE, EXCHANGE_BIND, QUEUE_BIND].contains(&other),
    }
}
