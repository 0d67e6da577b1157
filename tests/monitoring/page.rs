use damper_tests::{Answer, App, Args, QUICK, Raw, Vhost, bodies, eventually, poison_gets, stays};
use lapin::BasicProperties;
use serde_json::json;

use crate::browser::Browser;

#[test]
fn the_page_follows_an_incident_and_shows_names_as_text() {
    let vhost = Vhost::fresh();
    let queue = "<img src=x onerror=alert(1)>";
    let mut damper = vhost.damper(QUICK);
    let url = format!("http://{}/", damper.admin.address());
    let mut browser = Browser::open(&url);
    browser.await_text("No app has consumed one yet");

    vhost.declare(queue);
    let app = App::start(&damper.endpoint, queue, 10, poison_gets(Answer::Requeue));
    let properties = BasicProperties::default().with_message_id("</code><script>alert(2)</script>\u{202e}".into());
    vhost.publish_with("", queue, &properties, ["poison", "fine"]);
    browser.await_text(queue);
    browser.await_text(r"</code><script>alert(2)</script>\u202e");
    eventually("both charts are drawn", || browser.look()["charts"] == 2);
    damper.run(&["pause", queue, "--url", &vhost.direct.url()]).success();
    browser.await_text("retries are paused");

    let seen = browser.look();
    assert!(seen["tags"].as_array().unwrap().iter().all(|tag| tag != "img" && tag != "script"), "{seen}");
    assert!(seen["requests"].as_array().unwrap().iter().all(|asked| asked.as_str().unwrap().starts_with(&url)));
    assert_eq!(seen["errors"], json!([]));

    drop(app);
    damper.signal("STOP");
    browser.await_text("damper is not answering");
    assert!(browser.shows(queue), "the last state stays in view");
    damper.restart();
    eventually("the page recovers", || !browser.shows("not answering"));
}

#[test]
fn any_of_300_queues_can_be_found_and_read_on_a_phone() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("observe = true");
    let long = format!("z{}", "_a-very-long-name".repeat(12));
    let mut worker = Raw::connect(&damper.endpoint);
    for queue in bodies("queue", 299).iter().chain([&long]) {
        worker.call(Args::method(50, 10).u16(0).short(queue).u8(0b10).u32(0));
        worker.consume(queue);
    }
    let mut browser = Browser::open(&format!("http://{}/", damper.admin.address()));
    browser.await_text("And 100 more");
    assert!(!browser.shows(&long));
    browser.act("filter Z_A-very");
    browser.await_text(&long);
    for width in [1280.0, 1000.0, 390.0] {
        let rightmost = browser.act(&format!("width {width}"))["rightmost"].as_f64().unwrap();
        assert!(rightmost <= width, "the table ends at {rightmost} of {width} px");
    }
    browser.act("filter nothing");
    browser.await_text("No queue matches");
}

#[test]
fn the_list_of_messages_is_of_use_in_a_storm() {
    let vhost = Vhost::fresh();
    let mut damper = vhost.damper(&format!("{QUICK}[[queue]]\nmatch = \"high\"\nretry.max_attempts = 4"));
    let _apps = ["low", "high"].map(|queue| {
        vhost.declare(queue);
        App::start(&damper.endpoint, queue, 10, poison_gets(Answer::Requeue))
    });
    let park = |count: usize, round: &str| {
        for id in bodies(round, count) {
            vhost.publish_with("", "high", &BasicProperties::default().with_message_id(id.into()), ["poison", "fine"]);
        }
    };
    let mut browser = Browser::open(&format!("http://{}/", damper.admin.address()));
    let rows = |browser: &mut Browser, text: &str| browser.look()["text"].as_str().unwrap().matches(text).count();
    vhost.publish("low", ["poison"; 12].into_iter().chain(["fine"]));
    eventually("each without an id has a row", || rows(&mut browser, "requeue-loop") == 12);
    assert_eq!(rows(&mut browser, &format!("vhost {}", vhost.name())), 2 + 12);
    assert_eq!(rows(&mut browser, "parked\npoison") + rows(&mut browser, "parked\noutage"), 12);

    park(30, "first");
    eventually("all are parked", || vhost.depth("high.failed") == 30);
    eventually("the queues share the list", || {
        rows(&mut browser, "first-") == 10 && rows(&mut browser, "requeue-loop") == 20
    });
    let selected = browser.act("select first")["selected"].clone();
    park(30, "second");
    eventually("all are parked", || vhost.depth("high.failed") == 60);
    stays(std::time::Duration::from_secs(2), "the id stays selected", || browser.look()["selected"] == selected);
    assert!(selected.as_str().unwrap().starts_with("first") && browser.shows("stands still"));
    browser.act("select nothing");
    browser.await_text("second-");

    damper.kill();
    damper.restart();
    browser.await_text("damper failed list QUEUE shows those that are parked");
}
