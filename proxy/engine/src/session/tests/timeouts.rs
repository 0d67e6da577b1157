//! Consumer timeouts as RabbitMQ 4.3 makes them, and as they go round replicas.

use damper_codec::Outcome::{Ack, Requeue};
use damper_codec::TableBuilder;
use damper_policy::{Mode, Reason};

use super::*;

const HALF_AN_HOUR: u64 = 1_800_000;

fn cancel() -> Vec<u8> {
    basic(basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag: "c".into(), nowait: true }))
}

fn on_4_3(configure: impl FnOnce(&mut Settings)) -> Script {
    let mut script = Script::new(configure).consuming();
    script.session.cx.info.broker_counts_acquisitions = true;
    script
}

#[test]
fn a_cancel_charges_the_oldest_and_its_late_settlement_passes() {
    let mut script = on_4_3(|_| {});
    script.broker(&[deliver(1, "hangs"), deliver(2, "behind")].concat());
    script.wait(HALF_AN_HOUR);
    script.broker(&cancel());
    script.client(&settle(Requeue, 1, false));
    assert_eq!(script.broker_got(), ["Requeue 1"]);
    let mut script = script.consuming();
    script.broker(&[redeliver(3, "hangs"), redeliver(4, "behind")].concat());
    assert_eq!(script.client_got(), ["deliver 3 behind"]);
    let envelope = script.mover(true).envelope;
    assert_eq!((envelope.attempts, envelope.reason), (1, Reason::TimeoutLoop));
}

#[test]
fn a_scheduled_task_and_the_cancel_of_an_older_broker_charge_nobody() {
    let mut task = TableBuilder::default();
    task.text("task", "t").text("eta", "2099-01-01T00:00:00Z");
    for (mut script, headers) in [(on_4_3(|_| {}), task.table()), (Script::new(|_| {}).consuming(), Table::default())] {
        script.broker(&delivery(1, false, headers, "a"));
        script.wait(HALF_AN_HOUR);
        script.broker(&cancel());
        let mut script = script.consuming();
        script.broker(&delivery(2, true, headers, "a"));
        assert!(script.client_got() == ["deliver 2 a"] && script.copies.is_empty());
    }
}

#[test]
fn holding_costs_one_cancel_and_keeps_the_count() {
    let mut script = on_4_3(|settings| {
        let retry = &mut settings.rules.defaults.retry;
        retry.mode = Mode::Hold;
        retry.backoff = Duration::from_secs(100);
    });
    script.broker(&deliver(1, "a"));
    script.client(&settle(Requeue, 1, false));
    script.wait(3000);
    script.broker(&cancel());
    assert_eq!(script.broker_got(), ["Requeue 1"]);
    let mut script = script.consuming();
    script.broker(&redeliver(2, "a"));
    script.wait(1600);
    assert_eq!((script.client_got().len(), script.broker_got()), (0, vec!["Requeue 2".to_owned()]));
}

#[test]
fn a_copy_that_has_timed_out_in_another_sidecar_is_counted_unseen() {
    let mut first = on_4_3(|_| {});
    first.broker(&deliver(1, "hangs"));
    first.wait(HALF_AN_HOUR);
    first.broker(&close(1, 406, "delivery acknowledgement on channel 1 timed out. Timeout value used: -1 ms"));
    let mut first = first.reconnect();
    first.broker(&redeliver(1, "hangs"));
    let copy = first.mover(true);
    let names = copy.queue.names().unwrap();
    let retry = copy.envelope.seal(
        copy.body.message.header(),
        damper_broker::stored::Route::Back,
        &names,
        b"",
        first.now,
        |header| {
            frames(|out| {
                let via = Via::Consumer(b"c");
                let exchange = names.exchange.as_bytes();
                put::delivery(out, 1, &Delivery { via, tag: 1, redelivered: true, exchange, routing_key: b"q" });
                header.write(out, 1);
                put::frame(out, Kind::Body, 1, |out| out.extend(b"hangs"));
            })
        },
    );
    for (later, attempts) in [(60_000, None), (HALF_AN_HOUR, Some(2))] {
        let shared = Rc::new(Shared::new(&Settings::default()));
        let mut other = Script::on(shared, first.now + Duration::from_millis(later)).consuming();
        other.broker(&retry);
        assert_eq!(other.copies.first().map(|copy| copy.envelope.attempts), attempts);
    }
}

