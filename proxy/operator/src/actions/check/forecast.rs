//! What a sidecar will do with the failures of the app's queue, and why.
//!
//! The sidecar's own rules decide that, from no more than its login lets it find out.

use std::time::Duration;

use bytesize::ByteSize;
use damper_broker::queue::{Profile, QueueFacts, QueueKind, QueueSettings, Unknown};
use damper_host::config::Config;
use damper_policy::{LengthLimit, Mode};
use humantime::format_duration;

use super::SidecarApi;
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::Job;

/// The keys of a policy on the app's queue that change what a sidecar does.
const HEEDED_KEYS: [&str; 3] = ["message-ttl", "max-length", "max-length-bytes"];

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
    /// For a queue that exists.
    pub(super) fn make(client: &mut Client, job: &Job, config: &Config, sight: &Sight<'_>) -> Result<Self> {
        let facts = client.learn_queue(&job.broker, &job.queue)?.facts;
        let profile = profile(&facts, config, sight);
        let mut sentences = describe(&profile, &facts, sight);
        if profile.mode() == Mode::Wait && !sight.reads_api() {
            sentences.extend(facts.settings().iter().flat_map(unseen_policies));
        }
        if profile.mode().intervenes() && !sight.may_count {
            sentences.push(format!(
                "warning: without configure on '{}', a sidecar cannot count its messages on this broker. It then takes \
                 any length limit to be near, and cannot tell that the queue has work and no consumer.",
                job.queue
            ));
        }
        Ok(Self { sentences })
    }
}

impl Sight<'_> {
    fn reads_api(&self) -> bool {
        matches!(self.api, SidecarApi::Readable)
    }
}

/// That of a sidecar whose app declares the queue through it, or which can ask for the arguments.
fn profile(facts: &QueueFacts, config: &Config, sight: &Sight<'_>) -> Profile {
    let mut profile = Profile::new(&facts.name, &config.rules);
    profile.properties.temporary |= facts.arguments.as_ref().is_ok_and(|it| !it.get("x-expires").is_null());
    profile.learn_facts(|known| {
        *known = facts.clone();
        if !sight.reads_api() {
            known.policies = Err(Unknown::NotAsked);
        }
    });
    let has_length_limit = profile.settings().is_some_and(|settings| settings.length_limit().is_some());
    profile.is_near_length_limit = has_length_limit && !sight.may_count;
    profile
}

fn describe(profile: &Profile, facts: &QueueFacts, sight: &Sight<'_>) -> Vec<String> {
    let queue = &facts.name;
    let setting = profile.rules.retry.mode;
    if facts.kind == Ok(QueueKind::Stream) {
        return vec![format!("A sidecar will leave '{queue}' alone, because it is a stream.")];
    }
    if profile.is_dampers {
        return vec![format!("A sidecar will leave '{queue}' alone, because it is one of damper's own queues.")];
    }
    if !setting.may_wait() {
        let action = if setting == Mode::Hold { "hold the failures of" } else { "change nothing on" };
        return vec![format!("A sidecar will {action} '{queue}', because retry.mode is \"{}\".", setting.name())];
    }
    let mut sentences = Vec::new();
    let can_ask = sight.reads_api() || (sight.may_configure && facts.arguments.is_ok());
    if !can_ask {
        sentences.push(blindness(facts, setting, sight));
    }
    // Without the arguments there is nothing to add to that.
    let Some(settings) = profile.settings() else { return sentences };
    let subject = if can_ask { "A sidecar" } else { "A sidecar that knows the arguments" };
    match profile.reason_to_hold() {
        Some(reason) => {
            sentences.push(format!("{subject} will hold the failures of '{queue}' unacked, because {reason}."))
        }
        None => {
            sentences.push(format!("{subject} will let the failures of '{queue}' wait in a queue beside it."));
            sentences.extend(settings.message_ttl().map(carried_ttl));
            sentences.extend(settings.length_limit().map(counted_limit));
            sentences.push("It holds them while a consumer is exclusive, or a policy would delete them there.".into());
        }
    }
    sentences
}

fn blindness(facts: &QueueFacts, setting: Mode, sight: &Sight<'_>) -> String {
    let queue = &facts.name;
    let why = facts.arguments.as_ref().err().map(|why| format!(" ({why})")).unwrap_or_default();
    let effect = match setting {
        Mode::Wait => "retry.mode = \"wait\" can break its order, TTL or length limit",
        _ => "its failures will be held unacked, and take the app's prefetch slots",
    };
    let grant = if sight.may_configure { "" } else { ", or on RabbitMQ grant it configure on the queue" };
    format!(
        "warning: a sidecar cannot ask for the arguments of '{queue}'{why}. Unless the app declares the queue through \
         damper, {effect}. Let the sidecar use the management API{grant}."
    )
}

fn carried_ttl(ttl: Duration) -> String {
    format!("A retry keeps its deadline under the TTL of {}.", format_duration(ttl))
}

fn counted_limit(limit: LengthLimit) -> String {
    let bound = match limit.messages {
        u64::MAX => ByteSize(limit.bytes).to_string(),
        messages => format!("{messages} messages"),
    };
    format!("It holds them once a tenth of the limit of {bound} waits, or the queue is nearly full.")
}

fn unseen_policies(settings: &QueueSettings) -> Vec<String> {
    let mut warnings = Vec::new();
    for policy in &settings.policies {
        for (key, value) in policy.definition.iter().filter(|(key, _)| HEEDED_KEYS.contains(&key.as_str())) {
            warnings.push(format!(
                "warning: {} gives '{}' {key} = {value}. A sidecar that cannot read the policies lets retries get round it.",
                policy.title(),
                settings.name
            ));
        }
    }
    warnings
}
