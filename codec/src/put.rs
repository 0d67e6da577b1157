//! Appends frames to a buffer. Message traffic is written here; other methods go through `amq-protocol`.

use amq_protocol::protocol::{AMQPClass, channel, connection, constants, gen_class};
use amq_protocol::types::ShortString;
use bytes::BufMut;

use crate::frame::PREFIX;
use crate::reader::Reader;
use crate::{Delivery, Error, FRAME_OVERHEAD, Frame, Header, Kind, Method, NackMethod, Outcome, Settle, Table, Via};

const SHORT_MAX: usize = u8::MAX as usize;

#[inline]
pub fn frame(out: &mut Vec<u8>, kind: Kind, channel: u16, payload: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u8(kind as u8);
    out.put_u16(channel);
    out.put_u32(0);
    payload(out);
    let length = (out.len() - start - PREFIX) as u32;
    out[start + 3..start + PREFIX].copy_from_slice(&length.to_be_bytes());
    out.put_u8(constants::FRAME_END);
}

/// Cut at 255 bytes, so that no input can break the framing.
pub(crate) fn short(out: &mut Vec<u8>, text: &[u8]) {
    let text = &text[..text.len().min(SHORT_MAX)];
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

pub(crate) fn long(out: &mut Vec<u8>, data: &[u8]) {
    out.put_u32(data.len() as u32);
    out.put_slice(data);
}

/// For the fields of `amq-protocol`'s methods, whose own conversion panics past 255 bytes. Cut there.
pub fn short_string(text: &str) -> ShortString {
    let end = (0..=text.len().min(SHORT_MAX)).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
    text[..end].into()
}

fn method_with(out: &mut Vec<u8>, channel: u16, class: u16, method: u16, arguments: impl FnOnce(&mut Vec<u8>)) {
    frame(out, Kind::Method, channel, |out| {
        out.put_u16(class);
        out.put_u16(method);
        arguments(out);
    });
}

pub fn method(out: &mut Vec<u8>, channel: u16, method: &AMQPClass) {
    // Writing to a vector cannot fail.
    let payload = gen_class(method)(Vec::new().into()).map(|written| written.write).unwrap_or_default();
    frame(out, Kind::Method, channel, |out| out.put_slice(&payload));
}

pub fn heartbeat(out: &mut Vec<u8>) {
    frame(out, Kind::Heartbeat, 0, |_| {});
}

/// Closes a channel, or on channel 0 the connection.
pub fn close(out: &mut Vec<u8>, number: u16, reply_code: u16, text: &str) {
    let reply_text = short_string(text);
    let class_id = 0;
    let method_id = 0;
    let close = if number == 0 {
        let close = connection::Close { reply_code, reply_text, class_id, method_id };
        AMQPClass::Connection(connection::AMQPMethod::Close(close))
    } else {
        AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close { reply_code, reply_text, class_id, method_id }))
    };
    method(out, number, &close);
}

pub fn close_ok(out: &mut Vec<u8>, number: u16) {
    let close_ok = if number == 0 {
        AMQPClass::Connection(connection::AMQPMethod::CloseOk(connection::CloseOk {}))
    } else {
        AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {}))
    };
    method(out, number, &close_ok);
}

/// A `connection.start` as it came, but for its mechanisms.
pub fn start_offering(out: &mut Vec<u8>, start: Frame<'_>, mechanisms: &[u8]) -> Result<(), Error> {
    let mut rest = Reader(start.payload);
    let class_method_and_version = rest.take(6)?;
    let properties = rest.long()?;
    let _offered = rest.long()?;
    frame(out, Kind::Method, start.channel, |out| {
        out.put_slice(class_method_and_version);
        long(out, properties);
        long(out, mechanisms);
        out.put_slice(rest.0);
    });
    Ok(())
}

pub fn start_ok(out: &mut Vec<u8>, properties: Table<'_>, mechanism: &[u8], response: &[u8]) {
    method_with(out, 0, 10, 11, |out| {
        long(out, properties.bytes());
        short(out, mechanism);
        long(out, response);
        short(out, b"en_US");
    });
}

