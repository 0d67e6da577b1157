//! From RabbitMQ 4.3 a `basic.reject` counts toward the delivery limit and a `basic.nack` does not, so the broker must
//! get the one that the app used.

use amq_protocol::protocol::tx;
use damper_codec::Outcome::Requeue;
use damper_policy::Mode;

use super::*;

fn holding(settings: &mut Settings) {
    settings.rules.defaults.retry.mode = Mode::Hold;
}

fn with_one_rejected_and_one_nacked(configure: impl FnOnce(&mut Settings)) -> Script {
    let mut script = Script::new(configure).consuming();
    script.session.cx.info.broker_counts_acquisitions = true;
    script.broker(&[deliver(1, "a"), deliver(2, "b")].concat());
    script.client(&[reject(1), settle(Requeue, 2, false)].concat());
    script.forget()
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

#[test]
fn a_hold_ends_with_the_apps_method() {
    let mut script = with_one_rejected_and_one_nacked(holding);
    script.wait(2000);
    assert_eq!(sorted(script.broker_got()), ["Reject 1", "Requeue 2"]);
}

#[test]
fn a_copy_that_fails_ends_in_the_apps_method() {
    let mut script = with_one_rejected_and_one_nacked(|_| {});
    script.wait(50);
    script.mover(false);
    script.mover(false);
    script.wait(2000);
    assert_eq!(sorted(script.broker_got()), ["Reject 1", "Requeue 2"]);
}

#[test]
fn what_is_handed_back_before_a_cancel_keeps_its_method() {
    let mut script = with_one_rejected_and_one_nacked(|_| {});
    script.client(&call(1, calls::cancel("c")));
    assert_eq!(script.broker_got(), ["Reject 1", "Requeue 2", "Cancel"]);
}

#[test]
fn what_is_held_at_a_close_is_requeued_first() {
    let mut script = with_one_rejected_and_one_nacked(holding);
    script.wait(50);
    script.client(&close(1, 200, ""));
    let mut sent = script.broker_got();
    assert_eq!(sent.pop().unwrap(), "ChannelClose 200");
    assert_eq!(sorted(sent), ["Reject 1", "Requeue 2"]);
}

#[test]
fn dampers_own_requeue_of_a_rejected_message_is_a_nack() {
    let mut script = Script::new(|settings| {
        holding(settings);
        settings.rules.defaults.retry.backoff = Duration::from_secs(100);
    })
    .consuming();
    script.broker(&deliver(1, "a"));
    script.client(&reject(1));
    script.wait(3000);
    // A timeout of three seconds makes damper cut its later holds short.
    script.broker(&basic(basic::AMQPMethod::Cancel(basic::Cancel { consumer_tag: "c".into(), nowait: true })));
    script.broker(&redeliver(2, "a"));
    script.wait(1600);
    assert_eq!(script.broker_got(), ["Reject 1", "Requeue 2"]);
}

#[test]
fn a_mass_of_rejects_is_not_joined_into_a_nack() {
    let mut script = Script::new(|_| {}).consuming();
    for tag in 1..=2000 {
        script.broker(&deliver(tag, "a"));
    }
    script.client(&(1..=2000).flat_map(reject).collect::<Vec<_>>());
    script.client(&call(1, calls::cancel("c")));
    assert_eq!(script.broker_got().iter().filter(|line| line.starts_with("Reject")).count(), 2000);
}

#[test]
fn in_a_transaction_the_method_is_that_of_the_committed_settlement() {
    let mut script = Script::new(holding).consuming();
    script.broker(&[deliver(1, "a"), deliver(2, "b")].concat());
    script.client(&[call(1, calls::select_transactions()), reject(1), call(1, calls::roll_back())].concat());
    script.client(&[settle(Requeue, 1, false), reject(2), call(1, calls::commit())].concat());
    script.wait(2000);
    let mut script = script.forget();
    script.broker(&call(1, AMQPClass::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {}))));
    assert_eq!(sorted(script.broker_got()), ["Reject 2", "Requeue 1", "TxCommit"]);
}
