//! The SASL layer of AMQP 1.0, in section 5.3 of its specification. It is all that damper reads of that protocol.
//!
//! ```text
//! client:  SASL header ─────────────────────▶ init ─▶ (response)* ─▶ AMQP header ─▶ ...
//! broker:     SASL header ─▶ mechanisms ─▶ (challenge)* ─▶ outcome
//! ```

use std::io;

use bytes::{Buf, BufMut};
use tokio::io::{AsyncRead, AsyncWrite};

use super::exchange::{Exchange, MAX_FRAME_BYTES, Stopped, read_to_size, send};
use super::rules::{LoginGuard, Refusal};

pub const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
const AMQP_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
/// Of a protocol header, and of the part of a frame that gives its size.
const HEADER_BYTES: usize = 8;

/// The kinds of frame, each of which a peer may name by its number or by its name.
struct Descriptor(u8, &'static [u8]);

const MECHANISMS: Descriptor = Descriptor(0x40, b"amqp:sasl-mechanisms:list");
const INIT: Descriptor = Descriptor(0x41, b"amqp:sasl-init:list");
const RESPONSE: Descriptor = Descriptor(0x43, b"amqp:sasl-response:list");
const OUTCOME: Descriptor = Descriptor(0x44, b"amqp:sasl-outcome:list");

// The codes of the types that those frames use. The number is the width of a value's size, in bits.
const DESCRIBED: u8 = 0x00;
const NULL: u8 = 0x40;
const UBYTE: u8 = 0x50;
const SMALL_ULONG: u8 = 0x53;
const ULONG: u8 = 0x80;
const BINARY_8: u8 = 0xa0;
const BINARY_32: u8 = 0xb0;
const SYMBOL_8: u8 = 0xa3;
const SYMBOL_32: u8 = 0xb3;
const LIST_8: u8 = 0xc0;
const LIST_32: u8 = 0xd0;
const ARRAY_8: u8 = 0xe0;
const ARRAY_32: u8 = 0xf0;

/// The outcome's code for credentials that are refused.
const AUTHENTICATION_FAILED: u8 = 1;

pub fn is_header(header: &[u8; 8]) -> bool {
    header.ends_with(b"\x01\x00\x00")
}

pub async fn check_login(
    guard: LoginGuard,
    header: &[u8; 8],
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    from_broker: &mut (impl AsyncRead + Unpin),
) -> Result<Exchange, Stopped> {
    if header != SASL_HEADER {
        return check_lack_of_login(guard, client).await;
    }
    let mut offer = read_frame(from_broker).await?;
    if offer != SASL_HEADER {
        // The broker does not speak AMQP 1.0, and names a version that it does.
        send(client, &offer).await?;
        return Err(Stopped::Ended);
    }
    offer.extend(edited_offer(guard, read_frame(from_broker).await?));
    send(client, &offer).await?;

    let login = read_frame(client).await?;
    let verdict = match read_init(&login) {
        Some((mechanism, response)) => guard.judge(mechanism, response),
        None => Err(Refusal::Unreadable),
    };
    if let Err(refusal) = verdict {
        send(client, &frame_of_one_field(&OUTCOME, &[UBYTE, AUTHENTICATION_FAILED])).await?;
        return Err(Stopped::Refused(refusal));
    }
    Ok(Exchange { offer, login })
}

/// RabbitMQ 3.x takes a client that skips SASL for `guest`. The answer that asks for SASL is that layer's header.
async fn check_lack_of_login(guard: LoginGuard, client: &mut (impl AsyncWrite + Unpin)) -> Result<Exchange, Stopped> {
    if guard.refuses_guest {
        send(client, SASL_HEADER).await?;
        return Err(Stopped::Refused(Refusal::Anonymous));
    }
    Ok(Exchange { offer: Vec::new(), login: Vec::new() })
}

/// Passes the rest of the SASL layer on. RabbitMQ 3.x would let a client start it again, and log in as someone else.
pub async fn follow_login(
    from_client: &mut (impl AsyncRead + Unpin),
    to_broker: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Stopped> {
    loop {
        let frame = read_frame(from_client).await?;
        let is_last = frame == AMQP_HEADER;
        if !is_last && fields(&frame, &RESPONSE).is_none() {
            return Err(Stopped::Refused(Refusal::Unreadable));
        }
        send(to_broker, &frame).await?;
        if is_last {
            return Ok(());
        }
    }
}

/// The next frame. Of one that is too large, or of a protocol header, only the first eight bytes.
async fn read_frame(peer: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    read_to_size(peer, &mut frame, HEADER_BYTES).await?;
    let size = frame.as_slice().get_u32() as usize;
    if size <= MAX_FRAME_BYTES {
        read_to_size(peer, &mut frame, size).await?;
    }
    Ok(frame)
}

/// The frame stays as it is unless it names a mechanism that the guard does not offer.
fn edited_offer(guard: LoginGuard, frame: Vec<u8>) -> Vec<u8> {
    let mut mechanisms = read_mechanisms(&frame).unwrap_or_default();
    if mechanisms.iter().all(|name| guard.offers(name)) {
        return frame;
    }
    mechanisms.retain(|name| guard.offers(name));
    let mut content = Vec::new();
    content.put_u32(mechanisms.len() as u32);
    content.put_u8(SYMBOL_32);
    for name in mechanisms {
        put_sized(&mut content, name);
    }
    let mut array = vec![ARRAY_32];
    put_sized(&mut array, &content);
    frame_of_one_field(&MECHANISMS, &array)
}

fn read_mechanisms(frame: &[u8]) -> Option<Vec<&[u8]>> {
    let mut fields = fields(frame, &MECHANISMS)?;
    match fields.code()? {
        code @ (SYMBOL_8 | SYMBOL_32) => Some(vec![fields.sized(code)?]),
        code @ (ARRAY_8 | ARRAY_32) => {
            let mut elements = fields.elements(code)?;
            let code = elements.code()?;
            Some(std::iter::from_fn(|| elements.sized(code)).collect())
        }
        _ => None,
    }
}

/// The mechanism and the response.
fn read_init(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut fields = fields(frame, &INIT)?;
    let mechanism = match fields.code()? {
        code @ (SYMBOL_8 | SYMBOL_32) => fields.sized(code)?,
        _ => return None,
    };
    let response = match fields.code() {
        Some(code @ (BINARY_8 | BINARY_32)) => fields.sized(code)?,
        Some(NULL) | None => &[],
        Some(_) => return None,
    };
    Some((mechanism, response))
}

/// `None` for a frame of another kind.
fn fields<'a>(frame: &'a [u8], Descriptor(number, name): &Descriptor) -> Option<Values<'a>> {
    // The fifth byte says where the body starts, in words of four bytes.
    let body_at = usize::from(*frame.get(4)?) * 4;
    let mut body = Values(frame.get(body_at..)?);
    if body_at < HEADER_BYTES || body.code()? != DESCRIBED {
        return None;
    }
    let is_of_this_kind = match body.code()? {
        SMALL_ULONG => body.code()? == *number,
        ULONG => body.0.try_get_u64().ok()? == u64::from(*number),
        code @ (SYMBOL_8 | SYMBOL_32) => body.sized(code)? == *name,
        _ => false,
    };
    match body.code()? {
        code @ (LIST_8 | LIST_32) if is_of_this_kind => body.elements(code),
        _ => None,
    }
}

