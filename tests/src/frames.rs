//! What the raw client sends and receives.

use damper_codec::{Kind, Message, Method, Table, put};

/// The payload of a method frame.
#[derive(Clone, Debug)]
pub struct Args(pub Vec<u8>);

impl Args {
    pub fn method(class: u16, method: u16) -> Self {
        Self(Vec::new()).u16(class).u16(method)
    }

    /// Also for flags: the first is bit 0.
    pub fn u8(self, number: u8) -> Self {
        self.bytes(&[number])
    }

    pub fn u16(self, number: u16) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    pub fn u32(self, number: u32) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    pub fn u64(self, number: u64) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    pub fn short(self, text: impl AsRef<[u8]>) -> Self {
        self.u8(text.as_ref().len().try_into().unwrap()).bytes(text.as_ref())
    }

    /// A long string, or a table's bytes.
    pub fn long(self, data: impl AsRef<[u8]>) -> Self {
        self.u32(data.as_ref().len() as u32).bytes(data.as_ref())
    }

    pub fn frame(&self, channel: u16) -> Vec<u8> {
        let mut out = Vec::new();
        put::frame(&mut out, Kind::Method, channel, |out| out.extend(&self.0));
        out
    }

    /// `basic.consume` with acks.
    pub fn consume(queue: &str, tag: &str, nowait: bool) -> Self {
        Self::method(60, 20).u16(0).short(queue).short(tag).u8(u8::from(nowait) << 3).long([])
    }

    pub fn cancel(tag: &str) -> Self {
        Self::method(60, 30).short(tag).u8(0)
    }

    pub fn reject(tag: u64, requeue: bool) -> Self {
        Self::method(60, 90).u64(tag).u8(requeue.into())
    }

    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}

/// A method, with its content if it has any.
#[derive(Clone)]
pub struct Incoming {
    pub channel: u16,
    pub payload: Vec<u8>,
    /// Empty for a method without content.
    pub message: Message,
}

impl Incoming {
    pub fn method(&self) -> Method<'_> {
        Method::parse(&self.payload).unwrap()
    }

    pub fn tag(&self) -> u64 {
        self.message.delivery().tag
    }

    pub fn data(&self) -> Vec<u8> {
        self.message.body().flatten().copied().collect()
    }

    pub fn body(&self) -> String {
        String::from_utf8_lossy(&self.data()).into_owned()
    }

    pub fn headers(&self) -> Table<'_> {
        self.message.header().headers()
    }

    /// The code and text of a `channel.close` or `connection.close`.
    pub fn close(&self) -> Option<(u16, String)> {
        let (Method::ChannelClose(close) | Method::ConnectionClose(close)) = self.method() else { return None };
        Some((close.code, String::from_utf8_lossy(close.text).into_owned()))
    }
}

impl std::fmt::Debug for Incoming {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.close() {
            Some(close) => write!(f, "close {close:?} on channel {}", self.channel),
            None => write!(f, "{:?} on channel {}", self.method(), self.channel),
        }
    }
}
