//! What a queue is: its type, its arguments and its policies. Each is known or unknown, and unknown is never "none".

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::arguments::{Arguments, QueueKind};
use super::policy::Policies;
use super::report::{ApiError, QueueReport};
use super::settings::QueueSettings;

pub type Known<T> = Result<T, Unknown>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unknown {
    NotAsked,
    /// Why the question got no answer, as part of a sentence.
    Unanswered(String),
}

impl fmt::Display for Unknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAsked => f.write_str("damper has not asked"),
            Self::Unanswered(why) => f.write_str(why),
        }
    }
}

#[derive(Clone, Debug)]
pub struct QueueFacts {
    pub name: String,
    pub kind: Known<QueueKind>,
    pub arguments: Known<Arguments>,
    /// All of the vhost's, since the type decides which of them apply.
    pub policies: Known<Arc<Policies>>,
}

impl QueueFacts {
    pub fn unknown(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind: Err(Unknown::NotAsked),
            arguments: Err(Unknown::NotAsked),
            policies: Err(Unknown::NotAsked),
        }
    }

    /// From the management API.
    pub fn learn_report(&mut self, report: &QueueReport) {
        if let Some(kind) = QueueKind::named(&report.kind) {
            self.kind = Ok(kind);
        }
        self.arguments = Ok(report.arguments.clone());
    }

    /// `reports` may be of other queues too, or lack this one.
    pub fn learn_from_api(&mut self, policies: &Arc<Policies>, reports: &[(String, QueueReport)]) {
        self.policies = Ok(policies.clone());
        if let Some((_, report)) = reports.iter().find(|(name, _)| *name == self.name) {
            self.learn_report(report);
        }
    }

    /// What the API said before stands.
    pub fn learn_api_failure(&mut self, error: &ApiError) {
        if self.policies.is_err() {
            self.policies = Err(Unknown::Unanswered(error.to_string()));
        }
    }

    /// From a declare of the app's that the broker has accepted.
    pub fn learn_declare(&mut self, arguments: Arguments) {
        // A vhost can have a default type, and a broker with relaxed checks lets a quorum queue pass for a classic one.
        if let Some(kind @ (QueueKind::Quorum | QueueKind::Stream)) = arguments.kind() {
            self.kind = Ok(kind);
        } else if self.kind == Ok(QueueKind::Stream) {
            self.kind = Err(Unknown::NotAsked);
        }
        self.arguments = Ok(arguments);
    }

    /// From an `ArgumentSearch`. One that did not finish takes nothing away from what is known.
    pub fn learn_search(&mut self, found: Known<Arguments>) {
        match found {
            Ok(arguments) => {
                self.kind = Ok(arguments.kind().unwrap_or(QueueKind::Classic));
                self.arguments = Ok(arguments);
            }
            Err(why) if self.arguments.is_err() => self.arguments = Err(why),
            Err(_) => {}
        }
    }

    /// The soonest that an `expires` which is known of could delete the queue, whatever else is unknown.
    pub fn may_expire_after(&self) -> Option<Duration> {
        let as_kind = |kind| {
            let arguments = Ok(self.arguments.clone().unwrap_or_default());
            Self { kind: Ok(kind), arguments, ..self.clone() }.settings_without_unknown_policies().ok()?.expires()
        };
        match self.kind {
            Ok(kind) => as_kind(kind),
            Err(_) => [QueueKind::Quorum, QueueKind::Classic].into_iter().filter_map(as_kind).min(),
        }
    }

    /// What is in effect on the queue.
    pub fn settings(&self) -> Known<QueueSettings> {
        self.policies.as_ref().map_err(Unknown::clone)?;
        self.kind.clone()?;
        self.settings_without_unknown_policies()
    }

    /// For a caller that goes on where the policies are unknown, and says so.
    pub fn settings_without_unknown_policies(&self) -> Known<QueueSettings> {
        let mut arguments = self.arguments.clone()?;
        // A quorum queue has more ways to lose a message than a classic one.
        let kind = self.kind.clone().unwrap_or(QueueKind::Quorum);
        if self.kind == Ok(QueueKind::Quorum) && arguments.kind() != Some(QueueKind::Quorum) {
            // It has passed for a classic queue, so the broker has not compared this argument.
            arguments.set("x-overflow", serde_json::Value::Null);
        }
        let policies = self.policies.as_ref().map(|all| all.applying(&self.name, kind)).unwrap_or_default();
        Ok(QueueSettings::new(&self.name, kind, arguments, policies))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn typed(kind: &str) -> Arguments {
        let mut arguments = Arguments::default();
        arguments.set("x-queue-type", kind.into());
        arguments
    }

    #[test]
    fn nothing_is_in_effect_until_all_three_are_known() {
        let mut facts = QueueFacts::unknown("q");
        assert!(facts.settings_without_unknown_policies().is_err());
        facts.learn_search(Ok(typed("quorum")));
        assert!(facts.settings_without_unknown_policies().is_ok() && facts.settings().is_err());
        facts.policies = Ok(Arc::default());
        assert_eq!(facts.settings().unwrap().kind, QueueKind::Quorum);
    }

    #[test]
    fn a_declare_as_classic_does_not_show_the_type() {
        let mut facts = QueueFacts::unknown("q");
        facts.learn_declare(typed("classic"));
        assert_eq!(facts.kind, Err(Unknown::NotAsked));
    }

    #[test]
    fn a_quorum_queue_that_was_declared_as_classic_may_drop() {
        let mut arguments = typed("classic");
        arguments.set("x-overflow", "reject-publish".into());
        let mut facts = QueueFacts::unknown("q");
        facts.learn_declare(arguments);
        facts.kind = Ok(QueueKind::Quorum);
        assert!(facts.settings_without_unknown_policies().unwrap().drops_head());
    }

    #[test]
    fn an_unfinished_search_leaves_what_is_known() {
        let unfinished = || Err(Unknown::Unanswered("it was cut short".to_owned()));
        let mut facts = QueueFacts::unknown("q");
        facts.learn_search(unfinished());
        assert_eq!(facts.arguments, unfinished());
        facts.learn_declare(typed("quorum"));
        facts.learn_search(unfinished());
        assert_eq!(facts.arguments, Ok(typed("quorum")));
    }
}
