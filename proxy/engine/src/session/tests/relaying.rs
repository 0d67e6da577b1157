use damper_codec::Outcome::{Ack, Discard};

use super::*;

#[test]
fn healthy_traffic_is_forwarded_byte_for_byte_however_it_is_split() {
    let from_broker =
        [deliver(1, "a"), frames(put::heartbeat), redeliver(2, "b"), deliver(3, "c"), deliver(4, "d")].concat();
    let from_client =
        [settle(Ack, 2, true), settle(Ack, 3, false), frames(put::heartbeat), settle(Discard, 0, true)].concat();
    for size in [1, 7, 50, 10_000] {
        let mut script = Script::new(|_| {}).consuming();
        for chunk in from_broker.chunks(size) {
            script.broker(chunk);
        }
        for chunk in from_client.chunks(size) {
            script.client(chunk);
        }
        assert_eq!((&script.to_client, &script.to_broker), (&from_broker, &from_client));
        assert_eq!(script.shared.bodies.used(), 0);
    }
}

#[test]
fn a_malformed_frame_ends_the_connection_with_its_cause() {
    let mut script = Script::new(|_| {});
    script.client(b"GET / HTTP/1.1\r\n");
    assert_eq!(script.client_got(), ["ConnectionClose 501"]);
    assert!(script.session.is_finished());

    let mut script = Script::new(|_| {}).consuming();
    script.broker(&frames(|out| put::frame(out, Kind::Body, 1, |out| out.push(0))));
    assert_eq!(script.client_got(), ["ConnectionClose 505"]);
    assert!(script.session.is_finished());
}

#[test]
fn a_publisher_that_vanishes_gets_a_goodbye_after_its_last_publish() {
    let mut script = Script::new(|_| {});
    script.client(&publish("a"));
    script.lose_client();
    assert_eq!(script.broker_got(), ["Publish a", "ConnectionClose 200"]);
    assert!(!script.session.is_finished());
    script.broker(&close_ok(0));
    assert!(script.session.is_finished());
}

#[test]
fn a_shutdown_still_forwards_what_the_client_sends_before_its_close_ok() {
    let mut script = Script::new(|_| {});
    script.session.shut_down(script.now);
    script.client(&[publish("last"), close_ok(0)].concat());
    assert_eq!(script.client_got(), ["ConnectionClose 320"]);
    assert_eq!(script.broker_got(), ["Publish last", "ConnectionClose 200"]);
}

#[test]
fn a_silent_client_gets_no_stand_in_heartbeats() {
    let mut script = Script::new(|_| {});
    script.wait(300_000);
    assert_eq!(script.broker_got(), NOTHING);
}

#[test]
fn a_client_cannot_raise_the_frame_limit_before_the_broker_accepts_it() {
    let now = Time::EPOCH;
    let mut session = Session::new(Rc::new(Shared::new(&Settings::default())), 0, 1, now);
    let tune_ok = connection::TuneOk { channel_max: 10, frame_max: u32::MAX, heartbeat: 0 };
    session.on_client_bytes(&call(0, AMQPClass::Connection(connection::AMQPMethod::TuneOk(tune_ok))), now);
    session.on_client_bytes(&[3, 0, 1, 0x70, 0, 0, 0], now);
    assert!(session.is_finished());
}

#[test]
fn a_nowait_declare_stands_only_once_the_broker_has_answered_a_later_call() {
    use amq_protocol::protocol::queue;
    let declare = queue::Declare { queue: "q".into(), auto_delete: true, nowait: true, ..Default::default() };
    let declare = call(1, AMQPClass::Queue(queue::AMQPMethod::Declare(declare)));
    for is_answered in [false, true] {
        let mut script = Script::new(|_| {});
        script.client(&declare);
        if is_answered {
            script = script.consuming();
        }
        script.broker(&close(1, 404, "NOT_FOUND - no queue 'other'"));
        assert_eq!(script.shared.known_queue("", "q").unwrap().properties().temporary, is_answered);
    }
}

#[test]
fn a_flood_is_bounded_in_every_state() {
    type Enter = fn(&mut Script);
    let states: [(&str, Enter); 8] = [
        ("open", |_| {}),
        ("in its handshake", |script| script.session = Session::new(script.shared.clone(), 0, 1, script.now)),
        ("closed by the broker", |script| script.broker(&close(0, 504, "CHANNEL_ERROR"))),
        ("closed by the client", |script| script.client(&close(0, 200, ""))),
        ("dismissed", |script| script.session.shut_down(script.now)),
        ("with its channel closed by the broker", |script| script.broker(&close(1, 404, "NOT_FOUND"))),
        ("with its channel closed by the client", |script| script.client(&close(1, 200, ""))),
        ("in a transaction", |script| script.client(&call(1, calls::select_transactions()))),
    ];
    let floods = [publish([0; 60_000]), close(1, 200, "").repeat(3000), close(0, 200, "").repeat(3000)];
    const BUFFER: u64 = 512 << 10;
    for ((state, enter), in_alarm) in states.into_iter().flat_map(|state| [(state, false), (state, true)]) {
        for flood in &floods {
            let mut script = Script::new(|settings| settings.shed.buffer_bytes = BUFFER);
            let _alarm = in_alarm.then(|| script.shared.nodes[0].blocked(b"memory", script.now));
            enter(&mut script);
            script.broker_reads = false;
            for _ in 0..40 {
                if script.session.reads_client() {
                    script.client(flood);
                }
                script.wait(50);
            }
            let bound = if state == "in its handshake" { 256 << 10 } else { BUFFER * 2 };
            assert!(script.shared.backlog.used() < bound + flood.len() as u64, "{state}, in an alarm: {in_alarm}");
        }
    }
}
