//! The harness itself, without damper: other tests mean little if a crash is no crash or an alarm no alarm.

use std::time::Duration;

use damper_codec::Method;
use damper_tests::{Answer, App, PrivateBroker, Raw, Vhost, bodies, eventually, eventually_eq, poison_gets};

#[test]
fn without_damper_a_poison_message_loops() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.publish("q", ["poison"]);
    let app = App::start(&vhost.user("", "", "q"), "q", 1, poison_gets(Answer::Requeue));
    eventually("50 deliveries", || app.seen().len() >= 50);
}

#[test]
fn a_crash_returns_only_what_was_unsettled() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.publish("q", bodies("job", 3));
    let crashes_once =
        |body: &str, sighting| if (body, sighting) == ("job-1", 1) { Answer::Crash } else { Answer::Ack };
    let app = App::start(&vhost.direct, "q", 10, move |message| crashes_once(&message.body, message.sighting));
    eventually_eq("acked", bodies("job", 3), || app.acked());
    assert_eq!(app.attempts("job"), [1, 2, 1]);
}

#[test]
fn a_private_broker_blocks_freezes_and_keeps_its_data() {
    let mut broker = PrivateBroker::start();
    let vhost = broker.vhost();
    vhost.declare("q");
    vhost.publish("q", ["kept"]);

    let mut raw = Raw::connect(&vhost.direct);
    broker.alarm(true);
    raw.publish("nowhere", "");
    assert!(matches!(raw.receive().method(), Method::Blocked { .. }));
    broker.alarm(false);
    assert_eq!(raw.receive().method(), Method::Unblocked);

    raw.confirm_select();
    broker.freeze();
    raw.publish("nowhere", "");
    assert!(raw.try_receive(Duration::from_millis(300)).is_none());
    broker.thaw();
    assert!(matches!(raw.receive().method(), Method::Settle(_)));

    broker.restart();
    assert_eq!(raw.receive().close().unwrap().0, 320);
    assert_eq!(vhost.take("q", 1)[0].body, "kept");
}
