//! The broker on which the tests raise alarms.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use damper_tests::PrivateBroker;

/// A broker takes longer to start than a test to run, so the tests take turns on one. It ends with this process.
static BROKER: LazyLock<Mutex<PrivateBroker>> = LazyLock::new(|| Mutex::new(PrivateBroker::start()));

/// Waits for this test's turn. The broker is not in an alarm, even if the test before failed in one.
pub fn broker() -> MutexGuard<'static, PrivateBroker> {
    BROKER.lock().unwrap_or_else(|failed_test| {
        BROKER.clear_poison();
        let broker = PoisonError::into_inner(failed_test);
        broker.alarm(false);
        broker
    })
}
