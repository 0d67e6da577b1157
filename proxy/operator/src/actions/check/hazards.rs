//! The keys of a policy that can delete or hide the messages in one of damper's queues.

use damper_broker::queue::{QueueKind, QueueSettings, is_delaying};
use serde_json::Value;

pub struct Hazards<'a> {
    pub queue: &'a QueueSettings,
    pub is_wait_queue: bool,
    /// `failed.retention`, which the team has asked for.
    pub retention_millis: Option<u64>,
    pub major_version: u32,
}

impl Hazards<'_> {
    /// What the key does to the queue, if that is harmful.
    pub fn harm(&self, key: &str, value: &Value) -> Option<&'static str> {
        let queue = self.queue;
        match key {
            "message-ttl" if self.is_wait_queue => {
                Some("ends a wait early, and deletes the message if the broker cannot dead-letter it back")
            }
            "message-ttl" if self.retention_millis.is_none_or(|retention| value.as_u64() < Some(retention)) => {
                Some("deletes parked messages at that age, in milliseconds")
            }
            "expires" => Some(
                "deletes the whole queue that many milliseconds after the last sidecar that keeps it in use has stopped",
            ),
            "overflow" if queue.is_dropping(value) && queue.drops_head() && !queue.has_fixed_overflow() => {
                Some("makes the full queue delete its oldest messages")
            }
            "max-length" | "max-length-bytes" if queue.drops_head() => {
                Some("deletes the oldest messages past that bound, since the queue does not refuse new ones")
            }
            "delivery-limit" if queue.is_reachable_limit(value, self.major_version) => Some(
                "deletes a message that is handed back more often, as by a restart or a look in the broker's tools",
            ),
            "delayed-retry-type" if queue.kind == QueueKind::Quorum && is_delaying(value) => {
                Some("hides a message that is handed back, so that the queue can seem empty")
            }
            _ => None,
        }
    }

    /// Whether an exemption may keep the key. A bound does no harm once the queue refuses what is over it.
    pub fn keeps(&self, key: &str, value: &Value) -> bool {
        match key {
            "max-length" | "max-length-bytes" => !(self.queue.has_fixed_overflow() && self.queue.drops_head()),
            "overflow" => !self.queue.is_dropping(value),
            _ => !key.starts_with("delayed-retry-") && self.harm(key, value).is_none(),
        }
    }
}
