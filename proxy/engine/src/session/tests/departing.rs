//! Clients that go, and channels that close, while the broker is not reading.

use damper_codec::Outcome::{Ack, Requeue};

use super::*;

impl Script {
    pub(super) fn handed_over(&self) -> Vec<Vec<String>> {
        self.parcels.iter().map(|parcel| describe(&parcel.frames)).collect()
    }

    fn is_blocked(&mut self) {
        let blocked = connection::Blocked { reason: "memory".into() };
        self.broker(&call(0, AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked))));
    }
}

#[test]
fn a_client_that_leaves_in_an_alarm_keeps_no_connection() {
    let goodbyes: [fn(&mut Script); 2] =
        [Script::lose_client, |script| script.client(&[close(1, 200, ""), close(0, 200, "")].concat())];
    for goodbye in goodbyes {
        let mut script = Script::new(|_| {}).consuming();
        let _alarm = script.alarm();
        script.broker(&deliver(1, "job"));
        script.client(&[publish("a"), publish("b")].concat());
        goodbye(&mut script);
        assert_eq!(script.broker_got(), ["Cancel", "Requeue 1", "ConnectionClose 200"]);
        script.broker(&close_ok(0));
        assert!(script.session.is_finished());
        assert_eq!(script.handed_over(), [["Publish a", "Publish b"]]);
        assert!(script.shared.backlog.used() > 0);
    }
}

#[test]
fn one_with_acks_to_make_keeps_its_connection_but_not_its_messages() {
    let mut script = Script::new(|_| {}).consuming();
    let alarm = script.alarm();
    script.broker(&[deliver(1, "done"), deliver(2, "prefetched")].concat());
    script.client(&[publish("result"), settle(Ack, 1, false)].concat());
    script.lose_client();
    script.broker(&deliver(3, "on its way"));
    script.wait(5000);
    assert_eq!(script.broker_got(), ["Cancel", "Requeue 2", "Requeue 3"]);
    drop(alarm);
    script.wait(200);
    assert_eq!(script.broker_got(), ["Publish result", "Ack 1", "ConnectionClose 200"]);
    script.broker(&deliver(4, "too late to requeue"));
    assert_eq!((script.broker_got(), script.parcels.len()), (vec![], 0));
}

#[test]
fn only_so_many_keep_their_connections() {
    let first = Script::new(|_| {});
    let _alarm = first.alarm();
    let leave = |_| {
        let mut script = first.reconnect();
        script.broker(&deliver(1, "done"));
        script.client(&[publish("result"), settle(Ack, 1, false)].concat());
        script.lose_client();
        script
    };
    let mut scripts: Vec<_> = (0..40).map(leave).collect();
    let closed = scripts.iter_mut().map(Script::broker_got).filter(|sent| sent == &["Cancel", "ConnectionClose 200"]);
    assert_eq!(closed.count(), 8);
}

#[test]
fn a_requeue_behind_the_fence_is_not_left_to_wait() {
    let mut script = Script::new(|settings| settings.rules.defaults.retry.mode = damper_policy::Mode::Off).consuming();
    let _alarm = script.alarm();
    script.broker(&[deliver(1, "done"), deliver(2, "handed back")].concat());
    script.client(&[publish("result"), settle(Ack, 1, false), settle(Requeue, 2, false)].concat());
    script.lose_client();
    assert_eq!(script.broker_got(), ["Cancel", "ConnectionClose 200"]);
}

#[test]
fn a_channel_that_closes_behind_the_fence_lets_go_at_once() {
    let mut closed = Script::new(|_| {}).consuming();
    let _alarm = closed.alarm();
    closed.broker(&deliver(1, "a"));
    closed.client(&publish("x"));
    closed.client(&close(1, 200, ""));
    closed.broker(&deliver(2, "b"));
    assert_eq!(closed.broker_got(), ["Cancel", "Requeue 1", "Requeue 2"]);

    let mut refused = Script::new(|settings| settings.shed.buffer_bytes = 1).consuming();
    let _alarm = refused.alarm();
    refused.client(&publish("x"));
    refused.client(&publish("y"));
    refused.broker(&deliver(1, "a"));
    refused.client(&close_ok(1));
    assert_eq!(refused.broker_got(), ["Cancel", "Requeue 1"]);
}

