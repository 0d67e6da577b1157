//! The two directions of a peer's socket.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use damper_codec::{Deframer, Error, Flow, Frame, Header, Kind, Method, put};

use crate::pick;

/// What any peer can do to its socket.
#[derive(Arbitrary, Debug)]
pub enum Act {
    /// How many more bytes damper can read, or write, before the socket blocks.
    LetRead(u8),
    LetWrite(u8),
    Heartbeat,
    Bytes(Vec<u8>),
    Frame {
        kind: u8,
        channel: u8,
        payload: Vec<u8>,
    },
    Method {
        channel: u8,
        class: u8,
        method: u8,
        arguments: Vec<u8>,
    },
}

const ALLOWANCES: [usize; 8] = [usize::MAX, 0, 1, 7, 25, 60, 300, 5_000];
pub const FRAME_MAX: u32 = 4096;

pub struct Pipe {
    /// For damper to read.
    pub out: Vec<u8>,
    readable: usize,
    writable: usize,
    /// The peer has sent something that the protocol may not allow.
    pub is_wild: bool,
    greeting_left: usize,
    frames: Deframer,
    /// Channels in the middle of a message, and the bytes that are missing once the header has come.
    contents: BTreeMap<u16, Option<u64>>,
}

impl Pipe {
    pub fn new(greeting_bytes: usize) -> Self {
        Self {
            out: Vec::new(),
            readable: usize::MAX,
            writable: usize::MAX,
            is_wild: false,
            greeting_left: greeting_bytes,
            frames: Deframer::default(),
            contents: BTreeMap::new(),
        }
    }

    pub fn act(&mut self, act: Act) {
        self.is_wild |= matches!(act, Act::Bytes(_) | Act::Frame { .. } | Act::Method { .. });
        match act {
            Act::LetRead(choice) => self.readable = pick(&ALLOWANCES, choice),
            Act::LetWrite(choice) => self.writable = pick(&ALLOWANCES, choice),
            Act::Heartbeat => put::heartbeat(&mut self.out),
            Act::Bytes(bytes) => self.out.extend(bytes),
            Act::Frame { kind, channel, payload } => {
                let kind = pick(&[Kind::Method, Kind::Header, Kind::Body, Kind::Heartbeat], kind);
                put::frame(&mut self.out, kind, (channel % 4).into(), |out| out.extend(payload));
            }
            Act::Method { channel, class, method, arguments } => {
                let id = (pick(&[60, 10, 20, 50, 85, 90], class), method.into());
                self.call((channel % 4).into(), id, &[&arguments]);
            }
        }
    }

    pub fn call(&mut self, channel: u16, id: (u16, u16), arguments: &[&[u8]]) {
        call(&mut self.out, channel, id, arguments);
    }

    pub fn read(&mut self) -> Option<Vec<u8>> {
        let count = self.out.len().min(self.readable);
        self.readable -= count;
        (count > 0).then(|| self.out.drain(..count).collect())
    }

    /// Returns how many bytes were taken, and the frames that they complete.
    pub fn write(&mut self, bytes: &[u8], must_be_in_order: bool) -> (usize, Vec<u8>) {
        let count = bytes.len().min(self.writable);
        let skipped = count.min(self.greeting_left);
        self.writable -= count;
        self.greeting_left -= skipped;
        let mut whole = Vec::new();
        let outcome = self.frames.feed(&bytes[skipped..count], usize::MAX, |frame| {
            whole.extend_from_slice(frame.bytes);
            Ok::<_, Error>(Flow::Continue)
        });
        outcome.expect("damper wrote something other than frames");
        if must_be_in_order {
            Frame::all(&whole).for_each(|frame| self.check_order(frame));
        }
        (count, whole)
    }

    fn check_order(&mut self, frame: Frame<'_>) {
        let missing = match (self.contents.remove(&frame.channel), frame.kind) {
            (None, Kind::Heartbeat) => return,
            (None, Kind::Method) => match Method::parse(frame.payload).expect("damper wrote a broken method") {
                Method::Delivery(_) | Method::Publish { .. } | Method::Return { .. } => None,
                _ => return,
            },
            (Some(None), Kind::Header) => Some(Header::parse(frame.payload).expect("a broken header").body_size),
            (Some(Some(missing)), Kind::Body) => Some(missing - frame.payload.len() as u64),
            (state, _) => panic!("damper wrote {frame:?} where the channel's content stood at {state:?}"),
        };
        if missing != Some(0) {
            self.contents.insert(frame.channel, missing);
        }
    }
}

pub fn call(out: &mut Vec<u8>, channel: u16, (class, method): (u16, u16), arguments: &[&[u8]]) {
    put::frame(out, Kind::Method, channel, |out| {
        out.extend([class.to_be_bytes(), method.to_be_bytes()].as_flattened());
        out.extend(arguments.concat());
    });
}

pub fn short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

pub fn long(data: &[u8]) -> Vec<u8> {
    [&(data.len() as u32).to_be_bytes(), data].concat()
}
