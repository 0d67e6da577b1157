//! What the management API answers.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::arguments::Arguments;

/// It never quotes an answer, which could echo the login.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiError {
    /// Asking again soon would not help, and might lock the account.
    Refused(String),
    Unavailable(String),
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(text) | Self::Unavailable(text)) = self;
        f.write_str(text)
    }
}

impl From<ApiError> for String {
    fn from(error: ApiError) -> Self {
        error.to_string()
    }
}

/// What the API says of one queue.
#[derive(Clone, Debug, Deserialize)]
pub struct QueueReport {
    #[serde(rename = "type")]
    pub kind: String,
    pub arguments: Arguments,
    /// Counts, the state and the policy in effect. They are seconds old, and absent for a new queue or where the
    /// broker collects no metrics.
    #[serde(flatten)]
    pub statistics: Value,
}
