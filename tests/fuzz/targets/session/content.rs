//! Messages with the properties that damper reads.

use arbitrary::Arbitrary;
use damper_broker::stored::{Envelope, Names, Route};
use damper_codec::{FRAME_OVERHEAD, Header, Kind, Property, TableBuilder, Value, put};
use damper_policy::{Diagnosis, Time};

use crate::pipe::FRAME_MAX;
use crate::{START, pick};

pub const QUEUE: &str = "q";
const COUNTS: [u64; 5] = [1, 0, 2, u32::MAX as u64, u64::MAX];

#[derive(Arbitrary, Debug)]
pub struct Content {
    size: u8,
    marks: Vec<Mark>,
}

#[derive(Arbitrary, Debug)]
enum Mark {
    Id(u8),
    Expiration(u8),
    User(bool),
    DeliveryCount(u8),
    Death { count: u8, is_here: bool },
    Padding,
    Copy { route: u8, attempts: u8, due: u8, diagnosis: u8 },
}

impl Content {
    /// The header frame and the body frames.
    pub fn write(&self, out: &mut Vec<u8>, channel: u16) {
        let body = vec![self.size; pick(&[3, 0, 400, 9_000], self.size)];
        let mut header = Header::default();
        let mut fields = TableBuilder::default();
        let mut copy = None;
        header.body_size = body.len() as u64;
        for mark in self.marks.iter().take(6) {
            match *mark {
                Mark::Id(ref id) => header = header.with(Property::MessageId, Some(std::slice::from_ref(id))),
                Mark::Expiration(choice) => {
                    let millis = pick(&["0", "50", "60000", "18446744073709551615", "soon"], choice);
                    header = header.with(Property::Expiration, Some(millis.as_bytes()));
                }
                Mark::User(is_own) => {
                    header = header.with(Property::UserId, Some(if is_own { b"app" } else { b"bob" }))
                }
                Mark::DeliveryCount(count) => _ = fields.integer("x-delivery-count", pick(&COUNTS, count)),
                Mark::Death { count, is_here } => {
                    let mut entry = TableBuilder::default();
                    let mut history = Vec::new();
                    entry.integer("count", pick(&COUNTS, count)).integer("time", pick(&COUNTS, count / 8));
                    entry.text("queue", if is_here { QUEUE } else { "q.damper-wait" }).text("reason", "rejected");
                    Value { kind: b'F', data: entry.table().bytes() }.write(&mut history);
                    fields.value("x-death", Value { kind: b'A', data: &history });
                }
                Mark::Padding => _ = fields.text("padding", [0; FRAME_MAX as usize - 200]),
                Mark::Copy { route, attempts, due, diagnosis } => copy = Some((route, attempts, due, diagnosis)),
            }
        }
        let header = header.with_headers(fields.table());
        match copy {
            None => header.write(out, channel),
            Some((route, attempts, due, diagnosis)) => {
                let envelope = Envelope {
                    attempts: pick(&[1, 0, 2, u32::MAX], attempts),
                    delivery_count: header.headers().unsigned("x-delivery-count"),
                    due_at: pick(&[START, Time::from_millis(START.as_millis() + 90_000), Time::NEVER], due),
                    diagnosis: Diagnosis::ALL.get(usize::from(!diagnosis % 4)).copied(),
                    ..Envelope::new(QUEUE, b"events", b"key", &header, START)
                };
                let route = pick(&[Route::Back, Route::Wait, Route::Failed], route);
                envelope.seal(header, route, &Names::shared(), b"app", START, |copy| copy.write(out, channel));
            }
        }
        for chunk in body.chunks(FRAME_MAX as usize - FRAME_OVERHEAD) {
            put::frame(out, Kind::Body, channel, |out| out.extend_from_slice(chunk));
        }
    }
}
