//! `damper check QUEUE`.

use damper_host::terminal::{say, table};

use super::args::{Context, Targets};
use crate::actions::check::{
    Finding, Grant, Necessity, Need, Permissions, PolicyReport, Preflight, SidecarApi, Verdict,
};
use crate::actions::error::Result;

pub const EXAMPLES: &str = "\
Examples:
  damper check --config damper.toml                         Validate a file and print the effective settings
  damper check orders --url amqp://app:secret@rabbit/shop   Try what a sidecar needs with the app's login
  damper check --match 'orders.*'                           The same for several queues, with one grant
  damper check orders --management http://ops:secret@rabbit:15672   Read the policies with another login

With a queue, it also says what a sidecar will do there. The exit status is 1 if it or a required permission is missing,
whatever the policies. Nothing is declared, and no message is moved.";

const DEFAULT_EXCHANGE_ADVICE: &str = "\
Retries and parking work without write on amq.default, which would let this login publish to every queue in
the vhost. Without it, a policy's TTL or length limit on a wait queue deletes retries, and a publisher may
meet an alarm before damper knows of it. To grant it, add ^amq[.]default$ to the write pattern.";

pub fn run(targets: Targets, context: &Context) -> Result {
    let mut preflight = Preflight::new(&context.config);
    let mut all = Vec::new();
    let outcome = targets.each(context, false, |job| {
        preflight.check(&job, |finding| match finding {
            Finding::Permissions(permissions) => {
                print_permissions(&permissions, &job.queue);
                all.push(permissions);
            }
            Finding::Forecast(forecast) => forecast.sentences.into_iter().for_each(say),
            Finding::Policies(report) => print_policies(report),
        })
    });
    preflight.sidecar_api().into_iter().for_each(print_sidecar_api);
    print_grants(&all);
    outcome
}

fn print_permissions(Permissions { user, vhost, needs }: &Permissions, queue: &str) {
    let is_untried = needs.iter().all(|(_, verdict)| *verdict == Verdict::Untried);
    let how = if is_untried { "for" } else { "tried as" };
    say(format!("What a sidecar needs for '{queue}', {how} '{user}' in vhost '{vhost}':"));
    table(needs.iter().map(|(Need { right, resource, name, purpose, necessity }, verdict)| {
        let verdict = match (verdict, necessity) {
            (Verdict::Met, _) => "  ok",
            (Verdict::Missing, Necessity::Required) => "  MISSING",
            (Verdict::Untried, Necessity::Required) => "  needed",
            _ => "  optional",
        };
        [verdict.into(), word(right), word(resource), name.clone(), purpose.to_string()]
    }));
    if is_untried {
        say("warning: these were not tried. This broker is not RabbitMQ, and a try could declare something on it.");
    }
    say("");
}

fn print_sidecar_api(api: &SidecarApi) {
    match api {
        SidecarApi::Readable => say("A sidecar with these settings can read the policies."),
        SidecarApi::ReadableAt(url) => {
            say(format!("A sidecar can read the policies if you set management.url = \"{url}\"."))
        }
        SidecarApi::Untried => say("Whether a sidecar can read the policies was not tried, since --management is off."),
        SidecarApi::Unreadable(why) => {
            say(format!("A sidecar with these settings cannot read the policies: {why}."));
            say(
                "It then knows of no TTL, length limit or expiry that a policy sets. Give its login the tag 'management',",
            );
            say("or name the API and another login under [management].");
        }
    }
}

fn print_grants(all: &[Permissions]) {
    let Some(Permissions { user, vhost, .. }) = all.first() else { return };
    let verdicts = || all.iter().flat_map(|it| &it.needs);
    let unmet = verdicts().filter(|(_, verdict)| *verdict != Verdict::Met).map(|(need, _)| need);
    let (default_exchange, others): (Vec<_>, Vec<_>) =
        unmet.partition(|it| it.necessity == Necessity::ForDeadLettering);
    if !others.is_empty() {
        let Grant { command, patterns } = Grant::new(user, vhost, &others);
        say("");
        say("Add these to the user's permissions, in set_permissions, a definitions file or Terraform.");
        say("Join each to the present pattern with a |, or use it alone if that is empty:");
        let rows = patterns.into_iter().filter(|(_, pattern)| !pattern.is_empty());
        table(rows.map(|(right, pattern)| [format!("  {}", word(right)), pattern]));
        if others.iter().any(|need| need.necessity == Necessity::ForNews) {
            say(
                "Without damper.news, a sidecar looks for others' retries once a minute, and the broker logs each look.",
            );
        }
        // The command is RabbitMQ's, and only there is a permission found missing.
        if verdicts().any(|(_, verdict)| *verdict == Verdict::Missing) {
            say("Or run this, which joins them for you and takes nothing away:");
            say(format!("  {command}"));
        }
    }
    if !default_exchange.is_empty() {
        say("");
        DEFAULT_EXCHANGE_ADVICE.lines().for_each(say);
    }
}

fn print_policies(report: Result<PolicyReport>) {
    match report {
        Ok(PolicyReport { queue, harms, delivery_limit, .. }) if harms.is_empty() => {
            say(format!("No policy can delete from '{queue}'."));
            if let Some(limit) = delivery_limit {
                say(format!("warning: its arguments or the broker's default give it a delivery limit of {limit}."));
            }
        }
        Ok(PolicyReport { queue, harms, exemptions, .. }) => {
            harms.iter().for_each(|harm| say(format!("warning: '{queue}': {harm}.")));
            say(
                "Unless that is meant, run this. It keeps the other keys as they are now, so check again when they change:",
            );
            exemptions.iter().for_each(|command| say(format!("  {command}")));
        }
        Err(problem) => {
            say(format!("warning: the policies were not checked: {problem}."));
            say("A policy that matches damper's queues can delete their messages, by message-ttl, expires, overflow,");
            say("max-length or delivery-limit. To check, add --management http://USER:PASSWORD@HOST:15672.");
        }
    }
}

fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}
