//! The preflight's report on the policies that apply to damper's queues, or will once they exist.

use damper_broker::queue::{Level, Policies, Policy};
use damper_broker::stored::Names;
use serde_json::{Map, Value};

use super::hazards::Hazards;
use super::remedy::{exempt, exemption_name, exemption_priority};
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::Job;

/// An operator policy cannot be empty, and older brokers allow no `overflow` in one.
const NO_BOUND: (&str, u64) = ("max-length", 2_000_000_000);

pub struct PolicyReport {
    pub queue: String,
    /// How policies can delete or hide its messages.
    pub harms: Vec<String>,
    /// The commands that exempt it from those.
    pub exemptions: Vec<String>,
    /// By its arguments or the broker's default.
    pub delivery_limit: Option<i64>,
}

pub fn examine(client: &Client, job: &Job, names: &Names, mut found: impl FnMut(PolicyReport)) -> Result {
    let management = &job.broker.management;
    let policies = management.policies(&client.cluster_name)?;
    for name in [&names.wait, &names.failed].into_iter().filter(|name| !name.is_empty()) {
        let queue = &management.queue_or_plan(&policies, name, job.rules.retry.queue_type)?;
        let retention_millis = job.rules.failed.retention.map(|retention| retention.as_millis() as u64);
        let is_wait_queue = *name == names.wait;
        let hazards = Hazards { queue, is_wait_queue, retention_millis, major_version: client.version.0 };
        found(Examination { hazards, policies: &policies, vhost: &job.broker.vhost }.report());
    }
    Ok(())
}

/// Of one queue.
struct Examination<'a> {
    hazards: Hazards<'a>,
    policies: &'a Policies,
    vhost: &'a str,
}

impl Examination<'_> {
    fn report(&self) -> PolicyReport {
        let queue = self.hazards.queue;
        let mut harms = Vec::new();
        let mut to_fix = Vec::new();
        let mut exemptions = Vec::new();
        for policy in &queue.policies {
            let doubt = match policy.matches(&queue.name, queue.kind) {
                None => " (if it applies: damper cannot read its pattern, or it depends on the version)",
                Some(_) => "",
            };
            for (key, value) in &policy.definition {
                let Some(harm) = self.hazards.harm(key, value) else { continue };
                harms.push(format!("{}{doubt} sets {key} = {value}, which {harm}", policy.title()));
                // A bound stays, and is made harmless by the `overflow` of the regular exemption.
                to_fix.push(if self.hazards.keeps(key, value) { Level::Regular } else { policy.level });
            }
        }
        if let Some((exemption, masked)) = self.masked_dead_lettering() {
            harms.push(format!("{} takes away the dead-letter exchange of {}", exemption.title(), masked.title()));
            to_fix.push(Level::Regular);
        }
        for level in [Level::Regular, Level::Operator].into_iter().filter(|level| to_fix.contains(level)) {
            let priority = exemption_priority(queue, level);
            exemptions.push(exempt(self.vhost, level, &queue.name, priority, self.exemption(level)));
        }
        let delivery_limit = queue.limit_beside_policies(self.hazards.major_version);
        PolicyReport { queue: queue.name.clone(), harms, exemptions, delivery_limit }
    }

    fn exemption(&self, level: Level) -> Map<String, Value> {
        let theirs = self.teams_own().into_iter().filter(|policy| policy.level == level);
        let keys = theirs.flat_map(|policy| policy.definition);
        let mut definition: Map<_, _> = keys.filter(|(key, value)| self.hazards.keeps(key, value)).collect();
        // With no limit at all, RabbitMQ 4's default would take the place of the team's.
        if self.hazards.queue.would_get_default_limit() {
            definition.insert("delivery-limit".to_owned(), NO_BOUND.1.into());
        }
        if level == Level::Regular {
            definition.entry("overflow").or_insert("reject-publish".into());
        } else if definition.is_empty() {
            definition.insert(NO_BOUND.0.to_owned(), NO_BOUND.1.into());
        }
        definition
    }

    /// By an exemption that is older than the exchange. The wait queue has a dead-letter exchange of its own.
    fn masked_dead_lettering(&self) -> Option<(&Policy, Policy)> {
        let dead_letters = |policy: &Policy| policy.definition.contains_key("dead-letter-exchange");
        let mut applying = self.hazards.queue.policies.iter().filter(|policy| policy.level == Level::Regular);
        let exemption = applying.find(|policy| self.is_exemption(policy) && !dead_letters(policy))?;
        let masked = self.teams_own().into_iter().find(dead_letters)?;
        (!self.hazards.is_wait_queue).then_some((exemption, masked))
    }

    /// Those that would apply without any exemption.
    fn teams_own(&self) -> Vec<Policy> {
        let others = self.policies.0.iter().filter(|policy| !self.is_exemption(policy));
        Policies(others.cloned().collect()).applying(&self.hazards.queue.name, self.hazards.queue.kind)
    }

    fn is_exemption(&self, policy: &Policy) -> bool {
        policy.name == exemption_name(&self.hazards.queue.name)
    }
}
