//! One pass over the messages that a queue holds at the start. What is not removed stays, in its order.

mod limit;
mod windows;

use std::time::{Duration, Instant};

use amq_protocol::protocol::AMQPClass;

use self::limit::DeliveryLimit;
pub use self::windows::Taken;
use self::windows::Windows;
use super::client::{Broker, Client, Depth, Publisher, Receipt};
use super::inlet::Inlet;
use super::terminal::{Progress, messages, note};
use super::{Result, interrupt};
use crate::stored::{DELIVERY_COUNT, Names, lock_of};

/// How long another consumer may sit on the queue, with nothing changing, before a scan gives up.
const RIVAL_PATIENCE: Duration = Duration::from_secs(10);
const RIVAL_PATIENCE_IN_ALL: Duration = Duration::from_secs(120);
/// A quorum queue that is sent acks faster than it can write them defers some, and a channel's close drops those.
const ACK_PERIOD: Duration = Duration::from_millis(50);

pub struct Source<'a> {
    pub broker: &'a Broker,
    pub names: &'a Names,
    pub queue: &'a str,
    /// How damper would declare the queue.
    pub declare: AMQPClass,
    /// Go on beside another consumer, or near the delivery limit.
    pub force: bool,
}

pub struct Scan<'a> {
    source: &'a Source<'a>,
    windows: Windows,
    limit: DeliveryLimit,
    /// Open once a message is near the delivery limit. From then on, what is kept is copied to the tail.
    renewal: Option<Inlet<Taken>>,
    cannot_renew: bool,
    kept_any: bool,
    /// The last message came from a quorum queue's list of returns.
    among_returns: bool,
    acked_at: Instant,
    progress: Progress,
    pub total: u64,
    pub seen: u64,
}

impl Source<'_> {
    /// Runs `work`, and then hands back what it left, however it ended.
    pub fn scan<T>(&self, work: impl FnOnce(&mut Scan<'_>) -> Result<T>) -> Result<T> {
        let mut client = Client::connect(self.broker)?;
        let start = self.await_turn(&mut client)?;
        let total = start.ready;
        let limit =
            if total == 0 { DeliveryLimit::None } else { DeliveryLimit::of(&mut client, self.queue, &self.declare)? };
        let mut scan = Scan {
            source: self,
            windows: Windows::new(client, self.queue, start),
            limit,
            renewal: None,
            cannot_renew: false,
            kept_any: false,
            among_returns: false,
            acked_at: Instant::now(),
            progress: Progress::start(),
            total,
            seen: 0,
        };
        let outcome = work(&mut scan);
        let finished = scan.keep_the_rest().and(scan.confirm_renewals());
        let handed_back = scan.windows.hand_back().and_then(|()| scan.check_completeness());
        outcome.and_then(|result| finished.and(handed_back).map(|()| result))
    }

    /// Another command hides the messages that it holds. Its consumers last until the queue has them back.
    fn await_turn(&self, client: &mut Client) -> Result<Depth> {
        let (start, mut last, mut announced) = (Instant::now(), (Depth::default(), Instant::now()), false);
        // For two that start together, and for a sidecar that searches with `basic.get`.
        let (lock, mut locked) = (lock_of(self.queue), false);
        loop {
            let depth = client.depth(self.queue)?.unwrap_or_default();
            if depth.consumers == 0 && !locked && client.lock(&lock)? {
                locked = true;
                continue;
            }
            if (depth.consumers == 0 && locked) || self.force {
                return Ok(depth);
            }
            if depth != last.0 {
                last = (depth, Instant::now());
            }
            if last.1.elapsed() > RIVAL_PATIENCE || start.elapsed() > RIVAL_PATIENCE_IN_ALL {
                return Err(format!(
                    "'{}' has another consumer, perhaps a command or auto_replay, which hides the messages that it holds; \
                     let it finish, or add --force to work on the rest",
                    self.queue
                ));
            }
            if start.elapsed() > Duration::from_secs(1) && !std::mem::replace(&mut announced, true) {
                note(format!("Waiting for another consumer of '{}' to finish.", self.queue));
            }
            interrupt::sleep(interrupt::TICK)?;
        }
    }
}