/// A consumer's tag need not be UTF-8.
pub fn cancel(out: &mut Vec<u8>, channel: u16, tag: &[u8]) {
    cancel_with(out, channel, tag, false);
}

pub fn cancel_nowait(out: &mut Vec<u8>, channel: u16, tag: &[u8]) {
    cancel_with(out, channel, tag, true);
}

fn cancel_with(out: &mut Vec<u8>, channel: u16, tag: &[u8], nowait: bool) {
    method_with(out, channel, 60, 30, |out| {
        short(out, tag);
        out.put_u8(nowait.into());
    });
}

/// As `settle`, but with `basic.reject` if that is asked for and can say the same.
pub fn settle_with(out: &mut Vec<u8>, channel: u16, settlement: Settle, method: NackMethod) {
    if method == NackMethod::Nack || settlement.multiple || settlement.outcome == Outcome::Ack {
        return settle(out, channel, settlement);
    }
    method_with(out, channel, 60, 90, |out| {
        out.put_u64(settlement.tag);
        out.put_u8((settlement.outcome == Outcome::Requeue).into());
    });
}

/// A `basic.ack` or a `basic.nack`.
pub fn settle(out: &mut Vec<u8>, channel: u16, settle: Settle) {
    method_with(out, channel, 60, if settle.outcome == Outcome::Ack { 80 } else { 120 }, |out| {
        out.put_u64(settle.tag);
        out.put_u8(u8::from(settle.multiple) | u8::from(settle.outcome == Outcome::Requeue) << 1);
    });
}

/// An ack, nack or reject as it came, but for its tag.
pub fn retagged(out: &mut Vec<u8>, settle: Frame<'_>, tag: u64) {
    // After the class and the method.
    let tag_at = out.len() + PREFIX + 4;
    out.put_slice(settle.bytes);
    if let Some(bytes) = out.get_mut(tag_at..tag_at + 8) {
        bytes.copy_from_slice(&tag.to_be_bytes());
    }
}

pub fn delivery(out: &mut Vec<u8>, channel: u16, delivery: &Delivery<'_>) {
    method_with(out, channel, 60, if matches!(delivery.via, Via::Consumer(_)) { 60 } else { 71 }, |out| {
        if let Via::Consumer(consumer) = delivery.via {
            short(out, consumer);
        }
        out.put_u64(delivery.tag);
        out.put_u8(delivery.redelivered.into());
        short(out, delivery.exchange);
        short(out, delivery.routing_key);
        if let Via::Get { remaining } = delivery.via {
            out.put_u32(remaining);
        }
    });
}

/// The same call with its `nowait` flag cleared, so that the broker answers it.
pub fn awaiting_answer(out: &mut Vec<u8>, call: Frame<'_>) {
    // Class, method and ticket, then the length of the queue's name.
    const BEFORE_NAME: usize = 7;
    let (flags_at, nowait) = match Method::parse(call.payload) {
        Ok(Method::QueuePurge { queue, .. }) => (queue.len(), 0b0001),
        Ok(Method::QueueDelete { queue, .. }) => (queue.len(), 0b0100),
        Ok(Method::Consume(consume)) => (consume.queue.len() + 1 + consume.tag.len(), 0b1000),
        _ => return out.put_slice(call.bytes),
    };
    let flags_at = out.len() + PREFIX + BEFORE_NAME + flags_at;
    out.put_slice(call.bytes);
    out[flags_at] &= !nowait;
}

#[derive(Clone, Copy, Debug)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub header: Header<'a>,
}

/// A whole message. `body` must add up to the header's size.
pub fn publish<'b>(
    out: &mut Vec<u8>,
    channel: u16,
    publish: &Publish<'_>,
    body: impl IntoIterator<Item = &'b [u8]>,
    frame_max: usize,
) {
    method_with(out, channel, 60, 40, |out| {
        out.put_u16(0);
        short(out, publish.exchange);
        short(out, publish.routing_key);
        out.put_u8(publish.mandatory.into());
    });
    publish.header.write(out, channel);
    for chunk in body.into_iter().flat_map(|part| part.chunks(frame_max.saturating_sub(FRAME_OVERHEAD).max(1))) {
        frame(out, Kind::Body, channel, |out| out.put_slice(chunk));
    }
}
