//! Seeded property tests: any split of the byte stream, round trips, and no panic on any input.

use amq_protocol::protocol::{AMQPClass, basic};
use damper_codec::{
    Assembler, Deframer, Delivery, Error, Flow, Frame, Header, Kind, Method, Outcome, Property, Settle, TableBuilder,
    Value, Via, decode_method, put,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

fn fields() -> impl Strategy<Value = Vec<(Vec<u8>, u8, Vec<u8>)>> {
    let field = (bytes(20), proptest::sample::select(&b"VtbBsuUIifDlLdTSxAF"[..]), vec(any::<u8>(), 8..40));
    let sized = field.prop_map(|(key, kind, mut data)| {
        data.truncate(Value::fixed_size(kind).unwrap().unwrap_or(usize::MAX));
        (key, kind, data)
    });
    vec(sized, 0..12)
}

fn table_of<'a>(fields: impl IntoIterator<Item = &'a (Vec<u8>, u8, Vec<u8>)>) -> TableBuilder {
    let mut table = TableBuilder::default();
    for (key, kind, data) in fields {
        table.value(key, Value { kind: *kind, data });
    }
    table
}

fn payload(frame: &[u8]) -> &[u8] {
    Frame::all(frame).next().unwrap().payload
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_split_and_any_pauses_give_the_same_frames(
        payloads in vec(bytes(300), 0..20),
        cuts in vec(1..400usize, 1..20),
        pauses in vec(any::<bool>(), 0..40),
    ) {
        let mut stream = Vec::new();
        for payload in &payloads {
            put::frame(&mut stream, Kind::Body, 7, |out| out.extend(payload));
        }
        let mut deframer = Deframer::default();
        let mut seen = Vec::new();
        let mut pauses = pauses.into_iter();
        let mut rest = &stream[..];
        let mut cuts = cuts.into_iter().cycle();
        while !rest.is_empty() || deframer.is_paused() {
            let (chunk, later) = rest.split_at(cuts.next().unwrap().min(rest.len()));
            rest = later;
            deframer.feed(chunk, 308, |frame| {
                if pauses.next() == Some(true) {
                    return Ok::<_, Error>(Flow::Pause);
                }
                seen.push(frame.payload.to_vec());
                Ok(Flow::Continue)
            }).unwrap();
        }
        prop_assert_eq!(seen, payloads);
    }

    #[test]
    fn a_header_survives_a_round_trip(fields in fields(), text in bytes(255), flags: u16, body_size: u64) {
        let table = table_of(&fields);
        let mut header = Header::default();
        header.body_size = body_size;
        for property in Property::ALL.into_iter().filter(|property| flags & 1 << *property as u16 != 0) {
            header = header.with(property, Some(match property {
                Property::Headers => table.table().bytes(),
                Property::DeliveryMode | Property::Priority => &[2],
                Property::Timestamp => &[9; 8],
                _ => &text,
            }));
        }
        let mut frame = Vec::new();
        header.write(&mut frame, 1);
        prop_assert_eq!(frame.len(), header.frame_size());
        prop_assert_eq!(Header::parse(payload(&frame)), Ok(header));
        prop_assert_eq!(Header::skim(payload(&frame)), Ok((header.body_size, header.headers())));
    }

    #[test]
    fn an_edit_keeps_every_other_byte(fields in fields()) {
        let keep = |key: &[u8]| key.len().is_multiple_of(2);
        let edited = TableBuilder::keeping(table_of(&fields).table(), keep);
        let expected = table_of(fields.iter().filter(|(key, ..)| keep(key)));
        prop_assert_eq!(edited.table(), expected.table());
    }

    #[test]
    fn a_delivery_survives_a_round_trip(consumer in proptest::option::of(bytes(255)), key in bytes(255), tag: u64) {
        let via = consumer.as_deref().map_or(Via::Get { remaining: 3 }, Via::Consumer);
        let delivery = Delivery { via, tag, redelivered: tag % 2 == 1, exchange: b"\xff", routing_key: &key };
        let mut frame = Vec::new();
        put::delivery(&mut frame, 1, &delivery);
        prop_assert_eq!(Method::parse(payload(&frame)), Ok(Method::Delivery(delivery)));
    }

    #[test]
    fn a_nack_is_what_an_independent_encoder_writes(tag: u64, multiple: bool, requeue: bool) {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        let settle = Settle { tag, multiple, outcome: if requeue { Outcome::Requeue } else { Outcome::Discard } };
        put::settle(&mut ours, 1, settle);
        let nack = basic::Nack { delivery_tag: tag, multiple, requeue };
        put::method(&mut theirs, 1, &AMQPClass::Basic(basic::AMQPMethod::Nack(nack)));
        prop_assert_eq!(&ours, &theirs);
        prop_assert_eq!(Method::parse(payload(&theirs)), Ok(Method::Settle(settle)));
    }

    #[test]
    fn a_published_body_is_assembled_whole(body in bytes(2000), frame_max in 9..600usize) {
        let mut header = Header::default();
        header.body_size = body.len() as u64;
        let mut stream = Vec::new();
        let mut assembler = Assembler::default();
        let publish = put::Publish { exchange: b"x", routing_key: b"k", mandatory: true, header };
        put::publish(&mut stream, 1, &publish, [&body[..]], frame_max);
        let messages: Vec<_> = Frame::all(&stream).filter_map(|frame| assembler.push(frame).unwrap()).collect();
        prop_assert_eq!(messages.len(), 1);
        prop_assert_eq!(messages[0].body().collect::<Vec<_>>().concat(), body);
    }

    #[test]
    fn a_header_cut_anywhere_is_an_error(fields in fields(), cut: prop::sample::Index) {
        let table = table_of(&fields);
        let mut frame = Vec::new();
        Header::default().with_headers(table.table()).write(&mut frame, 1);
        let payload = payload(&frame);
        prop_assert_eq!(Header::parse(&payload[..cut.index(payload.len())]), Err(Error::Truncated));
        prop_assert_eq!(Header::skim(&payload[..cut.index(payload.len())]), Err(Error::Truncated));
    }
}

#[test]
fn a_bad_frame_is_refused_from_its_prefix() {
    assert_eq!(Frame::parse(b"GET / HTTP", 4096), Err(Error::FrameType(b'G')));
    assert_eq!(Frame::parse(&[3, 0, 1, 0, 0, 16, 0], 4096), Err(Error::FrameTooLarge { size: 4104, limit: 4096 }));
    assert_eq!(Frame::parse(&[8, 0, 0, 0, 0, 0, 0, 0], 4096), Err(Error::FrameEnd));
}

#[test]
fn deep_nesting_is_relayed_but_not_decoded() {
    let mut table = TableBuilder::default();
    for _ in 0..5000 {
        let inner = std::mem::take(&mut table);
        table.nested("", inner.table());
    }
    let mut frame = Vec::new();
    put::start_ok(&mut frame, table.table(), b"PLAIN", b"");
    assert!(matches!(Method::parse(payload(&frame)), Ok(Method::StartOk { .. })));
    assert_eq!(decode_method(payload(&frame)), Err(Error::TooDeep));
}
