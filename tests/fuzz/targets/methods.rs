//! What damper writes for a method parses as that method, and both of its parsers agree.
#![no_main]

use damper_codec::{Frame, Kind, Method, Settle, decode_method, put};

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn whole(bytes: &[u8]) -> Frame<'_> {
    Frame::parse(bytes, usize::MAX).unwrap().filter(|frame| frame.bytes == bytes).unwrap()
}

fn reads_as(expected: Method<'_>, write: impl FnOnce(&mut Vec<u8>)) {
    assert_eq!(Method::parse(whole(&written(write)).payload), Ok(expected));
}

fn check_edits(method: Method<'_>, frame: Frame<'_>) {
    let mut awaited = method;
    match &mut awaited {
        Method::QueuePurge { nowait, .. } | Method::QueueDelete { nowait, .. } => *nowait = false,
        Method::Consume(consume) => consume.nowait = false,
        _ => {}
    }
    reads_as(awaited, |out| put::awaiting_answer(out, frame));

    match method {
        Method::Delivery(delivery) => reads_as(method, |out| put::delivery(out, 1, &delivery)),
        Method::Settle(settle) => {
            reads_as(method, |out| put::settle(out, 1, settle));
            let tag = !settle.tag;
            reads_as(Method::Settle(Settle { tag, ..settle }), |out| put::retagged(out, frame, tag));
        }
        Method::StartOk { properties, mechanism, response } => {
            reads_as(method, |out| put::start_ok(out, properties, mechanism, response));
            let login = damper_broker::amqp::login::Login::new(mechanism, response);
            assert!(login.user().contains(&0) || login.with_secret(b"new").user() == login.user());
        }
        Method::ChannelClose(close) | Method::ConnectionClose(close) => {
            // Replacement characters can make the text too long for its field.
            let text = String::from_utf8_lossy(close.text);
            let bytes = written(|out| put::close(out, 1, close.code, &text));
            let Ok(Method::ChannelClose(read)) = Method::parse(whole(&bytes).payload) else { panic!("not a close") };
            assert!(read.code == close.code && text.as_bytes().starts_with(read.text));
        }
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    let bytes = written(|out| put::frame(out, Kind::Method, 1, |out| out.extend_from_slice(payload)));
    let view = Method::parse(payload);
    if let Ok(method) = view {
        check_edits(method, whole(&bytes));
    }
    if let Ok(decoded) = decode_method(payload) {
        match view {
            // The full decoder sorts tables and respells some types, so the view of one may have other bytes.
            Ok(Method::Start { .. } | Method::StartOk { .. } | Method::QueueDeclare(_) | Method::Consume(_))
            | Err(_) => {}
            Ok(method) => reads_as(method, |out| put::method(out, 1, &decoded)),
        }
    }
});
