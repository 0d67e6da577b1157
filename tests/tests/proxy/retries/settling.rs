//! The ways in which a client can take and settle messages, frame by frame.

use std::collections::BTreeMap;

use damper_codec::{Method, Outcome};
use damper_tests::{Args, Incoming, QUICK, Raw, Vhost, bodies, eventually, eventually_eq, sorted, stays};

use super::{SETTLED, bodies_of, scene};
use crate::incident::{WAIT, retry};

/// Any attempt that is counted parks the message, which makes it plain to see.
const ONE_ATTEMPT: &str = "[retry]\nmax_attempts = 1";

fn failures(delivery: &Incoming) -> u64 {
    delivery.headers().unsigned("x-damper-attempts").unwrap_or(0)
}

fn consuming(endpoint: &damper_tests::Endpoint, deliveries: usize) -> Raw {
    let mut raw = Raw::connect(endpoint);
    raw.consume("q");
    (0..deliveries).for_each(|_| _ = raw.delivery());
    raw
}

/// Acks the next `count` deliveries, shows that no more follow, and returns how often each had failed.
#[track_caller]
fn ack_retries(raw: &mut Raw, count: usize) -> Vec<(String, u64)> {
    let mut retries = BTreeMap::new();
    for _ in 0..count {
        let retry = raw.delivery();
        retries.insert(retry.body(), failures(&retry));
        raw.ack(retry.tag());
    }
    let stray = raw.try_receive(SETTLED);
    assert!(stray.is_none(), "{stray:?}");
    retries.into_iter().collect()
}

fn failed_once<const N: usize>(bodies: [&str; N]) -> [(String, u64); N] {
    bodies.map(|body| (body.to_owned(), 1))
}

#[test]
fn polling_with_get_is_capped() {
    let (vhost, damper) = scene(QUICK, ["poison"]);
    let mut raw = Raw::connect(&damper.endpoint);
    for earlier in 0..3 {
        let mut got = None;
        eventually("it is ready again", || got.insert(raw.get("q")).is_some());
        let got = got.flatten().unwrap();
        assert_eq!((failures(&got), got.message.delivery().redelivered), (earlier, earlier > 0));
        raw.send(Args::reject(got.tag(), true));
    }
    assert_eq!(vhost.take("q.failed", 1)[0].body, "poison");
    assert!(raw.get("q").is_none());
}

#[test]
fn gets_and_deliveries_share_the_tags_of_a_channel() {
    let (vhost, damper) = scene(ONE_ATTEMPT, ["consumed"]);
    vhost.declare("other");
    vhost.publish("other", ["polled"]);
    let mut raw = consuming(&damper.endpoint, 1);
    assert_eq!(raw.get("other").unwrap().tag(), 2);

    raw.settle(2, true, Outcome::Requeue);

    assert_eq!(bodies_of(&vhost.take("q.failed", 1)), ["consumed"]);
    assert_eq!(bodies_of(&vhost.take("other.failed", 1)), ["polled"]);
}

#[test]
fn a_multiple_nack_fails_only_what_is_outstanding_up_to_its_tag() {
    let (_vhost, damper) = scene(QUICK, bodies("job", 5));
    let mut raw = consuming(&damper.endpoint, 5);

    raw.ack(2);
    raw.settle(4, true, Outcome::Requeue);

    assert_eq!(ack_retries(&mut raw, 3), failed_once(["job-0", "job-2", "job-3"]));
    raw.ack(5);
    raw.qos(1);
}

#[test]
fn a_multiple_ack_does_not_swallow_a_message_that_is_being_copied() {
    for top in [3, 0] {
        let (_vhost, damper) = scene(QUICK, bodies("job", 3));
        let mut raw = consuming(&damper.endpoint, 3);

        raw.send_bytes(&[Args::reject(2, true).frame(1), Args::method(60, 80).u64(top).u8(1).frame(1)].concat());

        assert_eq!(ack_retries(&mut raw, 1), failed_once(["job-1"]));
    }
}

