use std::collections::BTreeSet;
use std::time::Duration;

use damper_tests::{Console, Relay, Vhost, bodies, damper_command, eventually, run, stays, table};
use lapin::BasicProperties;
use serde_json::{Value, json};

use super::fixtures::{FAILED, console, fresh_queues, open_q, park};
use crate::browser::Browser;

const COUNT: usize = 40;

/// With `COUNT` parked.
fn begin_slow_replay(vhost: &Vhost, console: &Console, rate: u32) -> Browser {
    park(vhost, "outage", bodies("m", COUNT));
    let mut browser = open_q(console);
    browser.follow(&[
        "click Replay",
        "click All",
        &format!("fill rate {rate}"),
        "fill watch 0",
        "click Replay",
        "see messages replayed",
    ]);
    browser
}

#[track_caller]
fn assert_nothing_lost(vhost: &Vhost) {
    eventually("the queue is let go", || {
        vhost.consumers(FAILED) == 0 && vhost.depth("q") + vhost.depth(FAILED) >= COUNT
    });
    let all = [vhost.drain("q"), vhost.drain(FAILED)].concat().into_iter().map(|it| it.body);
    assert_eq!(BTreeSet::from_iter(all), BTreeSet::from_iter(bodies("m", COUNT)));
}

#[test]
fn it_wants_loopback_its_token_its_own_name_and_its_own_origin() {
    let vhost = fresh_queues();
    let (console, other) = (console(&vhost, &[]), console(&vhost, &[]));
    let Console { address, token, .. } = &console;
    let status = |headers: String| console.request(&format!("POST /api/overview HTTP/1.1\r\n{headers}"), "{}").0;
    let statuses = [
        format!("Host: {address}\r\nAuthorization: Bearer {token}\r\nOrigin: http://{address}"),
        format!("Host: {address}"),
        format!("Host: {address}\r\nAuthorization: Bearer {}", other.token),
        format!("Host: localhost.example.org\r\nAuthorization: Bearer {token}"),
        format!("Host: {address}\r\nAuthorization: Bearer {token}\r\nOrigin: http://{}", other.address),
    ];
    assert_eq!(statuses.map(status), [200, 401, 401, 403, 403]);
    assert_eq!(console.request(&format!("GET /exports/guess HTTP/1.1\r\nHost: {address}"), "").0, 404);
    let everywhere = run(damper_command().args(["console", "--listen", "0.0.0.0:0", "--url", &vhost.direct.url()]));
    assert!(everywhere.failure().contains("only on loopback"));

    let mut browser = Browser::open(&format!("http://{address}/#/queue?name=q"));
    browser.await_text("needs its link");
    assert!(!browser.shows(vhost.name()));
}

#[test]
fn read_only_is_kept_by_the_process_and_not_only_by_the_page() {
    let vhost = fresh_queues();
    park(&vhost, "poison", ["m"]);
    let console = console(&vhost, &["--read-only"]);
    let mut browser = open_q(&console);
    browser.follow(&["see read-only", "see 1 message"]);
    assert_eq!(browser.look()["enabled"], json!(["Theme: auto", "Read again", "Export"]));
    for action in ["replay", "purge", "edit", "retry", "pause", "resume"] {
        let request = json!({
            "place": { "queue": "q" }, "selection": {}, "look": 1, "count": 1, "action": action, "watch_seconds": 0,
            "confirmation": "q", "body": "x",
        });
        let call = if ["replay", "purge", "edit"].contains(&action) { "act-on-messages" } else { "act-on-queue" };
        assert_eq!(console.try_call(call, request).0, 403, "{action}");
    }
    assert_eq!((vhost.depth(FAILED), vhost.exists("damper.audit")), (1, false));
}

#[test]
fn a_delivery_limit_stops_a_reading_until_it_is_lifted_which_read_only_cannot() {
    let vhost = fresh_queues();
    park(&vhost, "poison", ["m"]);
    vhost.policy("ops", "failed", json!({ "delivery-limit": 1 }));
    let read_only = console(&vhost, &["--read-only"]);
    let mut browser = open_q(&read_only);
    browser.await_text("has a delivery limit of 1");
    assert!(!browser.shows("Lift the limit"));
    assert_eq!(read_only.try_call("lift-limit", json!({ "place": { "queue": "q" }, "queue": FAILED })).0, 403);

    let writable = console(&vhost, &[]);
    browser.follow(&[&format!("goto {}", writable.link), "click q", "click Lift the limit", "click Lift it"]);
    browser.follow(&["see has no delivery limit now", "see Requeued until the cap"]);
    assert_eq!(vhost.take(FAILED, 1)[0].headers["x-delivery-count"], 1);
}

