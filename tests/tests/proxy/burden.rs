//! What damper costs the broker while nothing fails, and what it leaves behind.

use std::thread;
use std::time::Duration;

use damper_codec::{Frame, Method};
use damper_tests::{
    Answer, App, Args, Damper, QUICK, Raw, Relay, Vhost, bodies, eventually, eventually_eq, poison_gets, stays,
};

use crate::incident::{FAILED, WAIT, await_waiting, consumer, fails_once, retry, scene};

fn beside_q(vhost: &Vhost) -> Vec<String> {
    damper_tests::sorted(
        [vhost.names("queues"), vhost.names("exchanges")].concat().into_iter().filter(|it| it.starts_with("q.")),
    )
}

#[test]
fn a_healthy_queue_gets_nothing_and_no_further_call() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let tap = Relay::tap(&vhost.direct);
    let damper = Damper::start(&tap.endpoint, "[retry]\nstalled_after = \"1s\"");
    let app = App::start(&damper.endpoint, "q", 10, |_| Answer::Ack);
    vhost.publish("q", bodies("job", 10));
    eventually_eq("successes", 10, || app.acked().len());
    eventually("it has looked", || damper.get("/metrics").1.contains("damper_failed_messages{"));
    thread::sleep(Duration::from_secs(2));
    let calls = || {
        let side = tap.recordings().remove(1).from_client;
        // Channel 1 probes for alarms, in a transaction that is rolled back.
        Frame::all(&side[8..]).filter(|frame| frame.channel > 1).count()
    };
    let before = calls();
    stays(Duration::from_secs(5), "the side connection is quiet", || calls() == before);
    assert_eq!(beside_q(&vhost), [""; 0]);
}

#[test]
fn the_wait_queue_comes_with_the_first_retry_and_the_failed_queue_with_the_first_parking() {
    let (vhost, damper) = scene(QUICK);
    let app =
        App::start(&damper.endpoint, "q", 10, |it| if it.body == "poison" { Answer::Requeue } else { fails_once(it) });
    vhost.publish("q", ["flaky"]);
    eventually_eq("successes", 1, || app.acked().len());
    assert_eq!(beside_q(&vhost), ["q.damper", WAIT]);
    vhost.publish("q", ["poison"]);
    assert_eq!(vhost.take(FAILED, 1).len(), 1);
}

#[test]
fn a_sidecar_that_saw_no_failure_finishes_what_another_left() {
    let (vhost, first) = scene(&retry(3, "4s"));
    let second = vhost.damper(&retry(3, "4s"));
    let mut failing = consumer(&first.endpoint, 1);
    vhost.publish("q", ["job"]);
    let tag = failing.delivery().tag();
    let app = App::start(&second.endpoint, "q", 1, |_| Answer::Ack);
    eventually("it has looked", || second.get("/metrics").1.contains("damper_failed_messages{"));
    failing.requeue(tag);
    eventually("it is copied", || vhost.exists(WAIT) && vhost.consumers(WAIT) == 2);
    drop((failing, first));
    eventually("the retry succeeds", || !app.acked().is_empty());
}

#[test]
fn a_login_that_has_lost_the_default_exchange_still_uses_its_wait_queue() {
    let (vhost, first) = scene(QUICK);
    let app = App::start(&first.endpoint, "q", 10, fails_once);
    vhost.publish("q", ["flaky"]);
    eventually_eq("successes", 1, || app.acked().len());
    drop((app, first));
    let second = vhost.damper(QUICK);
    let app = App::start(&second.endpoint_for(&vhost.user("^q", "^q", "^q")), "q", 10, fails_once);
    vhost.publish("q", ["flaky"]);
    eventually_eq("successes", 1, || app.acked().len());
    assert_eq!(second.metric("damper_hold_fallbacks_total", &[]), 0.0, "{}", second.log());
}

#[test]
fn a_login_without_the_default_exchange_or_news_retries_and_parks() {
    let (vhost, damper) = scene(QUICK);
    let login = vhost.user(r"^q\.", r"^q($|\.)", r"^q($|\.)");
    let _app = App::start(&damper.endpoint_for(&login), "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison"]);
    assert_eq!(vhost.take(FAILED, 1)[0].headers["x-damper-attempts"], 3);
    assert!(!damper.log().contains("permission"), "{}", damper.log());
    let checked = damper.run(&["check", "q", "--url", &login.url()]).success();
    assert!(checked.contains("^(damper[.]news[.].*)$") && checked.contains("add ^amq[.]default$"), "{checked}");
}

#[test]
fn a_deleted_queue_takes_along_what_is_empty() {
    const IF_UNUSED: u8 = 1;
    for (flags, keeps_parked) in [(0, false), (IF_UNUSED, false), (0, true)] {
        let (vhost, damper) = scene(QUICK);
        let mut app = App::start(&damper.endpoint, "q", 10, poison_gets(Answer::Requeue));
        vhost.publish("q", ["poison"]);
        eventually_eq("parked", 1, || vhost.depth(FAILED));
        (!keeps_parked).then(|| vhost.drain(FAILED));
        app.stop();
        Raw::connect(&damper.endpoint).expect(Args::method(50, 40).u16(0).short("q").u8(flags));
        eventually_eq("what is left", Vec::from_iter(keeps_parked.then_some(FAILED)), || beside_q(&vhost));
        assert_eq!(vhost.depth(FAILED), usize::from(keeps_parked));
    }
}

