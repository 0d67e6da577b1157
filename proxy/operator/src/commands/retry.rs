//! `damper retry`.

use damper_host::terminal::say;

use super::args::{Context, Targets};
use super::question::LiftLimit;
use crate::actions::error::Result;
use crate::actions::retry::retry;

pub const EXAMPLES: &str = "\
Use it once a fix is out. Retries stay under the rate, and a pause holds them back. For parked messages, use failed replay.

Examples:
  damper retry orders --url amqp://ops:secret@rabbit/shop
  damper retry --match 'payments.*'";

#[derive(clap::Args)]
pub struct Retry {
    #[command(flatten)]
    targets: Targets,
    /// Go on where a policy that damper cannot rule out may delete messages from the wait queue
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    lift_limit: LiftLimit,
}

pub fn run(Retry { targets, force, lift_limit }: Retry, context: &Context) -> Result {
    targets.each(context, false, |job| {
        let job = lift_limit.applied_to(job.forced(force));
        retry(&job).map(|report| report.sentences(&job.queue).into_iter().for_each(say))
    })
}
