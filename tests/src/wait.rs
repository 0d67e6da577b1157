//! Waiting, always with a bound.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

/// How long anything may take. Generous, because only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(40);

pub(crate) fn comes_true(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(POLL);
    }
    true
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_within(PATIENCE, what, holds);
}

#[track_caller]
pub fn eventually_within(limit: Duration, what: &str, holds: impl FnMut() -> bool) {
    assert!(comes_true(limit, holds), "not within {limit:?}: {what}");
}

/// Like `eventually`, but a failure shows the last value.
#[track_caller]
pub fn eventually_eq<T: Debug + PartialEq<U>, U: Debug>(what: &str, expected: U, mut actual: impl FnMut() -> T) {
    let mut last = None;
    let reached = comes_true(PATIENCE, || *last.insert(actual()) == expected);
    assert!(reached, "{what}: expected {expected:?}, but after {PATIENCE:?} it is {:?}", last.unwrap());
}

/// For showing that something does not happen.
#[track_caller]
pub fn stays(period: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    assert!(!comes_true(period, || !holds()), "no longer true: {what}");
}

/// Runs one of lapin's calls.
#[track_caller]
pub fn block_on<T>(call: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, call).await }).expect("an AMQP call hung")
}