#[test]
fn a_conditional_delete_keeps_what_waits() {
    let (vhost, damper) = scene(&retry(3, "10m"));
    let mut app = App::start(&damper.endpoint, "q", 10, |_| Answer::Requeue);
    vhost.publish("q", ["job"]);
    await_waiting(&vhost, 1);
    app.stop();
    Raw::connect(&damper.endpoint).expect(Args::method(50, 40).u16(0).short("q").u8(1));
    stays(Duration::from_secs(3), "the wait queue stays", || vhost.exists(WAIT));
}

#[test]
fn no_probe_consumes_the_apps_queue() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let tap = Relay::tap(&vhost.direct);
    let damper = Damper::start(&tap.endpoint, QUICK);
    let _app = App::start(&damper.endpoint, "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison"]);
    vhost.take(FAILED, 1);
    let side = tap.recordings().remove(1).from_client;
    let consumes_q = |method| matches!(method, Method::Consume(consume) if consume.queue == b"q");
    assert!(!Frame::all(&side[8..]).filter_map(Frame::method).any(consumes_q));
}

#[test]
fn a_streams_header_does_not_switch_a_queue_off() {
    let (vhost, damper) = scene(QUICK);
    let login = vhost.user(r"^q\.", r"^q($|\.)", r"^q($|\.)");
    let _app = App::start(&damper.endpoint_for(&login), "q", 1, |_| Answer::Requeue);
    let headers = damper_tests::table(&serde_json::json!({ "x-stream-offset": 7 }));
    vhost.publish_with("", "q", &lapin::BasicProperties::default().with_headers(headers), ["poison"]);
    assert_eq!(vhost.take(FAILED, 1).len(), 1);
}

#[test]
fn a_pause_of_which_no_news_came_stops_the_first_retry() {
    thread::scope(|scope| {
        for mode in ["wait", "hold"] {
            scope.spawn(move || {
                let (vhost, damper) = scene(&format!("{}mode = \"{mode}\"", retry(3, "1ms")));
                let login = vhost.user(r"^q", r"^q", r"^q");
                let app = App::start(&damper.endpoint_for(&login), "q", 1, |_| Answer::Requeue);
                eventually("it has looked", || damper.get("/metrics").1.contains("damper_failed_messages{"));
                damper.run(&["pause", "q", "--url", &vhost.direct.url()]).success();
                thread::sleep(Duration::from_secs(5));
                vhost.publish("q", ["poison"]);
                damper.await_log("retries are paused");
                stays(Duration::from_secs(1), "there is no retry", || app.seen().len() == 1);
            });
        }
    });
}

#[test]
fn a_wait_queue_of_the_other_type_is_used_as_it_is() {
    for types in [["classic", "quorum"], ["quorum", "classic"]] {
        let vhost = Vhost::fresh();
        vhost.declare("q");
        for queue_type in types {
            let damper = vhost.damper(&format!("{}queue_type = \"{queue_type}\"", retry(3, "10ms")));
            let app = App::start(&damper.endpoint, "q", 10, fails_once);
            vhost.publish("q", [queue_type]);
            eventually("the retry succeeds", || app.acked().iter().any(|body| body == queue_type));
            assert_eq!(damper.metric("damper_hold_fallbacks_total", &[]), 0.0, "{}", damper.log());
        }
        assert_eq!(vhost.queue_info(WAIT)["type"], types[0]);
    }
}

#[test]
fn a_failed_queue_whose_last_message_a_poller_holds_is_kept() {
    thread::scope(|scope| {
        for queue_type in ["quorum", "classic"] {
            scope.spawn(move || {
                let (vhost, damper) = scene(&format!("{}queue_type = \"{queue_type}\"", retry(3, "10ms")));
                let mut app = App::start(&damper.endpoint, "q", 10, poison_gets(Answer::Requeue));
                vhost.publish("q", ["poison"]);
                eventually_eq("parked", 1, || vhost.depth(FAILED));
                app.stop();
                let mut poller = Raw::connect(&vhost.direct);
                poller.send(Args::method(60, 70).u16(0).short(FAILED).u8(0));
                assert_eq!(poller.delivery().body(), "poison");
                Raw::connect(&damper.endpoint).expect(Args::method(50, 40).u16(0).short("q").u8(0));
                eventually_eq("what is left", vec![FAILED], || beside_q(&vhost));
                stays(Duration::from_secs(1), "the failed queue stays", || vhost.exists(FAILED));
                let release =
                    |more: &[&str]| damper.run(&[&["release", "q", "--url", &vhost.direct.url()], more].concat());
                assert!(release(&[]).success().contains("Kept 'q.failed'"));
                poller.close();
                assert_eq!(vhost.take(FAILED, 1)[0].body, "poison");
                eventually("it is removed", || {
                    release(&["--force"]).success().contains("Removed the empty failed queue")
                });
            });
        }
    });
}

#[test]
fn a_delete_without_an_answer_tidies_up_in_hold_mode() {
    const NO_WAIT: u8 = 4;
    let (vhost, damper) = scene(&format!("{}mode = \"hold\"", retry(2, "10ms")));
    let mut app = App::start(&damper.endpoint, "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison"]);
    vhost.take(FAILED, 1);
    app.stop();
    let mut owner = Raw::connect(&damper.endpoint);
    owner.send(Args::method(50, 40).u16(0).short("q").u8(NO_WAIT));
    eventually("nothing is left", || beside_q(&vhost).is_empty());
}
