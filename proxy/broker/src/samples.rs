//! What a broker sends, for the tests of this crate and of the engine.

use amq_protocol::protocol::{AMQPClass, connection};
use damper_codec::{Delivery, Header, Kind, TableBuilder, Value, put};

/// What a broker would send.
pub fn frames(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut bytes);
    bytes
}

/// The broker's side of a handshake, from its tune on.
pub fn welcome(channel_max: u16, frame_max: u32) -> Vec<u8> {
    let tune = connection::AMQPMethod::Tune(connection::Tune { channel_max, frame_max, heartbeat: 60 });
    let methods = [tune, connection::AMQPMethod::OpenOk(connection::OpenOk {})];
    frames(|out| methods.into_iter().for_each(|method| put::method(out, 0, &AMQPClass::Connection(method))))
}

pub fn delivery(channel: u16, delivery: &Delivery<'_>, header: Header<'_>) -> Vec<u8> {
    frames(|out| {
        put::delivery(out, channel, delivery);
        header.write(out, channel);
        (0..header.body_size).for_each(|_| put::frame(out, Kind::Body, channel, |out| out.push(b'x')));
    })
}

/// An `x-death` array with these entries: queue, reason, count and exchange.
pub fn history(entries: &[(&str, &str, u64, &str)]) -> Vec<u8> {
    let mut array = Vec::new();
    for (queue, reason, count, exchange) in entries {
        let mut entry = TableBuilder::default();
        entry.integer("count", *count).text("queue", queue).text("reason", reason).text("exchange", exchange);
        Value { kind: b'F', data: entry.table().bytes() }.write(&mut array);
    }
    array
}
