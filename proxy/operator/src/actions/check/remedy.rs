//! The `rabbitmqctl` commands that put right what the preflight finds.

use std::collections::BTreeSet;

use damper_broker::queue::{Level, QueueSettings};
use damper_broker::stored::NEWS_PREFIX;
use serde_json::{Map, Value};

use super::probes::{Necessity, Need, Right};
use crate::actions::text::shell_word;

/// `rabbitmqctl set_permissions` replaces a user's patterns, and AMQP cannot read them. This reads them in the
/// broker and adds to each. An empty pattern grants nothing, but as an alternative it would grant everything.
/// The arguments are the user, the vhost, and what to add for configure, write and read.
const ADD_PERMISSIONS: &str = "\
[P] = rabbit_auth_backend_internal:list_user_vhost_permissions(_1, _2), \
Add = fun(K, New) -> iolist_to_binary(lists:join($|, [X || X <- [proplists:get_value(K, P), New], X /= <<>>])) end, \
rabbit_auth_backend_internal:set_permissions(_1, _2, Add(configure, _3), Add(write, _4), Add(read, _5), <<\"rmq-cli\">>).";

/// Above any policy that a team is likely to add.
const EXEMPTION_PRIORITY: i64 = 1_000_001;

pub struct Grant {
    pub command: String,
    /// What it adds, in the order of `set_permissions`. A pattern is empty where nothing is missing.
    pub patterns: [(Right, String); 3],
}

impl Grant {
    pub fn new(user: &str, vhost: &str, needs: &[&Need]) -> Self {
        let pattern = |right| {
            // A dot in brackets needs no escape in a shell, JSON or Terraform.
            let one = |need: &&Need| match need.necessity {
                Necessity::ForNews => format!("{}.*", literal(NEWS_PREFIX, "[.]")),
                _ => literal(&need.name, "[.]"),
            };
            any_of(needs.iter().filter(|need| need.right == right).map(one).collect())
        };
        let patterns = [Right::Configure, Right::Write, Right::Read].map(|right| (right, pattern(right)));
        let words = [ADD_PERMISSIONS, user, vhost, &patterns[0].1, &patterns[1].1, &patterns[2].1].map(shell_word);
        Self { command: format!("rabbitmqctl eval -- {}", words.join(" ")), patterns }
    }
}

/// Only one policy of a level applies to a queue, so `definition` must hold all that the queue is to keep.
pub fn exempt(vhost: &str, level: Level, queue: &str, priority: i64, definition: Map<String, Value>) -> String {
    let verb = if level == Level::Operator { "set_operator_policy" } else { "set_policy" };
    let words = [exemption_name(queue), exemption_pattern(queue), Value::from(definition).to_string()];
    let vhost = shell_word(vhost);
    let words = words.map(|word| shell_word(&word)).join(" ");
    format!("rabbitmqctl {verb} --vhost={vhost} --apply-to queues --priority {priority} -- {words}")
}

pub fn exemption_name(queue: &str) -> String {
    format!("damper-exempts-{queue}")
}

pub fn exemption_pattern(queue: &str) -> String {
    any_of([literal(queue, r"\.")].into())
}

/// Above every other policy of this level that may apply to the queue.
pub fn exemption_priority(queue: &QueueSettings, level: Level) -> i64 {
    let own_name = exemption_name(&queue.name);
    let mut priority = EXEMPTION_PRIORITY;
    for policy in queue.policies.iter().filter(|policy| policy.level == level) {
        // An exemption that is set again replaces itself, and need not rise.
        let enough = if policy.name == own_name { policy.priority } else { policy.priority.saturating_add(1) };
        priority = priority.max(enough);
    }
    priority
}

fn literal(name: &str, dot: &str) -> String {
    let escape = |byte: u8| match byte {
        b'.' => dot.to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"-_".contains(&byte) => char::from(byte).to_string(),
        _ => format!(r"\x{byte:02x}"),
    };
    name.bytes().map(escape).collect()
}

/// Empty if there are none.
fn any_of(patterns: BTreeSet<String>) -> String {
    if patterns.is_empty() { String::new() } else { format!("^({})$", Vec::from_iter(patterns).join("|")) }
}
