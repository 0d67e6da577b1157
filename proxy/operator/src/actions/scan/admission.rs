//! Whether a scan may begin: only where a message that is handed back is neither deleted nor hidden.
//!
//! A quorum queue deletes a message that comes back more often than its delivery limit. A policy can set that limit,
//! whatever the queue's own argument says, and AMQP does not show policies. An action that means to remove every message
//! is no exception: it hands back what it could not move and what it held at a kill, and it learns a message's count
//! only by taking it.

use std::time::{Duration, Instant};

use damper_broker::queue::QueueSettings;

use super::lift::Lift;
use crate::actions::caller::Update;
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::{Job, Lifting};
use crate::actions::management::QueueView;
use crate::actions::text::shell_word;

/// A quorum queue reports its settings every 5 s, and a busy one may miss a turn.
const EFFECT_PATIENCE: Duration = Duration::from_secs(20);
const EFFECT_POLL: Duration = Duration::from_secs(1);

/// What shows that a change of policy has reached the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    /// It reported a limit before, and has stopped.
    NoLimitReported,
    /// It may never have reported anything, so silence shows nothing.
    NewLimitReported,
}

/// For a queue that may count what is handed back. Lifts its limit if the operator agrees.
pub fn require_safe_hand_back(job: &Job, client: &Client, queue: &str) -> Result {
    let Err(danger) = make_safe(job, client, queue) else { return Ok(()) };
    job.caller.check_cancelled()?;
    if !job.broker.takes_risks {
        return Err(format!("{danger}\nNo message was touched. To take the risk, add --force."));
    }
    job.note(format!("warning: {}", danger.lines().next().unwrap_or_default()));
    Ok(())
}

/// The first line of an error says what the danger is, and the others how to remove it.
fn make_safe(job: &Job, client: &Client, queue: &str) -> Result {
    let (view, settings) = ask(job, client, queue)?;
    match hazard(&settings, client) {
        Some(hazard) => lift(job, client, &view, &settings).map_err(|fix| format!("{hazard}\n{fix}"))?,
        None if reported_limit(&view, settings, client).is_none() => return Ok(()),
        // The policies have no limit any more, and the queue has not caught up.
        None => return await_effect(job, client, queue, Evidence::NoLimitReported),
    }
    await_effect(job, client, queue, Evidence::NewLimitReported)
}

fn ask(job: &Job, client: &Client, queue: &str) -> Result<(QueueView, QueueSettings)> {
    let unknown = |why: String| {
        format!(
            "'{queue}' may have a delivery limit, past which the broker deletes a message that is handed back: {why}.\n\
             Let damper read the policies, with --management."
        )
    };
    let view = job.broker.management.view(&client.cluster_name, queue).map_err(unknown)?;
    let settings = view.facts.settings().map_err(|why| unknown(why.to_string()))?;
    Ok((view, settings))
}

/// What the queue's arguments and policies would do to a message that is handed back.
fn hazard(settings: &QueueSettings, client: &Client) -> Option<String> {
    let queue = &settings.name;
    if let Some(limit) = settings.delivery_limit(client.version.0) {
        return Some(format!(
            "'{queue}' has a delivery limit of {limit}. Each look counts as a delivery, and past the limit the broker \
             deletes the message."
        ));
    }
    settings.delays_requeues().then(|| format!("'{queue}' has a delayed retry, which hides what a look hands back."))
}

/// The limit that the queue itself last reported, which follows a change of policy by some seconds.
fn reported_limit(view: &QueueView, settings: QueueSettings, client: &Client) -> Option<i64> {
    let major_version = client.version.0;
    let in_effect = &view.statistics["delivery_limit"];
    if settings.is_reachable_limit(in_effect, major_version) {
        return in_effect.as_i64();
    }
    settings.with_statistics(view.statistics.clone()).delivery_limit(major_version)
}

fn lift(job: &Job, client: &Client, view: &QueueView, settings: &QueueSettings) -> Result {
    let queue = &settings.name;
    if matches!(job.lifting, Lifting::NotOnAGuess) {
        let queue = shell_word(queue);
        return Err(format!(
            "{queue} is only a guess, and may hold an app's live work, so its limit stays. If it is meant, add \
             --failed-queue {queue}"
        ));
    }
    let vhost = &job.broker.vhost;
    let lift = Lift::plan(settings, &view.statistics, client.version.0, vhost)?;
    let command = lift.command(vhost);
    if !is_agreed(job, client, settings)? {
        job.caller.tell(Update::Liftable(queue.clone()));
        return Err(format!(
            "Add --lift-limit to lift that for this queue, or have an administrator run:\n  {command}"
        ));
    }
    lift.apply(&job.broker.management)
        .map_err(|problem| format!("Damper could not lift that: {problem}. Have an administrator run:\n  {command}"))?;
    job.note(format!(
        "Lifted the delivery limit of '{queue}' with the policy '{}', which keeps the other keys as they are now. Leave \
         it in place: the looks still count, and a limit that came back would apply to them.",
        lift.name()
    ));
    Ok(())
}

fn is_agreed(job: &Job, client: &Client, settings: &QueueSettings) -> Result<bool> {
    match job.lifting {
        Lifting::Agreed => Ok(true),
        Lifting::Ask(ask) if !job.broker.takes_risks => {
            job.note(hazard(settings, client).unwrap_or_default());
            ask("Lift that for this queue, with a policy that keeps its other settings?", &job.caller)
        }
        Lifting::Ask(_) | Lifting::Refused | Lifting::NotOnAGuess => Ok(false),
    }
}

/// The broker answers a new policy with success even if it could not pass it on to the queue.
fn await_effect(job: &Job, client: &Client, queue: &str, evidence: Evidence) -> Result {
    job.note(format!("Waiting for '{queue}' to report that it has no delivery limit, which takes about 5 s."));
    let start = Instant::now();
    loop {
        let (view, settings) = ask(job, client, queue)?;
        let has_reported = evidence == Evidence::NoLimitReported || reports_its_limit(&view);
        let still_delays = settings.delays_requeues();
        if has_reported && !still_delays && reported_limit(&view, settings, client).is_none() {
            return Ok(());
        }
        if start.elapsed() > EFFECT_PATIENCE {
            return Err(why_not_in_effect(queue, has_reported));
        }
        job.caller.sleep(EFFECT_POLL)?;
    }
}

/// A queue has no statistics while it is new or has no leader, or if the broker collects no metrics.
fn reports_its_limit(view: &QueueView) -> bool {
    let policy_in_effect = view.statistics["effective_policy_definition"].as_object();
    !view.statistics["delivery_limit"].is_null() || policy_in_effect.is_some_and(|keys| !keys.is_empty())
}

fn why_not_in_effect(queue: &str, has_reported: bool) -> String {
    if has_reported {
        return format!(
            "'{queue}' still reports a delivery limit or a delayed retry, which its policy should have lifted.\n\
             See whether the queue has a leader, and set that policy again."
        );
    }
    format!(
        "'{queue}' does not report whether its new policy is in effect.\n\
         If the broker collects no metrics, see that the queue has a leader, and run this again."
    )
}
