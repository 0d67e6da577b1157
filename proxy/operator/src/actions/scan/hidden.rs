//! Whether a queue may hold messages that neither its count nor `basic.get` shows.

use damper_broker::queue::QueueKind;

use crate::actions::client::{Broker, Client};
use crate::actions::error::Result;

/// Why it may.
pub fn may_hide(client: &mut Client, broker: &Broker, queue: &str) -> Result<Option<String>> {
    if !client.can_delay_requeues()
        || !client.has_queue(queue)?
        || client.queue_kind(broker, queue)? == Ok(QueueKind::Classic)
    {
        return Ok(None);
    }
    let effect = "which hides a requeued message for its delay";
    Ok(match broker.management.queue(&client.cluster_name, queue) {
        Err(problem) => Some(format!("'{queue}' may have a delayed-retry policy, {effect} ({problem})")),
        Ok(view) if view.delays_requeues() || view.statistic("messages_delayed") > Some(0) => {
            Some(format!("'{queue}' has or had a delayed-retry policy, {effect}"))
        }
        Ok(_) => None,
    })
}