/// Encoded values that have yet to be read.
struct Values<'a>(&'a [u8]);

impl<'a> Values<'a> {
    fn code(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    /// A size or a count, in the width that this type has.
    fn number(&mut self, code: u8) -> Option<usize> {
        match code {
            BINARY_8 | SYMBOL_8 | LIST_8 | ARRAY_8 => self.0.try_get_u8().ok().map(usize::from),
            _ => self.0.try_get_u32().ok().map(|number| number as usize),
        }
    }

    fn sized(&mut self, code: u8) -> Option<&'a [u8]> {
        let size = self.number(code)?;
        self.0.split_off(..size)
    }

    /// Of a list or an array. RabbitMQ goes by the size and ignores the count, so this does too.
    fn elements(&mut self, code: u8) -> Option<Self> {
        let mut elements = Self(self.sized(code)?);
        elements.number(code)?;
        Some(elements)
    }
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}

fn frame_of_one_field(Descriptor(number, _): &Descriptor, field: &[u8]) -> Vec<u8> {
    let mut body = vec![DESCRIBED, SMALL_ULONG, *number, LIST_32];
    put_sized(&mut body, &[&1_u32.to_be_bytes(), field].concat());

    let mut frame = Vec::new();
    frame.put_u32((HEADER_BYTES + body.len()) as u32);
    // The body starts after two words, the type is SASL, and there is no channel.
    frame.put_slice(&[2, 1, 0, 0]);
    frame.extend(body);
    frame
}
