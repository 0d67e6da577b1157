//! A close must not lose damper's acks, which the broker keeps back while a quorum queue is busy.

use damper_codec::Outcome::Requeue;
use damper_policy::Mode;

use super::*;

fn with_a_failure(configure: impl FnOnce(&mut Settings)) -> Script {
    let mut script = Script::new(configure).consuming();
    script.broker(&deliver(1, "a"));
    script.client(&settle(Requeue, 1, false));
    script.wait(50);
    script.forget()
}

/// The app has polled for that many messages and requeued them, and their copies have taken 400 ms.
fn with_polled_failures(count: u64) -> Script {
    let mut script = Script::new(|_| {});
    for tag in 1..=count {
        script.client(&call(1, calls::get("q")));
        script.broker(&frames(|out| {
            put::delivery(out, 1, &Delivery { tag, routing_key: b"q", ..Delivery::default() });
            header_for(b"").write(out, 1);
        }));
    }
    script.client(&settle(Requeue, count, true));
    script.wait(400);
    for _ in 0..count {
        script.mover(true);
    }
    script.forget()
}

#[test]
fn a_close_after_an_ack_of_dampers_waits_for_a_cancel_that_the_app_never_sees() {
    for (number, closed) in [(1, "ChannelClose 200"), (0, "ConnectionClose 200")] {
        let mut script = with_a_failure(|_| {});
        script.mover(true);
        script.client(&close(number, 200, ""));
        assert_eq!(script.broker_got(), ["Ack 1", "Cancel"]);
        script.broker(&cancel_ok("c"));
        assert_eq!(script.broker_got(), [closed]);
        assert_eq!(script.client_got(), NOTHING);
    }
}

#[test]
fn a_cancel_that_is_not_answered_delays_the_close_only_so_long() {
    let mut script = with_a_failure(|_| {});
    script.mover(true);
    script.client(&close(1, 200, ""));
    script.wait(3000);
    assert_eq!(script.broker_got(), ["Ack 1", "Cancel", "ChannelClose 200"]);
    script.broker(&[cancel_ok("c"), close_ok(1)].concat());
    assert_eq!(script.client_got(), ["ChannelCloseOk"]);
}

#[test]
fn the_apps_own_cancel_follows_the_acks() {
    let mut script = with_a_failure(|_| {});
    script.client(&call(1, calls::cancel("c")));
    script.mover(true);
    script.broker(&cancel_ok("c"));
    script.client(&close(1, 200, ""));
    assert_eq!(script.broker_got(), ["Ack 1", "Cancel", "ChannelClose 200"]);
    assert_eq!(script.client_got(), ["CancelOk"]);
}

#[test]
fn a_close_long_after_the_ack_passes_at_once() {
    let mut script = with_a_failure(|_| {});
    script.mover(true);
    script.wait(10_000);
    script.client(&close(1, 200, ""));
    assert_eq!(script.broker_got(), ["Ack 1", "ChannelClose 200"]);
}

#[test]
fn a_queue_in_hold_mode_keeps_its_consumer_until_the_close() {
    let mut script = with_a_failure(|settings| {
        settings.rules.defaults.retry.mode = Mode::Hold;
        settings.rules.defaults.retry.max_attempts = 1;
    });
    script.mover(true);
    script.client(&close(1, 200, ""));
    assert_eq!(script.broker_got(), ["Ack 1", "ChannelClose 200"]);
}

#[test]
fn a_pollers_close_gives_many_acks_twice_the_time_that_their_copies_took() {
    let mut script = with_polled_failures(40);
    script.client(&close(1, 200, ""));
    script.wait(790);
    assert_eq!(script.broker_got(), NOTHING);
    script.wait(10);
    assert_eq!(script.broker_got(), ["ChannelClose 200"]);

    let mut script = with_polled_failures(1);
    script.client(&close(1, 200, ""));
    assert_eq!(script.broker_got(), ["ChannelClose 200"]);
}
