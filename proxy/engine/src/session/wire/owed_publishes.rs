//! Takes the publishes of a client that has gone out of its connection's bytes, for another connection to deliver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use damper_codec::{Frame, Header, Kind, Method, Property};
use damper_policy::Time;

use crate::mover::request::{BufferedPublishes, DIRECT_REPLY_TO};
use crate::shared::Pool;

/// The broker says that it is blocked just after it has stopped reading, so what was written this recently may be unread.
pub(super) const IN_DOUBT_FOR: Duration = Duration::from_millis(100);
const MAX_IN_DOUBT_BYTES: usize = 256 << 10;
/// More publishes than that many bytes can hold.
const MAX_SENT_RUNS: usize = 8192;
/// A parcel that is in flight when its connection fails is sent again, so this bounds the duplicates.
const PARCEL_BYTES: usize = 256 << 10;
const PARCEL_OVERHEAD_BYTES: u64 = 128;

#[derive(Default)]
pub struct OwedPublishes {
    /// The connection's last publishes in runs, newest last: whether they are owed to the broker, and how many.
    runs: VecDeque<(bool, u64)>,
    /// Whole frames, and when they were written.
    in_doubt: VecDeque<(Time, Vec<u8>)>,
    in_doubt_bytes: usize,
}

impl OwedPublishes {
    /// Call for each publish that is forwarded. It is not owed if a commit or a confirm speaks for it.
    #[inline]
    pub fn published(&mut self, is_owed: bool) {
        match self.runs.back_mut() {
            Some((were_owed, count)) if *were_owed == is_owed => *count += 1,
            _ => self.runs.push_back((is_owed, 1)),
        }
    }

    /// The socket has taken all that was published.
    #[inline]
    pub fn all_sent(&mut self) {
        if self.runs.len() > MAX_SENT_RUNS {
            self.runs.drain(..self.runs.len() - MAX_SENT_RUNS);
        }
    }

    pub fn remember(&mut self, mut frames: &[u8], now: Time) {
        while self.in_doubt_bytes + frames.len() > MAX_IN_DOUBT_BYTES {
            if !self.forget_oldest() {
                frames = &frames[Frame::all(frames).next().map_or(frames.len(), |frame| frame.bytes.len())..];
            }
        }
        if !frames.is_empty() {
            self.in_doubt_bytes += frames.len();
            self.in_doubt.push_back((now, frames.to_vec()));
        }
    }

    /// Returns whether anything is still remembered.
    #[inline]
    pub fn forget_until(&mut self, until: Time) -> bool {
        while self.in_doubt.front().is_some_and(|(at, _)| *at <= until) {
            self.forget_oldest();
        }
        !self.in_doubt.is_empty()
    }

    fn forget_oldest(&mut self) -> bool {
        let oldest = self.in_doubt.pop_front().inspect(|(_, frames)| self.in_doubt_bytes -= frames.len());
        self.in_doubt.shrink_to(self.in_doubt.len() * 4);
        oldest.is_some()
    }

    pub fn take_in_doubt(&mut self) -> impl Iterator<Item = Vec<u8>> + use<> {
        self.in_doubt_bytes = 0;
        std::mem::take(&mut self.in_doubt).into_iter().map(|(_, frames)| frames)
    }

    /// `segments` end with the last publish that no earlier call has taken.
    ///
    /// A parcel holds one call, or one channel's run of publishes to one exchange. What ended with the client's
    /// connection can make the broker refuse one, and that must cost no other.
    pub fn pack(&mut self, segments: Vec<Vec<u8>>, pool: &Arc<Pool>) -> Vec<BufferedPublishes> {
        let methods = segments.iter().flat_map(|bytes| Frame::all(bytes)).filter_map(Frame::method);
        let publishes = methods.filter(|method| matches!(method, Method::Publish { .. })).count();
        let mut packer = Packer { owed: (0..publishes).map(|_| self.pop_publish()).collect(), ..Packer::default() };
        segments.into_iter().for_each(|bytes| Frame::all(&bytes).for_each(|frame| packer.take(frame)));
        let parcel = |mut draft: Draft| {
            draft.frames.truncate(draft.whole_bytes);
            draft.frames.shrink_to_fit();
            let Draft { frames, publishes, wants_replies, .. } = draft;
            BufferedPublishes {
                lease: pool.lease(frames.len() as u64 + PARCEL_OVERHEAD_BYTES),
                frames,
                publishes,
                wants_replies,
            }
        };
        packer.drafts.into_iter().filter(|draft| draft.whole_bytes > 0).map(parcel).collect()
    }

    fn pop_publish(&mut self) -> bool {
        let Some((is_owed, count)) = self.runs.pop_back() else { return false };
        self.runs.extend((count > 1).then(|| (is_owed, count - 1)));
        is_owed
    }
}

#[derive(Default)]
struct Packer {
    /// For each publish that is still to come, last first.
    owed: Vec<bool>,
    drafts: Vec<Draft>,
    /// The draft that each channel adds to.
    open: BTreeMap<u16, usize>,
}

#[derive(Default)]
struct Draft {
    exchange: Option<Vec<u8>>,
    frames: Vec<u8>,
    /// Up to the end of the last whole message or call.
    whole_bytes: usize,
    /// Of the body of the message that is under way.
    missing: u64,
    publishes: u32,
    wants_replies: bool,
}

impl Packer {
    fn take(&mut self, frame: Frame<'_>) {
        match frame.method() {
            Some(Method::Publish { exchange, .. }) => {
                if self.owed.pop() == Some(true) {
                    self.draft(frame.channel, Some(exchange)).frames.extend_from_slice(frame.bytes);
                }
            }
            Some(Method::ChannelClose(_)) => drop(self.open.remove(&frame.channel)),
            Some(method) if makes_a_route(method) => {
                let draft = self.draft(frame.channel, None);
                draft.frames.extend_from_slice(frame.bytes);
                draft.whole_bytes = draft.frames.len();
            }
            Some(_) => {}
            None => self.open.get(&frame.channel).into_iter().for_each(|at| self.drafts[*at].take_content(frame)),
        }
    }

    fn draft(&mut self, channel: u16, exchange: Option<&[u8]>) -> &mut Draft {
        let takes_it = |draft: &Draft| {
            exchange.is_some() && draft.exchange.as_deref() == exchange && draft.frames.len() < PARCEL_BYTES
        };
        let at = self.open.get(&channel).copied().filter(|at| takes_it(&self.drafts[*at])).unwrap_or_else(|| {
            self.drafts.push(Draft { exchange: exchange.map(<[u8]>::to_vec), ..Draft::default() });
            self.drafts.len() - 1
        });
        self.open.insert(channel, at);
        &mut self.drafts[at]
    }
}

impl Draft {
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
            (self.whole_bytes, self.publishes) = (self.frames.len(), self.publishes + 1);
        }
    }
}

/// A later publish may need it. What would end with the client's connection is left out.
fn makes_a_route(method: Method<'_>) -> bool {
    const EXCHANGE_DECLARE: Method<'_> = Method::Other { class: 40, method: 10 };
    const EXCHANGE_BIND: Method<'_> = Method::Other { class: 40, method: 30 };
    const QUEUE_BIND: Method<'_> = Method::Other { class: 50, method: 20 };
    match method {
        Method::QueueDeclare(declare) => !declare.passive && !declare.exclusive && !declare.queue.is_empty(),
        other => [EXCHANGE_DECLARE, EXCHANGE_BIND, QUEUE_BIND].contains(&other),
    }
}
