//! The apps' queues whose names match a pattern.

use std::collections::{BTreeMap, BTreeSet};

use damper_broker::stored::Names;
use damper_host::config::Config;
use wildmatch::WildMatch;

use super::client::{Broker, Client};
use super::error::Result;

/// Damper's own queues are left out. With `gone_too`, a queue that has left one of those behind is among them.
pub fn matching(
    pattern: &str,
    url: &str,
    management: Option<&str>,
    config: &Config,
    gone_too: bool,
) -> Result<Vec<String>> {
    let mut broker = Broker::new(url, management, config)?;
    broker.management.wait_longer();
    let all = broker.management.queues(&Client::connect(&broker)?.cluster_name);
    let all = all.map_err(|problem| format!("--match cannot list the queues: {problem}; name them instead"))?;
    let shared = all.iter().filter(|queue| !queue.exclusive);
    let all: BTreeMap<_, _> = shared.map(|it| (it.name.clone(), it.is_bounded_like_a_failed_queue())).collect();
    let bounded = all.iter().filter(|(_, is_bounded)| **is_bounded);
    let parked: Vec<_> =
        bounded.filter_map(|(name, _)| Names::of_possible_owner(name, &config.rules.defaults.failed)).collect();
    let gone = all.keys().filter_map(|name| Names::owner_of_wait_queue(name)).chain(parked.iter().map(|it| &*it.queue));
    let owners: BTreeSet<_> = all.keys().map(String::as_str).chain(gone).collect();
    let names = |queue: &str| Names::of(queue, &config.rules.for_queue(queue).failed);
    let failed: BTreeSet<_> = owners.iter().filter_map(|queue| Some(names(queue)?.failed)).collect();
    let is_apps = |queue: &str| {
        let is_dampers = failed.contains(queue) || Names::is_dampers(queue, &config.rules.defaults.failed);
        !is_dampers && names(queue).is_some() && (gone_too || all.contains_key(queue))
    };
    let pattern_of = WildMatch::new(pattern);
    let found: Vec<_> =
        owners.iter().filter(|it| pattern_of.matches(it) && is_apps(it)).map(ToString::to_string).collect();
    if found.is_empty() {
        return Err(format!(
            "no queue in vhost '{}' matches '{pattern}'; * and ? are the only wildcards",
            broker.vhost
        ));
    }
    Ok(found)
}