#[test]
fn a_message_that_only_waited_in_the_prefetch_is_not_charged() {
    let mut script = Script::new(|_| {}).consuming();
    script.broker(&[deliver(1, "slow"), deliver(2, "behind")].concat());
    script.wait(HALF_AN_HOUR - 60_000);
    script.client(&settle(Ack, 1, false));
    script.wait(60_000);
    script.broker(&close(1, 406, "delivery acknowledgement on channel 1 timed out. Timeout value used: 1800000 ms"));
    let mut script = script.reconnect();
    script.broker(&redeliver(1, "behind"));
    assert!(script.client_got() == ["deliver 1 behind"] && script.copies.is_empty());
}

#[test]
fn silence_is_the_apps_fault_only_while_the_broker_is_heard() {
    for (is_broker_heard, copies) in [(true, 1), (false, 0)] {
        let mut script = Script::new(|_| {}).consuming();
        script.broker(&deliver(1, "a"));
        script.wait(130_000);
        if is_broker_heard {
            script.broker(&frames(put::heartbeat));
        }
        script.session.on_broker_lost(script.now);
        let mut script = script.reconnect();
        script.broker(&redeliver(1, "a"));
        assert_eq!(script.copies.len(), copies);
    }
}

#[test]
fn a_consumer_that_has_timed_out_keeps_its_wait_queue_and_is_protected_when_it_resumes() {
    let mut script = on_4_3(|_| {});
    script.broker(&deliver(1, "hangs"));
    script.wait(HALF_AN_HOUR);
    script.broker(&cancel());
    assert_eq!(script.served, 1);
    script.client(&settle(Ack, 1, false));
    script.broker(&deliver(2, "poison"));
    script.client(&settle(Requeue, 2, false));
    script.wait(50);
    assert_eq!(script.client_got(), ["deliver 1 hangs", "Cancel", "deliver 2 poison"]);
    assert_eq!(script.mover(true).envelope.attempts, 1);
    assert_eq!(script.broker_got(), ["Ack 1", "Ack 2"]);
}

#[test]
fn a_consumer_that_seemed_gone_is_protected_again_from_its_next_delivery() {
    let mut script = on_4_3(|_| {});
    script.broker(&deliver(1, "slow"));
    script.wait(HALF_AN_HOUR);
    // The ack and the notice cross.
    script.client(&settle(Ack, 1, false));
    script.broker(&cancel());
    assert_eq!(script.served, 0);
    script.broker(&deliver(2, "poison"));
    script.client(&settle(Requeue, 2, false));
    script.wait(50);
    assert_eq!(script.served, 1);
    assert_eq!(script.mover(true).envelope.attempts, 1);
}

#[test]
fn a_client_that_answers_the_notice_has_ended_its_consumer() {
    let mut script = on_4_3(|_| {});
    script.broker(&deliver(1, "hangs"));
    script.wait(HALF_AN_HOUR);
    script.broker(&cancel());
    script.client(&cancel_ok("c"));
    assert_eq!(script.served, 0);
    assert_eq!(script.broker_got(), ["CancelOk"]);
}

#[test]
fn a_later_notice_charges_nobody_who_waited_behind_the_first() {
    let mut script = on_4_3(|_| {});
    script.broker(&deliver(1, "hangs"));
    script.wait(HALF_AN_HOUR / 2);
    script.broker(&deliver(2, "behind"));
    for _ in 0..2 {
        script.wait(HALF_AN_HOUR / 2);
        script.broker(&cancel());
    }
    let mut script = script.forget();
    script.client(&settle(Requeue, 2, true));
    script.broker(&[redeliver(3, "hangs"), redeliver(4, "behind")].concat());
    assert_eq!(script.broker_got(), ["Requeue ..=2"]);
    assert_eq!(script.client_got(), ["deliver 3 behind"]);
    assert_eq!(script.copies.len(), 1);
    let timeout = script.copies[0].queue.properties().consumer_timeout;
    assert_eq!(timeout, Some(Duration::from_millis(HALF_AN_HOUR)));
}

#[test]
fn tags_that_wait_their_turn_are_settled_so_that_the_consumer_can_resume() {
    let mut script = on_4_3(|_| {});
    script.broker(&deliver(1, "hangs"));
    script.wait(HALF_AN_HOUR);
    let mut crashed = script.reconnect();
    crashed.broker(&[deliver(1, "a"), deliver(2, "b")].concat());
    crashed.lose_client();

    let mut script = script.forget();
    script.broker(&[redeliver(2, "a"), redeliver(3, "b"), cancel()].concat());
    assert_eq!(script.client_got(), ["Cancel"]);
    assert_eq!(script.broker_got(), ["Requeue 2", "Requeue 3"]);
    assert_eq!(script.served, 1);
}