impl Scan<'_> {
    /// Each message must go on to `keep`, `remove` or a publisher. `wanted` is the most that the caller will
    /// remove soon, so that no more are taken.
    pub fn next(&mut self, wanted: u64) -> Result<Option<Taken>> {
        interrupt::check()?;
        self.take(if self.kept_any { u64::MAX } else { wanted })
    }

    fn take(&mut self, wanted: u64) -> Result<Option<Taken>> {
        if !self.windows.has_more_in_window() {
            self.windows.send_acks()?;
        }
        let Some(taken) = self.windows.next(wanted)? else { return Ok(None) };
        self.among_returns = delivery_count(&taken) > 0;
        self.seen += 1;
        self.progress.show(format_args!("{} of {} messages", self.seen, self.total));
        Ok(Some(taken))
    }

    pub fn remove(&mut self, taken: &Taken) {
        self.windows.remove(taken);
    }

    pub fn keep(&mut self, taken: Taken) -> Result {
        self.kept_any = true;
        if self.cannot_renew || (self.renewal.is_none() && !self.limit.is_near(delivery_count(&taken))) {
            return Ok(());
        }
        self.renew(taken).or_else(|problem| self.give_up_renewing(&problem))
    }

    /// Sends a publisher's batch, removes the originals of what was accepted and keeps the others.
    pub fn confirm(&mut self, publisher: &mut Publisher<Taken>, moved: &mut u64) -> Result {
        let Receipt { accepted, failed, outcome } = publisher.confirm();
        *moved += accepted.len() as u64;
        accepted.iter().for_each(|taken| self.remove(taken));
        let acked = if self.acked_at.elapsed() < ACK_PERIOD {
            Ok(())
        } else {
            self.acked_at = Instant::now();
            self.windows.send_acks()
        };
        outcome.and(acked).and(failed.into_iter().try_for_each(|taken| self.keep(taken)))
    }

    fn renew(&mut self, taken: Taken) -> Result {
        let Source { broker, names, queue, .. } = *self.source;
        let inlet = match &mut self.renewal {
            Some(inlet) => inlet,
            None => {
                let mut inlet = Inlet::open(&mut self.windows.client, broker, names, queue)?;
                inlet.publisher.ignore_room();
                note(format!(
                    "'{queue}' counts each look toward its delivery limit, so fresh copies replace its messages."
                ));
                self.renewal.insert(inlet)
            }
        };
        inlet.write(taken.message.delivery().routing_key, taken.message.header(), taken.message.body())?;
        // The first goes alone: if the queue takes no copies, no other message has spent a delivery.
        if inlet.publisher.track(taken) || self.seen == 1 { self.confirm_renewals() } else { Ok(()) }
    }

    fn confirm_renewals(&mut self) -> Result {
        let Some(inlet) = &mut self.renewal else { return Ok(()) };
        let receipt = inlet.publisher.confirm();
        receipt.accepted.iter().for_each(|taken| self.remove(taken));
        if receipt.outcome.is_err() {
            self.renewal = None;
        }
        self.windows.send_acks().and(receipt.outcome)
    }

    fn give_up_renewing(&mut self, problem: &str) -> Result {
        self.cannot_renew = true;
        let danger = format!(
            "each look at '{}' counts toward its delivery limit (20 by default), past which the broker deletes a \
             message. Half may be spent, and the messages cannot be replaced by fresh copies: {problem}",
            self.source.queue
        );
        if !self.source.force {
            return Err(format!("{danger}\nFix that before looking again, or raise the limit and add --force."));
        }
        note(format!("warning: {danger}"));
        Ok(())
    }

    /// A quorum queue puts a returned message behind those returned earlier, so order survives only if those
    /// are taken and returned too. Likewise, copies at the tail are in order only if all are copied.
    fn keep_the_rest(&mut self) -> Result {
        while self.windows.has_more_in_window() || self.must_go_on() {
            let Some(taken) = self.take(u64::MAX)? else { break };
            self.keep(taken)?;
        }
        Ok(())
    }

    fn must_go_on(&self) -> bool {
        let refused = self.cannot_renew && !self.source.force;
        !refused && (self.renewal.is_some() || (self.among_returns && self.kept_any))
    }

    fn check_completeness(&mut self) -> Result {
        if self.windows.vanished == 0 {
            return Ok(());
        }
        let (missed, queue) = (messages(self.windows.vanished), self.source.queue);
        if self.windows.depth()?.consumers > 0 && !self.source.force {
            return Err(format!("another consumer took {missed} from '{queue}' meanwhile; run this again after it"));
        }
        note(format!("warning: {missed} left '{queue}' meanwhile, by expiry, a purge or another consumer"));
        Ok(())
    }
}

/// How often a quorum queue has had the message back. A publisher's stale header does not count.
fn delivery_count(taken: &Taken) -> u64 {
    let message = &taken.message;
    message.delivery().redelivered.then(|| message.header().headers().unsigned(DELIVERY_COUNT)).flatten().unwrap_or(0)
}
