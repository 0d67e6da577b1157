//! Frameworks with their default error handling in a memory alarm, each beside a direct run of the same app.
//! `through_one_alarm` checks that nothing is lost. The tests add what the request threads must have seen.

use std::time::Duration;

use crate::app::{faststream, nameko, nestjs, spring, taskiq};
use crate::side_by_side::{ALARM, Case, JobFormat, Pair, Run, through_one_alarm};

/// A refusal is due after `shed.after`, which is a second. The rest is for a slow machine.
const PROMPT: Duration = Duration::from_secs(3);
/// The bytes in a message from the Spring or NestJS app.
const SMALL: &str = "100";
/// At 20 a second, these fill the default `shed.buffer` in half of the alarm.
const LARGE: &str = "150000";

#[test]
fn workers_and_emitters_lose_nothing() {
    let outcome = through_one_alarm([
        Case::new("nameko", nameko(), &["relay"]).with_jobs(JobFormat::Json),
        Case::new("FastStream", faststream(), &["relay"]).with_jobs(JobFormat::Text),
        Case::new("taskiq", taskiq(), &["relay"]).with_jobs(JobFormat::Taskiq),
        Case::new("NestJS", nestjs(), &["emit", SMALL]),
    ]);

    let [.., nestjs] = &outcome.pairs;
    assert_in_order(nestjs);
}

#[test]
fn spring_listeners_that_publish_lose_nothing() {
    through_one_alarm([
        Case::new("no confirms", spring(), &["relay", "none", SMALL]).with_jobs(JobFormat::Text),
        Case::new("awaited confirms", spring(), &["relay", "awaited", SMALL]).with_jobs(JobFormat::Text),
        Case::new("logged confirms", spring(), &["relay", "logged", SMALL]).with_jobs(JobFormat::Text),
    ]);
}

/// They do not wait for their publishes, so they fill the buffer. A refusal then would come after the job's ack.
#[test]
fn spring_listeners_that_fill_the_buffer_lose_nothing() {
    through_one_alarm([
        Case::new("no confirms", spring(), &["relay", "none", LARGE]).with_jobs(JobFormat::Text),
        Case::new("logged confirms", spring(), &["relay", "logged", LARGE]).with_jobs(JobFormat::Text),
    ]);
}

#[test]
fn spring_requests_that_await_confirms_are_refused_promptly() {
    let with_listener = &["serve-and-listen", "awaited", SMALL];
    let outcome = through_one_alarm([
        Case::new("no listener", spring(), &["serve", "awaited", SMALL]),
        Case::new("an idle listener", spring(), with_listener),
        Case::new("a busy listener", spring(), with_listener).with_jobs(JobFormat::Text),
    ]);

    for Pair { direct, proxied } in &outcome.pairs {
        assert_hung(direct);
        assert_never_hung(proxied);
        assert_refused_with(proxied, "nacked");
    }
}

#[test]
fn spring_requests_without_confirms_are_buffered_and_then_refused() {
    let outcome = through_one_alarm([
        Case::new("small messages", spring(), &["serve", "none", SMALL]),
        Case::new("large messages", spring(), &["serve", "none", LARGE]),
        Case::new("large messages and a listener", spring(), &["serve-and-listen", "none", LARGE]),
    ]);

    let [small, large, with_listener] = &outcome.pairs;
    assert_never_hung(&small.proxied);
    assert_eq!(small.proxied.refusals(), [""; 0]);

    for Pair { direct, proxied } in [large, with_listener] {
        assert_hung(direct);
        assert_never_hung(proxied);
        assert_refused_with(proxied, "reply-code=311");
    }
}

/// These apps have confirms and never act on a nack, so not even a full buffer may cost them an event.
#[test]
fn spring_and_nestjs_events_that_nobody_awaits_all_arrive() {
    let outcome = through_one_alarm([
        Case::new("Spring, small messages", spring(), &["serve", "logged", SMALL]),
        Case::new("Spring, large messages", spring(), &["serve", "logged", LARGE]),
        Case::new("NestJS, large messages", nestjs(), &["emit", LARGE]),
    ]);

    let [small, _, nestjs] = &outcome.pairs;
    assert_hung(&small.direct);
    assert_never_hung(&small.proxied);
    assert_in_order(nestjs);
}

#[track_caller]
fn assert_in_order(pair: &Pair) {
    for run in [&pair.direct, &pair.proxied] {
        let numbers: Vec<u64> = run.results.iter().map(|number| number.parse().unwrap()).collect();
        assert!(numbers.is_sorted(), "{run}: out of order: {numbers:?}");
    }
}

/// Shows that the alarm is one that an app would feel.
#[track_caller]
fn assert_hung(run: &Run) {
    assert!(run.longest_request() > ALARM / 2, "{run}: the longest request took only {:?}", run.longest_request());
}

#[track_caller]
fn assert_never_hung(run: &Run) {
    assert!(run.longest_request() < PROMPT, "{run}: a request took {:?}", run.longest_request());
}

#[track_caller]
fn assert_refused_with(run: &Run, error: &str) {
    let refusals = run.refusals();
    assert!(refusals.iter().any(|refusal| refusal.contains(error)), "{run}: no {error:?} among {refusals:?}");
}