#[test]
fn a_nack_of_tag_zero_fails_everything_outstanding() {
    let (_vhost, damper) = scene(QUICK, bodies("job", 3));
    let mut raw = consuming(&damper.endpoint, 3);

    raw.ack(1);
    raw.settle(0, true, Outcome::Requeue);

    assert_eq!(ack_retries(&mut raw, 2), failed_once(["job-1", "job-2"]));
}

#[test]
fn equal_tags_on_two_channels_are_two_messages() {
    let (vhost, damper) = scene(ONE_ATTEMPT, ["first", "second"]);
    let mut raw = Raw::connect(&damper.endpoint);
    assert_eq!(raw.get("q").unwrap().tag(), 1);
    raw.open_channel(2);
    assert_eq!(raw.get("q").unwrap().tag(), 1);

    raw.requeue(1);
    raw.channel = 1;
    raw.ack(1);
    raw.close();

    assert_eq!(bodies_of(&vhost.take("q.failed", 1)), ["second"]);
    assert_eq!(vhost.depth("q"), 0);
}

#[test]
fn recover_redelivers_under_new_tags_that_are_followed() {
    let (vhost, damper) = scene(QUICK, bodies("job", 2));
    let mut raw = consuming(&damper.endpoint, 2);

    assert_eq!(raw.call(Args::method(60, 110).u8(1)).method(), Method::RecoverOk);
    let again = [(); 2].map(|()| raw.delivery());
    assert_eq!(again.each_ref().map(Incoming::tag), [3, 4]);
    assert_eq!(sorted(again.iter().map(Incoming::body)), bodies("job", 2));

    raw.ack(3);
    raw.settle(0, true, Outcome::Requeue);
    assert_eq!(ack_retries(&mut raw, 1), [(again[1].body(), failures(&again[1]) + 1)]);
    raw.close();
    assert_eq!(vhost.depth("q"), 0);
}

#[test]
fn a_nowait_consumer_of_the_last_declared_queue_is_capped() {
    let (vhost, damper) = scene(QUICK, ["poison"]);
    let mut raw = Raw::connect(&damper.endpoint);
    let durable = 0b10;
    let nowait = 0b1_0000;
    raw.send(Args::method(50, 10).u16(0).short("q").u8(durable | nowait).long([]));
    raw.send(Args::consume("", "", true));

    for earlier in 0..3 {
        let delivery = raw.delivery();
        assert_eq!(failures(&delivery), earlier);
        raw.requeue(delivery.tag());
    }
    assert_eq!(vhost.take("q.failed", 1)[0].headers["x-damper-queue"], "q");
}

#[test]
fn a_queue_with_a_generated_name_is_capped() {
    let (vhost, damper) = scene(QUICK, [""; 0]);
    let mut raw = Raw::connect(&damper.endpoint);
    let exclusive = 0b100;
    let declared = raw.expect(Args::method(50, 10).u16(0).short("").u8(exclusive).long([]));
    let Method::QueueDeclareOk { queue, .. } = declared.method() else { panic!("{declared:?}") };
    let queue = str::from_utf8(queue).unwrap();
    raw.expect(Args::consume("", "", false));
    vhost.publish(queue, ["poison"]);

    for _ in 0..3 {
        let tag = raw.delivery().tag();
        raw.requeue(tag);
    }
    assert_eq!(vhost.take("damper.failed", 1)[0].headers["x-damper-queue"], queue);
    assert!(raw.try_receive(SETTLED).is_none());
}

#[test]
fn a_no_ack_consumer_passes_through() {
    let (vhost, damper) = scene(ONE_ATTEMPT, bodies("job", 3));
    let mut raw = Raw::connect(&damper.endpoint);
    raw.expect(Args::method(60, 20).u16(0).short("q").short("").u8(0b10).long([]));

    assert_eq!([(); 3].map(|()| raw.delivery().body()), *bodies("job", 3));
    stays(SETTLED, "damper adds no queue", || vhost.queues() == ["q"]);
}

