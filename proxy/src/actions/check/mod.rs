//! The preflight: tries what a sidecar's login needs for one queue, reads the policies, and says what would put
//! either right. Nothing is declared, and no message is moved.

mod hazards;
mod policies;
mod probes;
pub(super) mod remedy;

pub use self::policies::PolicyReport;
pub use self::probes::{Necessity, Need, Resource, Right};
pub use self::remedy::Grant;
use super::client::Client;
use super::error::Result;
use super::job::Job;
use crate::stored::{NEWS_PREFIX, Names};

pub struct Permissions {
    pub user: String,
    pub vhost: String,
    /// Each with whether it is met.
    pub needs: Vec<(Need, bool)>,
}

/// `on_policies` gets a report on each of damper's queues, until the policies cannot be read. Fails if the queue or a
/// permission is missing, whatever the policies.
pub fn check(
    job: &Job,
    on_permissions: impl FnOnce(Permissions),
    mut on_policies: impl FnMut(Result<PolicyReport>),
) -> Result {
    let names = Names::of(&job.queue, &job.rules.failed).unwrap_or_else(Names::shared);
    let (user, vhost) = (String::from_utf8_lossy(job.broker.login.user()).into_owned(), job.broker.vhost.clone());
    let mut client = Client::connect(&job.broker)?;
    let needs = needs(&names, job.rules.failed.auto_replay || job.rules.failed.retention.is_some());
    let needs = probes::try_all(&mut client, &names, needs)?;
    let required = || needs.iter().filter(|(need, _)| need.necessity == Necessity::Required);
    let (lacking, total) = (required().filter(|(_, is_met)| !is_met).count(), required().count());
    on_permissions(Permissions { user: user.clone(), vhost, needs });
    if let Err(problem) = policies::examine(&client, job, &names, |report| on_policies(Ok(report))) {
        on_policies(Err(problem));
    }
    match lacking {
        0 => job.require_queue(&mut client),
        count => Err(format!("'{user}' lacks {count} of the {total} permissions that a sidecar needs")),
    }
}

fn needs(names: &Names, searches: bool) -> Vec<Need> {
    use {Resource::*, Right::*};
    let own = !names.wait.is_empty();
    let needs = [
        (true, Configure, Exchange, names.exchange.as_str(), "to declare the private exchange"),
        (own, Configure, Queue, &names.wait, "to declare the wait queue"),
        (true, Configure, Queue, &names.failed, "to declare the failed queue"),
        (own, Configure, Exchange, &names.pause, "to notice a pause"),
        (true, Write, Exchange, &names.exchange, "to publish copies"),
        (own, Write, Queue, &names.queue, "to bind it, for retries"),
        (own, Write, Queue, &names.wait, "to bind it"),
        (true, Write, Queue, &names.failed, "to bind it"),
        (true, Read, Exchange, &names.exchange, "to bind queues to it"),
        (own, Read, Queue, &names.wait, "to take retries when they are due"),
        (own && searches, Read, Queue, &names.failed, "for auto_replay, and to watch the retention"),
    ];
    let need = |right, resource, name: &str, purpose, necessity| Need {
        right,
        resource,
        name: name.to_owned(),
        purpose,
        necessity,
    };
    let needs = needs.into_iter().filter(|(applies, ..)| *applies);
    let required =
        needs.map(|(_, right, resource, name, purpose)| need(right, resource, name, purpose, Necessity::Required));
    let (news, purpose) = (format!("{NEWS_PREFIX}*"), "to hear at once of retries that another sidecar leaves");
    let news = [Configure, Write, Read].map(|right| need(right, Queue, &news, purpose, Necessity::ForNews));
    let purpose = "to send back retries that a policy expires, and to notice alarms sooner";
    let default = need(Write, Exchange, probes::DEFAULT_EXCHANGE, purpose, Necessity::ForDeadLettering);
    let purpose = "to learn whether a retry would break its order, TTL or length limit";
    let arguments = own.then(|| need(Configure, Queue, &names.queue, purpose, Necessity::ForArguments));
    required.chain(news).chain([default]).chain(arguments).collect()
}
