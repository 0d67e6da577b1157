//! Spring's error queue, which several services share and whose messages name no queue.

use damper_tests::{Console, Vhost, block_on, table};
use lapin::{BasicProperties, ExchangeKind};
use serde_json::json;

use crate::fixtures::{damper, fed, managed, texts};

const OF_BILLING: &str = "billing --foreign --failed-queue billing.errors";

/// The error queue's name suggests an owner, which proves nothing.
fn shop() -> Vhost {
    let vhost = Vhost::fresh();
    ["billing", "mail", "billing.errors"].iter().for_each(|queue| vhost.declare(queue));
    vhost
}

/// Its body is its key.
fn fail(vhost: &Vhost, exchange: &str, key: &str) {
    let headers = json!({ "x-original-exchange": exchange, "x-original-routingKey": key, "x-exception-message": "no" });
    vhost.publish_with("", "billing.errors", &BasicProperties::default().with_headers(table(&headers)), [key]);
}

fn bind_exchange(vhost: &Vhost, source: &str, destination: &str, key: &str) {
    let channel = vhost.channel();
    let (options, arguments) = Default::default();
    block_on(channel.exchange_bind(destination.into(), source.into(), key.into(), options, arguments)).unwrap();
}

#[test]
fn without_the_bindings_nothing_is_taken_until_the_operator_vouches_for_a_key() {
    let vhost = shop();
    for queue in ["billing", "mail"] {
        vhost.bind(queue, "amq.direct", queue);
        fail(&vhost, "amq.direct", queue);
    }
    for line in ["replay", "purge --yes"] {
        let ran = damper(&vhost, &format!("failed {line} {OF_BILLING} --force --management off"));
        assert!(
            ran.stderr.contains("2 messages stayed") && ran.stderr.contains("--routing-key billing --force"),
            "{ran:?}"
        );
    }
    let edit = format!("failed edit {OF_BILLING} --contains mail --body - --yes --force --management off");
    assert!(fed(&vhost.direct, &edit, "mended").failure().contains("2 messages stayed"));

    let console = Console::start(&vhost.direct, &["--management", "off"]);
    let place = json!({ "queue": "billing.errors", "dead_letters": true });
    console.call("open", place.clone());
    console.await_tasks();
    let look = console.call("page", json!({ "place": place }))["look"]["number"].clone();
    let replay =
        json!({ "place": place, "selection": {}, "look": look, "count": 2, "action": "replay", "watch_seconds": 0 });
    console.call("act-on-messages", replay);
    console.await_tasks();
    assert!(console.call("tasks", json!({})).to_string().contains("2 messages stayed"));
    assert_eq!(["billing", "mail", "billing.errors"].map(|queue| vhost.depth(queue)), [0, 0, 2]);

    damper(&vhost, &format!("failed replay {OF_BILLING} --routing-key billing --force --management off")).success();
    assert_eq!(texts(vhost.drain("billing")), ["billing"]);
    assert_eq!(texts(vhost.drain("billing.errors")), ["mail"]);
}

#[test]
fn routes_are_followed_through_other_exchanges_and_no_further_than_is_sure() {
    let vhost = shop();
    for exchange in ["front", "back"] {
        vhost.declare_exchange(exchange, ExchangeKind::Topic);
    }
    vhost.declare_exchange("unrouted", ExchangeKind::Direct);
    vhost.policy("catch", "^front$", json!({ "alternate-exchange": "unrouted" }));
    bind_exchange(&vhost, "front", "back", "far.*");
    bind_exchange(&vhost, "back", "front", "#");
    for queue in ["billing", "mail"] {
        vhost.bind(queue, "back", &format!("far.{queue}"));
        vhost.bind(queue, "unrouted", &format!("stray.{queue}"));
    }
    vhost.bind("billing", "front", "far.both");
    vhost.bind("mail", "back", "far.both");
    vhost.bind("billing", "amq.headers", "by-header");
    for key in ["far.billing", "far.mail", "stray.billing", "stray.mail", "far.both", "unbound"] {
        fail(&vhost, "front", key);
    }
    fail(&vhost, "amq.headers", "by-header");
    fail(&vhost, "billing.damper", "replayed");

    let ran = managed(&vhost, &format!("failed replay {OF_BILLING}"));
    assert!(ran.stderr.contains("3 messages stayed"), "{ran:?}");
    assert_eq!(texts(vhost.drain("billing")), ["far.billing", "stray.billing", "replayed"]);

    managed(&vhost, &format!("failed replay {OF_BILLING} --routing-key far.mail --force")).success();
    managed(&vhost, &format!("failed purge {OF_BILLING} --yes --force")).success();
    managed(&vhost, &format!("failed replay {OF_BILLING} --force")).success();
    assert_eq!(vhost.depth("billing"), 0);
    managed(&vhost, &format!("failed replay {OF_BILLING} --routing-key far.both --force")).success();
    assert_eq!(texts(vhost.drain("billing")), ["far.both"]);
    assert_eq!(texts(vhost.drain("billing.errors")), ["far.mail", "stray.mail", "unbound", "by-header"]);
}