#[test]
fn bodies_headers_and_names_stay_text_and_the_password_stays_behind() {
    let vhost = Vhost::fresh();
    let hostile = "<img src=x onerror=alert(1)>\u{202e}&?#/";
    let queue = format!("{hostile}.dlq");
    let login = vhost.user(".*", ".*", ".*");
    vhost.tag(&login, "management");
    [hostile, &queue].iter().for_each(|name| vhost.declare(name));
    let headers =
        json!({ hostile: hostile, "rbs2-source-queue": hostile, "rbs2-error-details": "<script>alert()</script>" });
    let properties = BasicProperties::default().with_message_id(hostile.into()).with_headers(table(&headers));
    vhost.publish_with("", &queue, &properties, [json!({ hostile: "</pre><iframe>" }).to_string()]);
    let console = Console::start(&login, &["--management", vhost.management()]);
    let mut browser = Browser::open(&console.link);
    let steps = [
        ["click .dlq", "see <script>alert()</script>"],
        ["click <iframe>", r#"see \u202e&?#/": "</pre><iframe>""#],
        ["click Replay", r"see back to <img src=x onerror=alert(1)>\u202e"],
        ["fill watch 0", "click Replay"],
        ["see Replayed 1 message", "click Receipts"],
        ["see replay <img", &format!("secret {}", login.password)],
    ];
    for steps in steps {
        browser.follow(&steps);
        let seen = browser.look();
        let count = |tag: &str| seen["tags"].as_array().unwrap().iter().filter(|it| *it == tag).count();
        assert_eq!((["img", "script", "iframe"].map(count), &seen["errors"]), ([1, 0, 0], &json!([])));
        let is_own = |asked: &Value| asked.as_str().unwrap().starts_with(&format!("http://{}/", console.address));
        assert!(seen["requests"].as_array().unwrap().iter().all(is_own));
    }
}

#[test]
fn an_open_tab_neither_holds_the_queue_nor_reads_it_again() {
    let vhost = fresh_queues();
    park(&vhost, "poison", bodies("m", 30));
    let tap = Relay::tap(&vhost.direct);
    let console = Console::start(&tap.endpoint, &["--management", vhost.management()]);
    let mut browser = open_q(&console);
    let reads =
        || tap.recordings().iter().filter(|it| it.from_client.windows(14).any(|it| it == b"damper-command")).count();
    browser.follow(&[
        "press /",
        "type m-1",
        "see messages with",
        "click m-1",
        "see History",
        "reload",
        "see History",
        "click q",
    ]);
    stays(Duration::from_secs(6), "the queue is left alone", || {
        (reads(), vhost.consumers(FAILED), vhost.depth(FAILED)) == (1, 0, 30)
    });
}

#[test]
fn an_action_outlives_its_tab() {
    let vhost = fresh_queues();
    let console = console(&vhost, &[]);
    drop(begin_slow_replay(&vhost, &console, 8));
    Browser::open(&console.link).follow(&["click q", &format!("see Replayed {COUNT} messages")]);
    assert_eq!((vhost.depth("q"), vhost.depth(FAILED)), (COUNT, 0));
}

#[test]
fn a_console_that_is_killed_or_interrupted_in_an_action_loses_nothing() {
    for signal in ["KILL", "INT"] {
        let vhost = fresh_queues();
        let mut console = console(&vhost, &[]);
        let mut browser = begin_slow_replay(&vhost, &console, 1);
        console.signal(signal);
        assert_eq!(console.process.wait().unwrap().success(), signal == "INT");
        browser.await_text("The console is not answering");
        assert_nothing_lost(&vhost);
    }
}

#[test]
fn losing_the_broker_in_an_action_loses_nothing_and_is_said() {
    let vhost = fresh_queues();
    let relay = Relay::to(&vhost.direct);
    let console = Console::start(&relay.endpoint, &["--management", vhost.management()]);
    let mut browser = begin_slow_replay(&vhost, &console, 1);
    drop(relay);
    browser.follow(&["see The rest are still parked", "see These are the last figures"]);
    assert_nothing_lost(&vhost);
}

#[test]
fn a_second_operator_is_told_that_the_queue_is_busy() {
    let vhost = fresh_queues();
    let [first, second] = [(); 2].map(|()| console(&vhost, &[]));
    let mut browser = begin_slow_replay(&vhost, &first, 1);
    browser.act("click Export");
    let replayed = vhost.depth("q");
    eventually("the dialog's count is out of date", || vhost.depth("q") >= replayed + 3);
    browser.follow(&["click Export", "see Busy: the replay of 'q.failed' is still running"]);
    browser.follow(&[&format!("goto {}", second.link), "click q", "see Busy: another operator"]);
    first.signal("INT");
    eventually("the first lets go", || vhost.consumers(FAILED) == 0);
    browser.follow(&["click Read again", "see Requeued until the cap"]);
}

#[test]
fn live_work_is_not_passed_off_as_failures() {
    let vhost = Vhost::fresh();
    ["q", FAILED].iter().for_each(|queue| vhost.declare(queue));
    vhost.publish(FAILED, ["a\rb"]);
    let console = console(&vhost, &[]);
    let mut browser = open_q(&console);
    browser.follow(&[
        "see No failed messages",
        "see 1 message that this queue did not fail",
        "click q.failed",
        "click Purge",
    ]);
    browser.follow(&[
        "see This may be live work",
        "click Cancel",
        "click no id",
        "click Edit",
        "see line breaks that a browser",
    ]);
}