#[test]
fn at_a_shutdown_a_no_ack_consumer_is_cancelled_first_and_gets_what_was_on_its_way() {
    let mut script = Script::new(|_| {}).consuming_without_acks();
    script.session.shut_down(script.now);
    script.broker(&delivery_to("n", 1, false, Table::default(), "last"));
    script.wait(500);
    assert_eq!(script.broker_got(), ["Cancel"]);
    assert_eq!(script.client_got(), ["deliver 1 last", "ConnectionClose 320"]);
}

#[test]
fn a_blocked_consumer_is_cut_and_what_may_be_unread_is_sent_again() {
    let mut script = Script::new(|_| {}).consuming_without_acks();
    script.publish_after_a_probe("long ago");
    script.wait(200);
    script.client(&publish("in doubt"));
    script.is_blocked();
    script.wait(10_000);
    script.client(&publish("fenced"));
    script.lose_client();
    assert!(script.session.is_finished());
    assert_eq!(script.broker_got(), ["Publish long ago", "Publish in doubt"]);
    assert_eq!(script.handed_over(), [["Publish in doubt", "Publish fenced"]]);
}

#[test]
fn after_a_clean_close_a_blocked_consumer_is_cut_only_if_waiting_loses_messages() {
    let mut script = Script::new(|_| {}).consuming_without_acks();
    script.publish_after_a_probe("unread");
    script.is_blocked();
    script.client(&close(0, 200, ""));
    script.wait(60_000);
    assert!(script.session.is_done_with_client() && !script.session.is_finished());
    script.broker(&delivery_to("n", 1, false, Table::default(), "lost"));
    assert!(script.session.is_finished());
    assert_eq!(script.handed_over(), [["Publish unread"]]);
}

#[test]
fn a_poll_behind_the_fence_does_not_cost_the_acks() {
    let mut script = Script::new(|_| {}).consuming();
    let alarm = script.alarm();
    script.broker(&deliver(1, "done"));
    script.client(&[publish("result"), settle(Ack, 1, false), call(1, calls::get("q"))].concat());
    script.lose_client();
    drop(alarm);
    script.wait(200);
    assert!(script.broker_got().contains(&"Ack 1".into()));
}

#[test]
fn a_publisher_that_is_spared_a_refusal_leaves_the_room_past_the_buffer_to_others() {
    let mut script = Script::new(|settings| settings.shed.buffer_bytes = 4 << 20).consuming();
    let _alarm = script.alarm();
    script.broker(&deliver(1, "unacked"));
    for _ in 0..200 {
        if script.session.reads_client() {
            script.client(&publish([0; 60_000]));
        }
    }
    assert!((4 << 20..5 << 20).contains(&script.shared.backlog.used()));
}

#[test]
fn a_blocked_publisher_waits_for_the_broker_since_that_harms_nobody() {
    let mut script = Script::new(|_| {});
    script.client(&publish("a"));
    script.is_blocked();
    script.client(&publish("b"));
    script.lose_client();
    script.wait(3_600_000);
    assert!(!script.session.is_finished() && script.parcels.is_empty());
}

#[test]
fn in_a_stall_the_socket_is_cut_only_once_waiting_loses_messages() {
    let mut script = Script::new(|_| {}).consuming_without_acks();
    script.broker_reads = false;
    script.publish_after_a_probe("unsent");
    script.lose_client();
    script.wait(30_000);
    assert!(!script.session.is_finished());
    script.broker(&delivery_to("n", 1, false, Table::default(), "lost"));
    assert!(script.session.is_finished());
    assert_eq!(script.handed_over(), [["Publish unsent"]]);
}

