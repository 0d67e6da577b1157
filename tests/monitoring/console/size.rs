use std::time::{Duration, Instant};

use damper_tests::{eventually, eventually_within};

use super::fixtures::{console, fresh_queues, park};
use crate::browser::Browser;

fn read_and_search(count: usize) {
    let vhost = fresh_queues();
    for thousand in 0..count / 1000 {
        park(&vhost, "outage", (0..1000).map(|number| format!("order-{:07}-{:1000}", thousand * 1000 + number, "")));
    }
    let console = console(&vhost, &[]);
    let mut browser = Browser::open(&console.link);
    browser.await_text("in trouble");
    let start = Instant::now();
    let mut first = String::new();
    browser.act("click q");
    eventually("the first ones show", || {
        first = browser.look()["text"].as_str().unwrap().to_owned();
        first.contains("order-0000000")
    });
    println!("the first of {count} showed after {:.1?}", start.elapsed());
    assert!(first.contains(&format!(" of {},000…", count / 1000)), "the rest were not still being counted: {first}");
    eventually_within(Duration::from_secs(600), "all are read", || browser.shows("Read from"));
    println!("all were read after {:.1?}", start.elapsed());

    let start = Instant::now();
    browser.follow(&[
        &format!("see {},000 messages", count / 1000),
        "press /",
        &format!("type order-{:07}-", count - 1),
    ]);
    browser.await_text("1 message with");
    println!("the last was found in {:.1?}; peak {} MiB", start.elapsed(), console.peak_kib() >> 10);
    assert!(console.peak_kib() < 128 << 10);
}

#[test]
fn the_first_messages_show_while_the_rest_are_counted() {
    read_and_search(20_000);
}

#[test]
#[ignore = "takes three minutes; docs/testing.md has the command"]
fn with_200_000_parked() {
    read_and_search(200_000);
}
