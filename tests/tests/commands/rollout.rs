//! `pause`, `resume` and `release`.

use damper_tests::{Raw, Vhost, block_on, bodies, eventually};
use lapin::options::ExchangeDeleteOptions;
use serde_json::{Value, json};

use crate::fixtures::{command, damper, exported, fresh_queues, parked, texts};

fn has_exchange(vhost: &Vhost, name: &str) -> bool {
    vhost.broker.try_api("GET", &format!("exchanges/{}/{name}", vhost.name()), Value::Null).is_ok()
}

/// As a sidecar asks.
fn is_paused(vhost: &Vhost) -> bool {
    let if_unused = ExchangeDeleteOptions { if_unused: true, nowait: false };
    block_on(vhost.channel().exchange_delete("q.damper-pause".into(), if_unused)).is_err()
}

fn wait(vhost: &Vhost, diagnosis: Option<&str>, bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    vhost.declare_with("q.damper-wait", json!({ "x-queue-type": "quorum", "x-delivery-limit": 2_000_000_000 }));
    let headers = json!({ "x-damper-diagnosis": diagnosis, "x-damper-attempts": 2 });
    vhost.publish_with("", "q.damper-wait", &parked(headers), bodies);
}

#[test]
fn a_pause_lasts_until_it_is_resumed() {
    let vhost = fresh_queues();
    assert!(damper(&vhost, "resume q").success().contains("not paused"));
    damper(&vhost, "pause q").success();
    assert!(damper(&vhost, "pause q").success().contains("already"));
    assert!(is_paused(&vhost) && is_paused(&vhost));
    damper(&vhost, "resume q").success();
    assert!(!is_paused(&vhost));
}

#[test]
fn a_pause_that_cannot_work_is_an_error() {
    let vhost = fresh_queues();
    for verb in ["pause", "resume", "release"] {
        assert!(damper(&vhost, &format!("{verb} typo")).failure().contains("no queue 'typo'"));
    }
    let error = damper_tests::run(&mut command(&vhost.user(".*", "", ""), "pause q")).failure();
    assert!(error.contains("ACCESS_REFUSED") && !has_exchange(&vhost, "q.damper-pause"), "{error}");
}

#[test]
fn release_moves_everything_and_keeps_the_exchange_while_copies_remain() {
    let vhost = fresh_queues();
    wait(&vhost, None, bodies("m", 1200));
    wait(&vhost, Some("poison"), ["capped"]);
    vhost.publish("q.damper-wait", ["stray"]);
    damper(&vhost, "pause q").success();

    assert!(damper(&vhost, "release q").success().contains("damper release q --remove-exchange"));
    assert!(!vhost.exists("q.damper-wait") && !is_paused(&vhost));
    assert_eq!(exported(&vhost, "q"), ["capped"]);
    damper(&vhost, "release q").success();
    assert!(has_exchange(&vhost, "q.damper"));

    let (strays, back): (Vec<_>, Vec<_>) = vhost.drain("q").into_iter().partition(|message| message.body == "stray");
    assert_eq!((strays.len(), &back[0].headers["x-damper-attempts"]), (1, &json!(2)));
    assert_eq!(texts(back), bodies("m", 1200));
    damper(&vhost, "release q").success();
    assert!(!has_exchange(&vhost, "q.damper") && vhost.exists("q.failed"));
}

#[test]
fn release_refuses_while_a_sidecar_holds_entries() {
    let vhost = fresh_queues();
    wait(&vhost, None, ["held"]);
    let mut sidecar = Raw::connect(&vhost.direct);
    sidecar.consume("q.damper-wait");
    sidecar.delivery();
    assert!(damper(&vhost, "release q").failure().contains("still consumes"));
    drop(sidecar);
    eventually("the sidecar is gone", || vhost.consumers("q.damper-wait") == 0);
    damper(&vhost, "release q").success();
    assert_eq!(texts(vhost.drain("q")), ["held"]);
}

#[test]
fn release_keeps_the_wait_queue_when_the_apps_is_full() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", json!({ "x-max-length": 2, "x-overflow": "reject-publish" }));
    wait(&vhost, None, bodies("m", 5));
    assert!(damper(&vhost, "release q").failure().contains("full"));
    assert_eq!((vhost.depth("q"), vhost.depth("q.damper-wait")), (2, 3));
}

#[test]
fn release_parks_what_has_no_queue_to_return_to() {
    let vhost = Vhost::fresh();
    wait(&vhost, None, ["orphan"]);
    damper(&vhost, "release q").success();
    assert!(!vhost.exists("q.damper-wait") && !has_exchange(&vhost, "q.damper"));
    assert_eq!(exported(&vhost, "q"), ["orphan"]);
}
