//! The preflight: tries what a sidecar's login needs for one queue, reads the policies, and says what a sidecar will do
//! and what would put things right. Nothing is declared, and no message is moved.

mod forecast;
mod hazards;
mod policies;
mod probes;
pub(super) mod remedy;
mod sidecar_api;

use damper_broker::stored::{NEWS_PREFIX, Names};
use damper_host::config::Config;

pub use self::forecast::Forecast;
pub use self::policies::PolicyReport;
pub use self::probes::{Necessity, Need, Resource, Right, Verdict};
pub use self::remedy::Grant;
pub use self::sidecar_api::SidecarApi;
use super::client::{Client, Presence, out_of_reach};
use super::error::Result;
use super::job::Job;

pub enum Finding {
    Permissions(Permissions),
    Forecast(Forecast),
    /// Of one of damper's queues, or else why the policies cannot be read.
    Policies(Result<PolicyReport>),
}

pub struct Permissions {
    pub user: String,
    pub vhost: String,
    pub needs: Vec<(Need, Verdict)>,
}

/// For any number of queues on one broker.
pub struct Preflight<'a> {
    config: &'a Config,
    /// Tried only once, since refused logins may lock the account.
    sidecar_api: Option<SidecarApi>,
}

impl<'a> Preflight<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, sidecar_api: None }
    }

    /// `None` until a queue has been checked.
    pub fn sidecar_api(&self) -> Option<&SidecarApi> {
        self.sidecar_api.as_ref()
    }

    /// Fails if the queue or a required permission is missing, whatever the policies.
    pub fn check(&mut self, job: &Job, mut found: impl FnMut(Finding)) -> Result {
        let names = Names::of(&job.queue, &job.rules.failed).unwrap_or_else(Names::shared);
        let mut client = Client::connect(&job.broker)?;
        let (exists, may_count) = match client.find(&job.queue)? {
            Presence::Present(_) => (true, true),
            Presence::Absent => (false, true),
            Presence::Forbidden => (!probes::shows_absence(&mut client, &job.queue)?, false),
            Presence::OutOfReach(why) => return Err(out_of_reach(&job.queue, &why)),
        };
        let api = self.sidecar_api.get_or_insert_with(|| SidecarApi::try_out(&client, &job.broker, self.config));
        let mut needs = needs(&names, job.rules.failed.auto_replay || job.rules.failed.retention.is_some());
        needs.extend(need_on_apps_queue(&names, api, may_count));
        let permissions = Permissions {
            user: String::from_utf8_lossy(job.broker.login.user()).into_owned(),
            vhost: job.broker.vhost.clone(),
            needs: probes::try_all(&mut client, &names, needs)?,
        };
        let outcome = permissions.require_all();
        let sight = forecast::Sight { api, may_configure: permissions.may_configure_apps_queue(), may_count };
        found(Finding::Permissions(permissions));
        if exists {
            found(Finding::Forecast(Forecast::make(&mut client, job, self.config, &sight)?));
        }
        if let Err(problem) = policies::examine(&client, job, &names, |report| found(Finding::Policies(Ok(report)))) {
            found(Finding::Policies(Err(problem)));
        }
        outcome?;
        if exists { Ok(()) } else { Err(job.no_such_queue()) }
    }
}

impl Permissions {
    fn require_all(&self) -> Result {
        let required = || self.needs.iter().filter(|(need, _)| need.necessity == Necessity::Required);
        let total = required().count();
        match required().filter(|(_, verdict)| *verdict == Verdict::Missing).count() {
            0 => Ok(()),
            count => Err(format!("'{}' lacks {count} of the {total} permissions that a sidecar needs", self.user)),
        }
    }

    fn may_configure_apps_queue(&self) -> bool {
        self.needs.iter().any(|(need, verdict)| need.necessity == Necessity::ForAppsQueue && *verdict == Verdict::Met)
    }
}

/// Configure also lets a login delete the queue, so it is asked for only where nothing else does the job.
fn need_on_apps_queue(names: &Names, api: &SidecarApi, may_count: bool) -> Option<Need> {
    let purpose = match api {
        _ if names.wait.is_empty() => return None,
        _ if !may_count => "to count its messages on this version of RabbitMQ, and to learn its arguments",
        SidecarApi::Readable => return None,
        _ => "to learn whether a retry would break its order, TTL or length limit",
    };
    let name = names.queue.clone();
    Some(Need { right: Right::Configure, resource: Resource::Queue, name, purpose, necessity: Necessity::ForAppsQueue })
}

/// `reads_failed_queue` is for `auto_replay` or a retention. The order is the one that `probes::try_all` asks for.
fn needs(names: &Names, reads_failed_queue: bool) -> Vec<Need> {
    use Resource::{Exchange, Queue};
    use Right::{Configure, Read, Write};

    let has_wait_queue = !names.wait.is_empty();
    let required = [
        (true, Configure, Exchange, names.exchange.as_str(), "to declare the private exchange"),
        (has_wait_queue, Configure, Queue, &names.wait, "to declare the wait queue"),
        (true, Configure, Queue, &names.failed, "to declare the failed queue"),
        (has_wait_queue, Configure, Exchange, &names.pause, "to notice a pause"),
        (true, Write, Exchange, &names.exchange, "to publish copies"),
        (has_wait_queue, Write, Queue, &names.queue, "to bind it, for retries"),
        (has_wait_queue, Write, Queue, &names.wait, "to bind it"),
        (true, Write, Queue, &names.failed, "to bind it"),
        (true, Read, Exchange, &names.exchange, "to bind queues to it"),
        (has_wait_queue, Read, Queue, &names.wait, "to take retries when they are due"),
        (
            has_wait_queue && reads_failed_queue,
            Read,
            Queue,
            &names.failed,
            "for auto_replay, and to watch the retention",
        ),
    ];
    let mut needs = Vec::new();
    for (applies, right, resource, name, purpose) in required {
        if applies {
            needs.push(Need { right, resource, name: name.to_owned(), purpose, necessity: Necessity::Required });
        }
    }
    for right in [Configure, Write, Read] {
        needs.push(Need {
            right,
            resource: Queue,
            name: format!("{NEWS_PREFIX}*"),
            purpose: "to hear at once of retries that another sidecar leaves",
            necessity: Necessity::ForNews,
        });
    }
    needs.push(Need {
        right: Write,
        resource: Exchange,
        name: probes::DEFAULT_EXCHANGE.to_owned(),
        purpose: "to send back retries that a policy expires, and to notice alarms sooner",
        necessity: Necessity::ForDeadLettering,
    });
    needs
}