/// Sends `frames` in one write while holding three messages, and expects them back untouched.
fn assert_handed_back(frames: &[Args]) {
    let (vhost, damper) = scene(ONE_ATTEMPT, bodies("job", 3));
    let mut raw = consuming(&damper.endpoint, 3);

    raw.send_bytes(&Vec::from_iter(frames.iter().flat_map(|method| method.frame(1))));
    raw.receive_where(|incoming| incoming.method() == Method::CancelOk { tag: b"q" });
    // The broker may have delivered some again before it saw the cancel.
    raw.settle(0, true, Outcome::Requeue);

    eventually_eq("handed back", 3, || vhost.depth("q"));
    assert!(vhost.drain("q").iter().all(|message| !message.headers.to_string().contains("damper")));
    raw.close();
    assert_eq!(vhost.depth("q.failed"), 0);
}

#[test]
fn a_nack_after_a_cancel_costs_no_attempt() {
    assert_handed_back(&[Args::cancel("q"), Args::method(60, 120).u64(3).u8(0b11)]);
}

#[test]
fn rejects_just_before_a_cancel_cost_no_attempt() {
    assert_handed_back(&[Args::reject(1, true), Args::reject(2, true), Args::reject(3, true), Args::cancel("q")]);
}

/// Nacks a message and sends `close` in the same write. With one attempt, it must end up parked, once.
fn assert_parked_despite(close: &[u8]) {
    let (vhost, damper) = scene(ONE_ATTEMPT, [""; 0]);
    for body in bodies("poison", 5) {
        vhost.publish("q", [&body]);
        let mut raw = consuming(&damper.endpoint, 1);

        raw.send_bytes(&[&Args::reject(1, true).frame(1), close].concat());
        assert!(matches!(raw.receive().method(), Method::ChannelCloseOk | Method::ConnectionCloseOk));

        assert_eq!(bodies_of(&vhost.take("q.failed", 1)), [body]);
    }
    stays(SETTLED, "no second copy", || vhost.depth("q") + vhost.depth("q.failed") == 0);
}

#[test]
fn a_nack_and_then_a_channel_close_neither_loses_nor_doubles() {
    assert_parked_despite(&Args::method(20, 40).u16(200).short("").u32(0).frame(1));
}

#[test]
fn a_nack_and_then_a_connection_close_neither_loses_nor_doubles() {
    assert_parked_despite(&Args::method(10, 50).u16(200).short("").u32(0).frame(0));
}

#[test]
fn a_nack_and_then_a_lost_socket_loses_nothing() {
    let (vhost, damper) = scene(ONE_ATTEMPT, ["poison"]);
    consuming(&damper.endpoint, 1).requeue(1);

    eventually("it is in one queue or the other", || vhost.depth("q") + vhost.depth("q.failed") >= 1);
}

#[test]
fn many_failures_just_before_a_close_do_not_come_back_beside_their_copies() {
    const COUNT: usize = 100;
    for closes_its_channel in [true, false] {
        let vhost = Vhost::fresh();
        vhost.declare_with("q", serde_json::json!({ "x-queue-type": "quorum" }));
        let damper = vhost.damper(&retry(3, "10m"));
        vhost.publish("q", bodies("poison", COUNT));
        let mut raw = consuming(&damper.endpoint, COUNT);
        // Making the wait queue may take longer than a close waits.
        raw.requeue(1);
        eventually("damper serves the wait queue", || vhost.consumers(WAIT) > 0);

        raw.settle(COUNT as u64, true, Outcome::Requeue);
        if closes_its_channel {
            raw.close_channel();
        }
        raw.close();
        stays(SETTLED, "no original is back", || vhost.depth("q") == 0);
    }
}
