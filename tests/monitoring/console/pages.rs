use damper_tests::{Console, bodies, eventually};

use super::fixtures::{console, fresh_queues, open_q, park};
use crate::browser::Browser;

#[test]
fn the_overview_is_worst_first_searchable_and_keeps_itself_fresh() {
    let vhost = fresh_queues();
    ["calm", "neglected"].iter().for_each(|queue| vhost.declare(queue));
    park(&vhost, "poison", bodies("m", 3));
    let console = console(&vhost, &[]);
    let mut browser = Browser::open(&console.link);
    browser.await_text("1 of 3");
    vhost.publish("neglected", bodies("m", 70));
    browser.follow(&["see no consumer", "see +70 in"]);
    let text = browser.look()["text"].as_str().unwrap().to_owned();
    assert!(text.find("neglected") < text.find("\nq") && text.find("\nq") < text.find("calm"), "{text}");
    browser.follow(&["press /", "type CAL"]);
    eventually("only one is left", || !browser.shows("neglected") && browser.shows("calm"));
    browser.follow(&["type x", "see No queue matches"]);
}

#[test]
fn without_the_management_api_it_shows_the_queues_that_are_named_and_says_why() {
    let vhost = fresh_queues();
    vhost.declare("other");
    park(&vhost, "poison", bodies("m", 3));
    let console = Console::start(&vhost.direct, &["q"]);
    let mut browser = Browser::open(&console.link);
    browser.follow(&[
        "see --management is off",
        "see 1 of 1",
        "click q",
        "see may have a delivery limit",
        "see No message was touched",
        "click Queues",
    ]);
    browser.follow(&[
        "see 1 of 1",
        "press /",
        "type other",
        "click Open other",
        "see No failed messages",
        "click Queues",
        "see 1 of 2",
    ]);
    browser.follow(&[&format!("goto http://{}/#/queue?name=typo", console.address), "see There is no queue 'typo'"]);

    let forced = Console::start(&vhost.direct, &["q", "--force"]);
    browser.follow(&[
        &format!("goto {}", forced.link),
        "click q",
        "see may have a delivery limit",
        "see Requeued until",
    ]);
}

#[test]
fn a_message_is_reached_by_keyboard_and_its_link_opens_in_another_console() {
    let vhost = fresh_queues();
    park(&vhost, "outage", bodies("m", 25));
    park(&vhost, "outage", [&br#"{"id":12345678901234567890,"a":[]}"#[..], b"\xff\x00binary"]);
    let first = console(&vhost, &[]);
    let mut browser = open_q(&first);
    browser.follow(&["see Page 1 of 2", "click Next", "see (binary)", "press /"]);
    let is_reached = (0..20).any(|_| browser.act("press Tab")["focus"].as_str().unwrap().contains("1234567890"));
    assert!(is_reached);
    browser.follow(&[
        "press Enter",
        "see \"id\": 12345678901234567890,\n  \"a\": []",
        "see parked it after 5 attempts",
        "see north",
    ]);
    browser.follow(&["click Hex", "see 000000  7b 22 69 64", "click Text", r#"see {"id":1"#]);

    let link = browser.look()["url"].as_str().unwrap().to_owned();
    let second = console(&vhost, &[]);
    assert!(!link.contains(&first.token));
    browser.follow(&[&format!("goto {}", link.replace(&first.address, &second.address)), "see needs its link"]);
    browser.follow(&[&format!("goto {}", second.link), "see 12345678901234567890", "see History"]);
}

#[test]
fn each_page_fits_a_phone_in_light_and_dark() {
    let vhost = fresh_queues();
    let long = "a-very-long-name_".repeat(12);
    vhost.declare(&long);
    park(&vhost, "poison", [&long]);
    let console = console(&vhost, &[]);
    let mut browser = open_q(&console);
    browser.act("width 390");
    let steps =
        [["click a-very", "see History"], ["click Edit", "see Headers, as JSON"], ["press Escape", "see History"]];
    let others = [
        ["click q", "see Failed messages"],
        ["click Queues", "see in trouble"],
        ["click Receipts", "see No receipts yet"],
    ];
    for steps in steps.iter().chain(&others) {
        browser.follow(steps);
        assert_eq!(browser.look()["width"], 390, "{steps:?}");
    }
    let [light, dark] = ["light", "dark"].map(|scheme| browser.act(&format!("scheme {scheme}"))["background"].clone());
    assert!(light != dark && browser.act("click Theme: auto")["background"] == light);
}
