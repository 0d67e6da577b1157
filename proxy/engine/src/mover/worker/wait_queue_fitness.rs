//! Whether a wait queue, as it is, keeps the copies that it is given.

use damper_broker::queue::{QueueKind, QueueSettings};

/// What a policy expires or drops there then goes back to the app's queue.
pub fn dead_letters_back(wait: &QueueSettings, app_queue: &str) -> bool {
    wait.argument("dead-letter-exchange") == "" && wait.argument("dead-letter-routing-key") == app_queue
}

/// Another release, login or setting may have given it another type or bound. Anything else is somebody else's queue.
pub fn is_dampers(wait: &QueueSettings) -> bool {
    let foreign = ["message-ttl", "expires", "max-length", "single-active-consumer"];
    wait.kind != QueueKind::Stream
        && wait.argument("overflow") == "reject-publish"
        && foreign.into_iter().all(|key| wait.argument(key).is_null())
}

/// Whether a policy deletes from it what the app's own queue would have kept.
pub fn would_delete(wait: &QueueSettings, app: &QueueSettings) -> bool {
    let is_stricter = |key| {
        let by_policy = wait.policies.iter().filter_map(|policy| policy.definition.get(key)?.as_u64()).min();
        by_policy.is_some_and(|bound| bound < app.smallest(key).unwrap_or(u64::MAX))
    };
    let drops = wait.drops_head() && (is_stricter("max-length") || is_stricter("max-length-bytes"));
    (drops || is_stricter("message-ttl")) && !dead_letters_back(wait, &app.name)
}

/// Whether it is about to reach its own bound, where a policy may make it drop its head with nothing to lead that back.
pub fn may_overflow(wait: &QueueSettings, app_queue: &str, knows_policies: bool, waiting_bytes: u64) -> bool {
    // The bytes are an estimate, and other sidecars add to them.
    let is_nearly_full = wait.length_limit().is_some_and(|limit| waiting_bytes >= limit.bytes / 4 * 3);
    is_nearly_full && (wait.drops_head() || !knows_policies) && !dead_letters_back(wait, app_queue)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn queue(name: &str, arguments: Value, definition: Value) -> QueueSettings {
        let policy = json!({ "name": "p", "pattern": "", "apply-to": "all", "priority": 0, "definition": definition });
        let policies = vec![serde_json::from_value(policy).unwrap()];
        QueueSettings::new(name, QueueKind::Quorum, serde_json::from_value(arguments).unwrap(), policies)
    }

    #[test]
    fn a_ttl_deletes_only_if_the_apps_queue_has_none_like_it_and_nothing_leads_back() {
        let ttl = || json!({ "message-ttl": 100_000 });
        let plain = queue("q.damper-wait", json!({}), ttl());
        let leading_back =
            queue("q.damper-wait", json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q" }), ttl());
        assert!(would_delete(&plain, &queue("q", json!({}), json!({}))));
        assert!(!would_delete(&plain, &queue("q", json!({}), ttl())));
        assert!(!would_delete(&leading_back, &queue("q", json!({}), json!({}))));
    }

    #[test]
    fn a_nearly_full_wait_queue_is_trusted_to_refuse_only_if_its_policies_are_known() {
        let wait =
            queue("q.damper-wait", json!({ "x-max-length-bytes": 100, "x-overflow": "reject-publish" }), json!({}));
        assert!(may_overflow(&wait, "q", false, 75));
        assert!(!may_overflow(&wait, "q", false, 74) && !may_overflow(&wait, "q", true, 75));
    }
}
