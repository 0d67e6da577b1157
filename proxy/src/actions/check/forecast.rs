//! What a sidecar will do with the failures of the app's queue, and why.

use super::SidecarApi;
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::Job;
use crate::config::Config;

/// What a sidecar's login lets it find out about the queue.
pub struct Sight<'a> {
    pub api: &'a SidecarApi,
    pub may_configure: bool,
    pub may_count: bool,
}

pub struct Forecast {
    pub sentences: Vec<String>,
}

impl Forecast {
    pub(super) fn make(_client: &mut Client, job: &Job, _config: &Config, sight: &Sight<'_>) -> Result<Self> {
        let queue = &job.queue;
        let mut sentences = Vec::new();
        if !sight.may_configure && !matches!(sight.api, SidecarApi::Readable) {
            sentences.push(format!("warning: without configure on '{queue}', a sidecar cannot read its arguments."));
        }
        if !sight.may_count {
            sentences.push(format!(
                "warning: without configure on '{queue}', a sidecar cannot count its messages on this broker. It then \
                 does not notice when the queue nears a length limit, or has lost its consumers."
            ));
        }
        Ok(Self { sentences })
    }
}
