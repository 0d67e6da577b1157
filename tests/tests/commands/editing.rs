//! `failed edit`.

use damper_tests::{Answer, App, Args, Ran, Raw, Relay, Vhost, eventually, eventually_eq, run, sorted};
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use serde_json::json;

use crate::fixtures::{command, damper, dampers_arguments, exported, fed, fresh_queues, objects, park, parked, texts};
use crate::searching::packed;

fn in_editor(vhost: &Vhost, editor: &str, arguments: &str) -> Ran {
    run(command(&vhost.direct, &format!("failed edit q {arguments}")).env("EDITOR", editor))
}

#[test]
fn exactly_one_message_is_mended_and_replayed_once() {
    let vhost = fresh_queues();
    park(&vhost, json!({ "tenant": 7, "trace": "t" }), ["a-1", "a-2", "b"]);
    let edit = |arguments: &str, body: &str| fed(&vhost.direct, &format!("failed edit q {arguments}"), body);
    let refusals = [
        ("--contains a- --limit 1 --body - --yes", "x", "2 messages match"),
        ("--contains z --body - --yes", "x", "no message"),
        ("--contains b --body -", "x", "add --yes"),
        ("--contains b --body - --yes", "\n", "is empty"),
        ("--contains b --body - --yes", "b", "as it was"),
        ("--contains b --set-header tenant=x --yes", "", "keeps its type"),
        ("--contains b --set-header x-damper-queue=other --yes", "", "cannot be edited"),
        ("--contains b --set-header tenant=8", "no\n", "nothing was changed"),
    ];
    for (arguments, body, expected) in refusals {
        assert!(edit(arguments, body).failure().contains(expected), "{arguments}");
    }
    edit(
        "--contains a-1 --body - --set-header tenant=8 --set-header new=1 --remove-header trace --yes",
        "\u{feff}mended",
    )
    .success();
    damper(&vhost, "failed replay q").success();
    let back = vhost.take("q", 3);
    let headers = ["tenant", "new", "trace", "x-damper-edited-by", "x-damper-replayed-by"]
        .map(|key| back[2].headers[key].clone());
    assert_eq!(headers, [json!(8), json!("1"), json!(null), json!(vhost.direct.user), json!(vhost.direct.user)]);
    assert_eq!(texts(back), ["a-2", "b", "mended"]);
}

