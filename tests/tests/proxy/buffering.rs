//! Publishers without confirms, and a broker that has stalled.

use damper_tests::{Args, Damper, Raw, Vhost, eventually, stays};

use crate::publishers::{
    BULKY, OVER_THE_BUFFER, WELL_PAST_SHEDDING, accept_refusal, assert_all_arrive, assert_logs_one_episode,
    flood_in_background, flood_until_refused, numbered, shed,
};
use crate::shedding::stallable;
use crate::throttle::Throttle;

const BUFFER_BYTES: usize = 16 << 20;
/// More than the sockets hold, and less than the buffer.
pub const WITHIN_THE_BUFFER: u64 = 160;

pub fn publish_within_the_buffer(raw: &mut Raw) {
    (0..WITHIN_THE_BUFFER).for_each(|number| raw.publish("q", numbered(number, BULKY)));
}

#[test]
fn a_full_buffer_closes_the_channel_and_all_that_was_taken_arrives_in_order() {
    let (vhost, relay, damper) = stallable("");
    let mut raw = Raw::connect(&damper.endpoint);
    relay.stall(true);
    let mut sent = flood_until_refused(&mut raw, "q");
    assert!(sent as usize * BULKY >= BUFFER_BYTES, "refused after only {sent}");
    for channel in [1, 2, 1] {
        raw.channel = channel;
        // The close may answer the open, or follow it. What is published in between must arrive too.
        let mut answer = raw.call(Args::method(20, 10).short(""));
        if answer.close().is_none() {
            raw.publish("q", numbered(sent, 8));
            sent += 1;
            answer = raw.receive();
        }
        accept_refusal(&mut raw, &answer, "buffer is full");
    }
    assert_eq!(shed(&damper, "buffer-full"), 4);

    relay.stall(false);
    eventually("the buffer empties", || vhost.depth("q") as u64 == sent);
    raw.open_channel(1);
    raw.publish("q", numbered(sent, 8));
    assert_all_arrive(&vhost, "q", sent + 1);
    assert_logs_one_episode(&damper);
}

#[test]
fn a_stall_that_fits_the_buffer_goes_unnoticed_even_across_reopened_channels() {
    let (vhost, relay, damper) = stallable("");
    let mut raw = Raw::connect(&damper.endpoint);
    relay.stall(true);
    for number in 0..WITHIN_THE_BUFFER {
        raw.publish("q", numbered(number, BULKY));
        if number % 20 == 0 {
            raw.close_channel();
            raw.open_channel(1);
        }
    }
    relay.stall(false);
    assert_all_arrive(&vhost, "q", WITHIN_THE_BUFFER);
    raw.qos(1);
    assert_eq!(damper.metric("damper_shed_total", &[]), 0.0);
}

#[test]
fn what_a_client_published_arrives_after_it_has_gone() {
    for leave in [Raw::close, drop] {
        let (vhost, relay, damper) = stallable("");
        let mut raw = Raw::connect(&damper.endpoint);
        relay.stall(true);
        publish_within_the_buffer(&mut raw);
        leave(raw);
        stays(WELL_PAST_SHEDDING, "the broker has nothing", || vhost.depth("q") == 0);
        relay.stall(false);
        assert_all_arrive(&vhost, "q", WITHIN_THE_BUFFER);
        eventually("the connection ends", || damper.metric("damper_connections", &[]) == 0.0);
    }
}

#[test]
fn the_buffer_is_for_the_whole_process_and_spares_a_connection_that_flows() {
    let vhost = Vhost::fresh();
    let queues = ["first", "second", "healthy"];
    queues.iter().for_each(|queue| vhost.declare(queue));
    let throttle = Throttle::to(&vhost.direct);
    let damper = Damper::start(&throttle.endpoint, "");
    let mut stuck = [(); 2].map(|()| Raw::connect(&damper.endpoint));
    throttle.slow_down(2_000);

    let sent = [0, 1].map(|index| flood_until_refused(&mut stuck[index], queues[index]));
    assert!((sent[1] as usize) * BULKY < BUFFER_BYTES, "the second had a buffer of its own: {sent:?}");
    let mut healthy = Raw::connect(&damper.endpoint);
    for number in 0..100 {
        healthy.publish("healthy", numbered(number, 1000));
    }
    assert_all_arrive(&vhost, "healthy", 100);
    healthy.qos(1);

    throttle.lift();
    assert_all_arrive(&vhost, "first", sent[0]);
    assert_all_arrive(&vhost, "second", sent[1]);
}

#[test]
fn a_client_that_ignores_the_refusal_is_no_longer_read_and_loses_nothing() {
    let (vhost, relay, damper) = stallable("[shed]\nbuffer = \"1MiB\"");
    let mut raw = Raw::connect(&damper.endpoint);
    relay.stall(true);
    let flood = flood_in_background(&raw, "q", OVER_THE_BUFFER);
    let refusal = raw.receive();
    stays(WELL_PAST_SHEDDING, "the publisher is held up", || !flood.is_finished());
    relay.stall(false);
    flood.join().unwrap();
    accept_refusal(&mut raw, &refusal, "buffer is full");
    assert_all_arrive(&vhost, "q", OVER_THE_BUFFER);
}

#[test]
fn block_and_never_use_only_back_pressure() {
    for setting in ["unconfirmed = \"block\"", "after = \"never\""] {
        let (vhost, relay, damper) = stallable(&format!("[shed]\nbuffer = \"1MiB\"\n{setting}"));
        let mut raw = Raw::connect(&damper.endpoint);
        relay.stall(true);
        let flood = flood_in_background(&raw, "q", OVER_THE_BUFFER);
        stays(WELL_PAST_SHEDDING, "the publisher is held up", || !flood.is_finished());
        relay.stall(false);
        flood.join().unwrap();
        raw.qos(1);
        assert_all_arrive(&vhost, "q", OVER_THE_BUFFER);
    }
}

#[test]
fn a_transaction_that_overfills_the_buffer_is_rolled_back() {
    let (vhost, relay, damper) = stallable("");
    let mut raw = Raw::connect(&damper.endpoint);
    raw.expect(Args::method(90, 10));
    raw.publish("q", numbered(0, 8));
    raw.expect(Args::method(90, 20));
    relay.stall(true);
    flood_until_refused(&mut raw, "q");
    relay.stall(false);
    assert_logs_one_episode(&damper);
    raw.close();
    assert_all_arrive(&vhost, "q", 1);
}

#[test]
fn buffered_publishes_outlive_their_upstream_connection() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let mut hop = vhost.damper("");
    let damper = Damper::start(&hop.endpoint, "");
    let mut raw = Raw::connect(&damper.endpoint);
    hop.signal("STOP");
    let sent = flood_until_refused(&mut raw, "q");
    // The answer shows that damper has read the last publish.
    let answer = raw.call(Args::method(20, 10).short(""));
    accept_refusal(&mut raw, &answer, "buffer is full");
    hop.kill();
    raw.until_end();
    damper.await_log("publishes still buffered; they go by another one");

    hop.restart();
    let mut reader = Raw::connect(&vhost.direct);
    reader.consume("q");
    let mut next_number = || u64::from_be_bytes(*reader.delivery().data().first_chunk().unwrap());
    // The first ones were in the socket, and went with it.
    let first = next_number();
    assert!(sent - first >= (BUFFER_BYTES / BULKY - 2) as u64, "{first} of {sent} are lost");
    for number in first + 1..sent {
        assert_eq!(next_number(), number);
    }
}
