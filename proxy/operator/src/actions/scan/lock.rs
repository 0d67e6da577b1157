//! One command at a time reads a queue, because each hides the messages that it holds.

use std::time::{Duration, Instant};

use damper_broker::stored::lock_of;

use super::source::Source;
use crate::actions::caller::TICK;
use crate::actions::client::{Client, Depth};
use crate::actions::error::Result;

/// How long another consumer may sit on the queue, with nothing changing, before a scan gives up.
const RIVAL_PATIENCE: Duration = Duration::from_secs(10);
const RIVAL_PATIENCE_IN_ALL: Duration = Duration::from_secs(120);
/// A sidecar takes the lock for less.
const MOMENT: Duration = Duration::from_secs(1);

/// Another command's consumers last until the queue has its messages back.
pub fn acquire(Source { job, names, queue, .. }: Source<'_>, client: &mut Client) -> Result<Depth> {
    let (start, mut last, mut announced) = (Instant::now(), (Depth::default(), Instant::now()), false);
    // For two that start together, and for a sidecar that searches with `basic.get`.
    // The second is for a login that may not declare the first. Any that can replay may use the exchange's name.
    // The shared failed queue has its exchange's name, and so only the first.
    let (first, mut locked) = (lock_of(queue), false);
    let second = Some(&names.exchange).filter(|name| **name != names.failed);
    loop {
        let depth = client.depth(queue)?.unwrap_or_default();
        let is_free = depth.consumers == 0;
        if is_free && !locked && client.lock(&first)? && second.map_or(Ok(true), |name| client.lock(name))? {
            locked = true;
            continue;
        }
        if (is_free && locked) || job.force {
            return Ok(depth);
        }
        if depth != last.0 {
            last = (depth, Instant::now());
        }
        if !job.waits_its_turn && start.elapsed() > MOMENT {
            return Err(format!(
                "busy: another operator, a command or a consumer is reading '{queue}'; try again when that has finished"
            ));
        }
        if last.1.elapsed() > RIVAL_PATIENCE || start.elapsed() > RIVAL_PATIENCE_IN_ALL {
            return Err(format!(
                "'{queue}' is busy: it has another consumer, perhaps a command or auto_replay, which hides the messages that it \
                 holds; let it finish, or add --force to work on the rest"
            ));
        }
        if start.elapsed() > MOMENT && !std::mem::replace(&mut announced, true) {
            job.note(format!("Waiting for another consumer of '{queue}' to finish."));
        }
        job.caller.sleep(TICK)?;
    }
}
