//! How long one command may wait for the management API, over all its questions.
//!
//! A limit for each question would not do: a command asks a dozen, and a slow API would answer each just in time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::timeout;

/// Leaves a command the time to go on without the API, and still to answer within 10 s.
const USUAL: Duration = Duration::from_secs(5);
/// The list of a large vhost takes seconds.
const LONG: Duration = Duration::from_millis(7500);
/// Each question gets this much for nothing, so that many quick answers do not add up to a slow API.
const FREE: Duration = Duration::from_millis(100);
/// A command that has run for this long is at work, and may ask again.
const RENEWED_AFTER: Duration = Duration::from_secs(30);

/// Its clones draw on the same time.
#[derive(Clone)]
pub struct Allowance {
    whole: Duration,
    account: Arc<Mutex<Account>>,
}

struct Account {
    opened_at: Instant,
    spent: Duration,
}

impl Default for Allowance {
    fn default() -> Self {
        Self::of(USUAL)
    }
}

impl Allowance {
    pub fn long() -> Self {
        Self::of(LONG)
    }

    fn of(whole: Duration) -> Self {
        Self { whole, account: Arc::new(Mutex::new(Account::new())) }
    }

    /// `None` if the time ran out first. Once it has, no question is sent.
    pub fn spend_on<T>(&self, answer: impl Future<Output = T>) -> Option<T> {
        let mut account = self.account.lock();
        if account.opened_at.elapsed() >= RENEWED_AFTER {
            *account = Account::new();
        }
        let left = self.whole.checked_sub(account.spent).filter(|left| !left.is_zero())?;
        let asked_at = Instant::now();
        let answer = Handle::current().block_on(async { timeout(left + FREE, answer).await });
        account.spent += asked_at.elapsed().saturating_sub(FREE);
        answer.ok()
    }
}

impl Account {
    fn new() -> Self {
        Self { opened_at: Instant::now(), spent: Duration::ZERO }
    }
}
