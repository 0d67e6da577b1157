//! `--foreign`: dead letters that the broker or a framework wrote, with no sidecar.

use damper_codec::Outcome;
use damper_tests::{Raw, Vhost, eventually, table};
use lapin::{BasicProperties, ExchangeKind};
use serde_json::{Value, json};

use crate::fixtures::{damper, exported, fed, managed, texts};

fn reject(vhost: &Vhost, queue: &str, count: usize) {
    let mut app = Raw::connect(&vhost.direct);
    for _ in 0..count {
        let tag = app.get(queue).unwrap().tag();
        app.settle(tag, false, Outcome::Discard);
    }
    app.close();
}

fn fail(vhost: &Vhost, headers: Value, body: &str) {
    vhost.publish_with("", "error", &BasicProperties::default().with_headers(table(&headers)), [body]);
}

#[test]
fn a_dead_letter_goes_to_its_queue_alone_and_can_be_dead_lettered_again() {
    let vhost = Vhost::fresh();
    vhost.declare_exchange("shop", ExchangeKind::Fanout);
    vhost.declare_exchange("dlx", ExchangeKind::Direct);
    vhost.declare_with("graveyard", json!({ "x-queue-type": "quorum" }));
    vhost.bind("graveyard", "dlx", "order.created");
    for queue in ["a", "b"] {
        vhost.declare_with(queue, json!({ "x-dead-letter-exchange": "dlx" }));
        vhost.bind(queue, "shop", "");
    }
    let properties = BasicProperties::default().with_headers(table(&json!({ "tenant": 7, "CC": ["b"] })));
    vhost.publish_with("shop", "order.created", &properties, ["one", "two", "three"]);
    ["a", "b"].iter().for_each(|queue| reject(&vhost, queue, 3));
    eventually("they are dead-lettered", || vhost.depth("graveyard") == 6);

    managed(&vhost, "failed list a --foreign --failed-queue graveyard --lift-limit").success();
    assert!(managed(&vhost, "failed list a --foreign").success().contains("3 messages of 'a' in 'graveyard'"));
    assert!(damper(&vhost, "failed purge graveyard --foreign --yes").failure().contains("--failed-queue"));
    let of_a = "a --foreign --failed-queue graveyard";
    fed(&vhost.direct, &format!("failed edit {of_a} --contains two --body - --yes"), "mended").success();
    damper(&vhost, &format!("failed purge {of_a} --contains three --yes")).success();
    damper(&vhost, &format!("failed replay {of_a} --reason rejected")).success();
    assert_eq!(["a", "b", "graveyard"].map(|queue| vhost.depth(queue)), [2, 0, 3]);
    reject(&vhost, "a", 1);
    eventually("its routing key leads it back", || vhost.depth("graveyard") == 4);
    let [back] = &vhost.drain("a")[..] else { panic!("not one") };
    assert_eq!((back.body.as_str(), &back.headers["tenant"]), ("mended", &json!(7)));
    assert!(back.headers.as_object().unwrap().keys().all(|key| !key.contains("death")), "{back:?}");
}

#[test]
fn frameworks_failures_are_grouped_by_exception_and_replayed_without_its_headers() {
    let vhost = Vhost::fresh();
    ["error", "a", "b", "sibling"].iter().for_each(|queue| vhost.declare(queue));
    vhost.declare_exchange("shop", ExchangeKind::Topic);
    vhost.bind("b", "shop", "order.*");
    for number in [17, 4242] {
        let message = format!("Order {number} timed out after {number}0 ms");
        let source = "rabbitmq://host/vhost/a";
        let masstransit =
            json!({ "MT-Fault-InputAddress": source, "MT-Fault-Message": message, "MT-Reason": "fault", "own": 1 });
        fail(&vhost, masstransit, "masstransit");
    }
    let nservicebus = json!({ "NServiceBus.FailedQ": "a", "NServiceBus.ExceptionInfo.Message": "no", "NServiceBus.Retries": "3", "own": 1 });
    fail(&vhost, nservicebus, "nservicebus");
    fail(&vhost, json!({ "rbs2-source-queue": "gone", "rbs2-error-details": "no" }), "rebus");
    let spring =
        json!({ "x-original-exchange": "shop", "x-original-routingKey": "order.paid", "x-exception-message": "no" });
    fail(&vhost, spring, "spring");

    let listed = managed(&vhost, "failed list error --foreign").success();
    assert!(
        listed.lines().any(|line| line.starts_with("2 ") && line.ends_with("Order # timed out after # ms")),
        "{listed}"
    );
    assert_eq!(exported(&vhost, "error --foreign --exception Order"), ["masstransit"; 2]);
    for line in ["purge typo --foreign --all --yes", "purge a --foreign --all --yes", "list typo --foreign"] {
        damper(&vhost, &format!("failed {line}")).failure();
    }
    managed(&vhost, "failed replay a --foreign").success();
    let back = vhost.drain("a");
    for message in &back {
        let keys = Vec::from_iter(message.headers.as_object().unwrap().keys());
        assert_eq!(keys, ["own", "x-damper-replayed-at", "x-damper-replayed-by"]);
    }
    assert_eq!(texts(back), ["masstransit", "masstransit", "nservicebus"]);
    assert!(!vhost.names("exchanges").contains(&"a.damper".to_owned()));

    vhost.bind("sibling", "shop", "#");
    assert!(managed(&vhost, "failed replay b --foreign").success().contains("Replayed 0"));
    managed(&vhost, "failed replay b --foreign --routing-key order.paid --force").success();
    assert_eq!((vhost.drain("b")[0].routing_key.as_str(), vhost.depth("sibling")), ("order.paid", 0));
    assert!(damper(&vhost, "failed replay error --foreign").failure().contains("no queue 'gone'"));
    assert_eq!(exported(&vhost, "error --foreign"), ["rebus"]);
}

#[test]
fn a_guess_never_takes_live_work() {
    let vhost = Vhost::fresh();
    vhost.declare("mail");
    for (queue, ttl) in [("later", 0), ("mail.dlq", 600_000)] {
        vhost.declare_with(
            queue,
            json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "mail", "x-message-ttl": ttl }),
        );
    }
    vhost.publish("later", ["live"]);
    eventually("it arrives", || vhost.depth("mail") == 1);
    assert!(managed(&vhost, "failed purge later --foreign --yes").failure().contains("only a guess"));
    managed(&vhost, "failed purge mail.dlq --foreign --all --yes").success();
    assert!(managed(&vhost, "failed replay mail --foreign").failure().contains("only a guess"));
    assert_eq!(vhost.depth("mail"), 1);
}