#[test]
fn only_whole_publishes_outside_transactions_are_handed_over() {
    let mut script = Script::new(|settings| settings.shed.unconfirmed = damper_policy::Unconfirmed::Block);
    script.client(&[call(2, calls::open_channel()), call(2, calls::select_transactions())].concat());
    let _alarm = script.alarm();
    let uncommitted = publish_on(2, header_for(b"uncommitted"), b"uncommitted");
    let declare = call(1, calls::declare_queue("new", Default::default()));
    let half = publish("half");
    script.client(&[&publish("a"), &uncommitted, &declare, &publish("b"), &half[..half.len() - 3]].concat());
    script.lose_client();
    script.broker(&close_ok(0));
    assert_eq!(script.handed_over(), [["Publish a"], ["QueueDeclare"], ["Publish b"]]);
}

#[test]
fn a_message_stays_whole_when_another_channel_raises_the_fence() {
    let mut script = Script::new(|_| {});
    let early = publish("early");
    script.client(&call(2, calls::open_channel()));
    let mut script = script.forget();
    let method = Frame::all(&early).next().unwrap().bytes.len();
    script.client(&early[..method]);
    let _alarm = script.alarm();
    script.client(&[&publish_on(2, header_for(b"late"), b"late"), &early[method..]].concat());
    assert_eq!(script.broker_got(), ["Publish early"]);
}

#[test]
fn a_dead_consumer_is_noticed_while_damper_is_not_reading_it() {
    let mut script = Script::new(|settings| settings.shed.buffer_bytes = 100).consuming_without_acks();
    let _alarm = script.alarm();
    script.client(&publish([0; 1000]));
    assert!(!script.session.reads_client());
    script.session.on_client_unreachable();
    script.wait(1);
    assert_eq!(script.broker_got(), ["Cancel", "ConnectionClose 200"]);
}

#[test]
fn a_no_ack_consumer_does_not_wait_for_its_clients_last_copies() {
    let mut script = Script::new(|_| {}).consuming().consuming_without_acks();
    script.broker(&deliver(1, "a"));
    script.client(&settle(Requeue, 1, false));
    script.lose_client();
    assert_eq!(script.broker_got(), ["Cancel"]);
    script.mover(true);
    assert_eq!(script.broker_got(), ["Ack 1", "Cancel", "ConnectionClose 200"]);
}

#[test]
fn a_dismissed_client_that_is_not_read_goes_once_its_consumer_loses_a_message() {
    let mut script = Script::new(|settings| settings.shed.buffer_bytes = 100).consuming_without_acks();
    script.publish_after_a_probe("unread");
    script.is_blocked();
    script.client(&publish([0; 1000]));
    script.wait(10_000);
    script.session.shut_down(script.now);
    script.wait(5000);
    assert!(!script.session.reads_client() && !script.session.is_done_with_client());
    script.broker(&delivery_to("n", 1, false, Table::default(), "lost"));
    assert!(script.session.is_finished());
}

#[test]
fn a_buffer_stays_while_the_broker_ends_its_connections_one_by_one() {
    for is_next in [true, false] {
        let mut blocked = Script::new(|_| {});
        blocked.is_blocked();
        let mut script = Script::on(blocked.shared.clone(), blocked.now);
        script.client(&publish("a"));
        blocked.session.on_broker_lost(blocked.now);
        script.wait(1000);
        script.shared.tidy(script.now);
        script.wait(1000);
        assert_eq!(script.broker_got(), NOTHING);
        if is_next {
            script.broker(&close(0, 320, ""));
            assert_eq!(script.handed_over(), [["Publish a"]]);
        } else {
            script.shared.tidy(script.now);
            script.wait(1);
            assert_eq!(script.broker_got(), ["Publish a"]);
        }
    }
}

#[test]
fn buffered_publishes_outlive_a_broker_that_restarts_but_not_a_fault_of_their_client() {
    for (code, expected) in [(None, 2), (Some(320), 2), (Some(505), 0)] {
        let mut script = Script::new(|_| {});
        let _alarm = script.alarm();
        script.client(&[publish("a"), publish("b")].concat());
        match code {
            Some(code) => script.broker(&close(0, code, "")),
            None => script.session.on_broker_lost(script.now),
        }
        script.client(&close_ok(0));
        assert!(script.session.is_finished());
        assert_eq!(script.parcels.iter().map(|parcel| parcel.publishes).sum::<u32>(), expected);
    }
}