#[test]
fn an_editor_gets_the_unpacked_body_and_its_habits_are_undone() {
    let vhost = fresh_queues();
    park(
        &vhost,
        json!({ "tenant": "old" }),
        [packed(GzEncoder::new(&br#"{"amount":"1,5"}"#[..], Compression::fast()))],
    );
    let typed = r#"f() { printf '\357\273\277%s\r\n' "$(sed s/,/./ "$1")" > "$1"; }; f"#;
    assert!(in_editor(&vhost, "false", "--yes").failure().contains("nothing was changed"));
    let declined = in_editor(&vhost, "sed -i s/}//", "--contains amount").failure();
    assert!(declined.contains("was JSON") && declined.contains("What you typed is kept"), "{declined}");
    in_editor(&vhost, typed, "--yes").success();
    in_editor(&vhost, "sed -i s/old/new/", "--edit-headers --yes").success();
    assert_eq!(objects(damper(&vhost, "failed export q --header tenant=new")).len(), 1);
    let stored = Raw::connect(&vhost.direct).get("q.failed").unwrap().data();
    assert_eq!(packed(GzDecoder::new(&stored[..])), br#"{"amount":"1.5"}"#);
}

#[test]
fn a_message_in_a_full_queue_can_be_mended() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.declare_with("q.failed", dampers_arguments(3));
    park(&vhost, json!({}), ["a", "b", "c"]);
    fed(&vhost.direct, "failed edit q --contains b --body - --yes", "mended").success();
    assert_eq!(sorted(exported(&vhost, "q")), ["a", "c", "mended"]);
}

#[test]
fn a_body_in_the_encoding_of_amqp_1_0_is_not_edited() {
    let vhost = fresh_queues();
    let encoded = b"\x00\x53\x77\xa1\x02hi";
    vhost.publish_with("", "q.failed", &parked(json!({})).with_type("amqp-1.0".into()), [encoded]);
    assert!(fed(&vhost.direct, "failed edit q --body - --yes", "mended").failure().contains("disconnect"));
    assert!(in_editor(&vhost, "false", "--yes").failure().contains("disconnect"));
    damper(&vhost, "failed edit q --set-header a=b --yes").success();
    assert_eq!(vhost.take("q.failed", 1)[0].data, encoded);
}

/// The failed queue holds `m-0`, `broken` and its replacement `mended`, all of which an outage parked.
fn with_an_edit_cut_off() -> Vhost {
    cut_off_an_edit(fresh_queues())
}

fn cut_off_an_edit(vhost: Vhost) -> Vhost {
    park(&vhost, json!({ "x-damper-diagnosis": "outage" }), ["m-0", "broken"]);
    // The first ack is the original's.
    let relay = Relay::cutting_at(&vhost.direct, &[0, 60, 0, 80]);
    fed(&relay.endpoint, "failed edit q --contains broken --body - --yes", "mended").failure();
    eventually("both are there", || vhost.depth("q.failed") == 3);
    vhost
}

/// With `basic.get`. The cut may have changed their order. Returns the client and the tags of what it holds.
fn hold_all_but_the_mended(vhost: &Vhost) -> (Raw, Vec<u64>) {
    let mut raw = Raw::connect(&vhost.direct);
    let mut held = Vec::new();
    for message in [(); 3].map(|()| raw.get("q.failed").unwrap()) {
        if message.body() == "mended" {
            raw.send(Args::reject(message.tag(), true));
        } else {
            held.push(message.tag());
        }
    }
    eventually("the mended message is back", || vhost.depth("q.failed") == 1);
    (raw, held)
}

#[test]
fn after_an_edit_that_was_cut_off_a_look_shows_one_message_and_a_replay_sends_one() {
    let vhost = with_an_edit_cut_off();
    assert!(damper(&vhost, "failed list q").stderr.contains("was cut off"));
    assert_eq!(sorted(exported(&vhost, "q")), ["m-0", "mended"]);
    assert_eq!(exported(&vhost, "q --contains broken"), [""; 0]);
    assert_eq!(vhost.depth("q.failed"), 3, "a look removes nothing");

    assert!(damper(&vhost, "failed replay q --contains broken").success().contains("Replayed 0"));
    assert!(!damper(&vhost, "failed replay q").stderr.contains("cut off"));
    assert_eq!(sorted(texts(vhost.drain("q"))), ["m-0", "mended"]);
}

#[test]
fn nothing_is_moved_while_another_client_may_hide_half_of_an_edit_that_was_cut_off() {
    for kind in ["quorum", "classic"] {
        let vhost = Vhost::fresh();
        vhost.declare("q");
        vhost.declare_with("q.failed", json!({ "x-queue-type": kind }));
        vhost.policy("ops", "failed", json!({ "delivery-limit": 2_000_000_000 }));
        let vhost = cut_off_an_edit(vhost);
        let (poller, _) = hold_all_but_the_mended(&vhost);

        assert!(damper(&vhost, "failed replay q --force").failure().contains("may be hidden"), "{kind}");
        assert_eq!(vhost.depth("q"), 0);
        poller.close();
        eventually("the messages are back", || vhost.depth("q.failed") == 3);
        damper(&vhost, "failed replay q").success();
        assert_eq!(sorted(texts(vhost.drain("q"))), ["m-0", "mended"]);
    }
}

#[test]
fn an_edit_that_was_cut_off_after_its_original_went_holds_nothing_up() {
    let vhost = with_an_edit_cut_off();
    let (mut raw, tags) = hold_all_but_the_mended(&vhost);
    for tag in tags {
        raw.ack(tag);
    }
    raw.close();
    eventually("the queue has no reader", || vhost.consumers("q.failed") == 0 && vhost.depth("q.failed") == 1);
    damper(&vhost, "failed replay q").success();
    assert_eq!(texts(vhost.drain("q")), ["mended"]);
}

#[test]
fn a_purge_and_a_release_finish_an_edit_that_was_cut_off() {
    for (line, left) in [("failed purge q --contains mended --yes", &["m-0"][..]), ("release q", &["m-0", "mended"])] {
        let vhost = with_an_edit_cut_off();
        damper(&vhost, line).success();
        assert_eq!(sorted(texts(vhost.drain("q.failed"))), left, "{line}");
    }
}

#[test]
fn auto_replay_waits_until_an_edit_that_was_cut_off_is_finished() {
    let vhost = with_an_edit_cut_off();
    let sidecar = vhost.damper("[failed]\nauto_replay = true\n");
    let app = App::start(&sidecar.endpoint, "q", 10, |_| Answer::Ack);
    let replayed = || {
        vhost.publish("q", ["traffic"]);
        sorted(app.acked().into_iter().filter(|body| body != "traffic"))
    };
    eventually("the sidecar says why it waits", || {
        replayed().is_empty() && sidecar.log().contains("an edit in 'q.failed' was cut off")
    });
    damper(&vhost, "failed replay q --id none").success();
    eventually_eq("replayed", ["m-0", "mended"], replayed);
}

#[test]
fn finishing_one_edit_spares_an_original_that_was_imported_after_another() {
    let vhost = Vhost::fresh();
    ["q", "q.failed"].iter().for_each(|queue| vhost.declare(queue));
    park(&vhost, json!({}), ["a", "b"]);
    let saved = damper(&vhost, "failed export q --contains a").success();
    fed(&vhost.direct, "failed edit q --contains a --body - --yes", "A").success();
    fed(&vhost.direct, "failed import q", saved).success();
    let relay = Relay::cutting_at(&vhost.direct, &[0, 60, 0, 80]);
    fed(&relay.endpoint, "failed edit q --contains b --body - --yes", "B").failure();
    damper(&vhost, "failed replay q").success();
    assert_eq!(sorted(texts(vhost.drain("q"))), ["A", "B", "a"]);
    assert!(damper(&vhost, "audit").success().contains("the original of an edit that was cut off"));
}
