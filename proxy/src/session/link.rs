//! What a connection's channels have in common: its two outputs, its timer and its view of the broker.

use std::sync::Arc;
use std::time::Duration;

use damper_codec::put;
use damper_policy::{Limit, Time, Unconfirmed};

use super::client::Client;
use super::heartbeats::Heartbeats;
use super::isolation::Isolation;
use super::pressure::Pressure;
use super::uplink::{Fence, Uplink};
use crate::outbox::Outbox;
use crate::request::{Request, Signer, Ticket};
use crate::shared::{Lease, Node, Refusal, Shared, Witness};

/// How often a condition is looked at that no event announces, such as the end of an alarm.
pub const POLL: Duration = Duration::from_millis(25);
/// The broker is not read while this much waits for the client.
const CLIENT_SLACK_BYTES: usize = 256 << 10;
/// Damper's own answers to a client that does not read them. Past this the client is not read either.
const MAX_UNREAD_ANSWERS: u32 = 100_000;
/// Channels that were reopened while the broker was stuck. Past this the client is not read.
const MAX_FENCES: usize = 10_000;
/// A read this large means that more is waiting behind it.
const BULK_READ_BYTES: usize = 64 << 10;
const PROBE_EVERY: Duration = Duration::from_millis(250);

pub struct Link {
    pub shared: Arc<Shared>,
    pub node: Arc<Node>,
    pub now: Time,
    pub wake_at: Time,
    pub random: fastrand::Rng,
    pub to_client: Outbox,
    pub to_broker: Uplink,
    pub requests: Vec<Request>,
    pub signer: Option<Signer>,
    pub is_authenticated: bool,
    pub vhost: String,
    pub client: Client,
    pub frame_max: usize,
    pub heartbeats: Heartbeats,
    pub isolation: Isolation,
    /// When a channel last closed while the app had work on another. What it had by then was not alone.
    pub had_company_at: Time,
    /// Since when the client's next frame has been made to wait.
    pub paused_at: Option<Time>,
    pub unread_answers: u32,
    /// Consumers that ack, and channels that poll.
    pub consumes: bool,
    pub publishing: Publishing,
    /// Set while the broker has blocked this connection.
    pub blocked: Option<Witness>,
    copies: u64,
    backlog: Lease,
}

#[derive(Default)]
pub struct Publishing {
    pub last_at: Option<Time>,
    pub pressure: Pressure,
    /// Over all of this connection's destinations.
    pub limit: Limit,
    /// The address of the one destination that has publishes in flight, or `None` once there are several.
    pub sole_destination: Option<usize>,
    /// The broker has left a call unanswered, and has said nothing since.
    pub unresponsive: bool,
    /// A channel was closed for want of buffer, and so is each that the client opens until there is room.
    pub refusing: bool,
    pub awaited_close_oks: u32,
    /// The last publish without confirms.
    pub unconfirmed_at: Option<Time>,
    /// The publishes behind one that got no slot have waited just as long.
    pub waited_out: bool,
    /// When confirms last went unread, which is not the broker's fault.
    pub deaf_at: Time,
    pub probe_answered_at: Time,
    bulk_read: bool,
    probed_at: Time,
}

impl Link {
    pub fn new(shared: Arc<Shared>, node: usize, seed: u64, now: Time) -> Self {
        Self {
            node: shared.nodes[node].clone(),
            backlog: shared.backlog.lease(0),
            shared,
            now,
            wake_at: Time::NEVER,
            random: fastrand::Rng::with_seed(seed),
            to_client: Outbox::default(),
            to_broker: Uplink::default(),
            requests: Vec::new(),
            signer: None,
            is_authenticated: false,
            vhost: String::new(),
            client: Client::default(),
            frame_max: 0,
            heartbeats: Heartbeats::default(),
            isolation: Isolation::default(),
            had_company_at: Time::EPOCH,
            paused_at: None,
            unread_answers: 0,
            consumes: false,
            publishing: Publishing::default(),
            blocked: None,
            copies: 0,
        }
    }

    #[inline]
    pub fn wake(&mut self, at: Time) {
        self.wake_at = self.wake_at.min(at);
    }

    /// Makes the client's next frame wait, for at most `longest`. False once that has passed.
    pub fn pause_within(&mut self, longest: Duration) -> bool {
        let until = *self.paused_at.get_or_insert(self.now) + longest;
        if self.now < until {
            self.wake(until);
        }
        self.now < until
    }

    pub fn ticket(&mut self, channel: u16) -> Ticket {
        self.copies += 1;
        Ticket { channel, serial: self.copies }
    }

    /// Whether ending the socket without a goodbye could lose a publish or one of damper's acks.
    pub fn has_entrusted(&self) -> bool {
        self.copies > 0 || self.publishing.last_at.is_some() || self.publishing.pressure.is_backed_up()
    }

    pub fn signer(&self) -> Vec<u8> {
        self.signer.as_ref().map(|signer| signer.read().clone()).unwrap_or_default()
    }

    pub fn request(&mut self, request: Request) {
        if !self.shared.observe {
            self.requests.push(request);
        }
    }

    pub fn probe(&mut self) {
        if self.now - self.publishing.probed_at >= PROBE_EVERY {
            self.publishing.probed_at = self.now;
            self.request(Request::Probe);
        }
    }

    /// `shed.after`, if damper really sheds.
    pub fn sheds_after(&self) -> Option<Duration> {
        self.shared.shed.after.filter(|_| !self.shared.observe)
    }

    /// Counts a refusal, and says whether to carry it out.
    pub fn refuse(&mut self, refusal: Refusal) -> bool {
        self.node.refused(refusal, self.shared.observe, self.now);
        if refusal != Refusal::Alarm {
            self.probe();
        }
        !self.shared.observe
    }

    /// Bytes wait, and the broker is not healthy.
    pub fn is_stuck(&self) -> bool {
        self.publishing.pressure.is_stuck(self.now) || (self.node.in_alarm() && self.publishing.pressure.is_backed_up())
    }

    /// The broker takes this connection's publishes at a healthy rate, however many of them wait.
    pub fn is_flowing(&self, after: Duration) -> bool {
        self.publishing.limit.is_healthy(self.now, after)
            || self.publishing.pressure.is_flowing(&self.node, self.now, after)
    }

    /// Whether a call made at `asked_at` should stop waiting for the broker's answer, having had `patience`.
    pub fn gives_up_on(&mut self, asked_at: Time, patience: Duration) -> bool {
        let Some(after) = self.sheds_after().filter(|_| self.publishing.last_at.is_some()) else { return false };
        let overdue = self.now - asked_at.max(self.publishing.deaf_at) >= patience && !self.is_flowing(after);
        self.publishing.unresponsive |= overdue;
        self.wake(self.now + POLL);
        self.publishing.unresponsive || self.blocked.is_some() || self.is_stuck() || self.publishing.limit.is_stalled()
    }

    /// After a refusal for want of buffer, until there is room again.
    pub fn refuses_channels(&mut self) -> bool {
        let backlog = &self.shared.backlog;
        self.publishing.refusing =
            self.publishing.refusing && backlog.used() >= backlog.limit / 4 * 3 && self.is_stuck();
        self.publishing.refusing
    }

    /// The connection to the broker has ended.
    pub fn count_undelivered(&self) {
        if self.publishing.pressure.is_backed_up() && self.publishing.last_at.is_some() {
            let (bytes, connection) = (self.to_broker.backlog(), &self.client.connection_name);
            tracing::error!(
                bytes,
                connection,
                "the broker's connection ended with publishes still buffered; they are lost"
            );
            metrics::counter!("damper_buffer_lost_bytes_total").increment(bytes as u64);
        }
    }

    pub fn takes_client_bytes(&self) -> bool {
        let (own, all) = (self.to_broker.backlog() as u64, &self.shared.backlog);
        if self.unread_answers >= MAX_UNREAD_ANSWERS || self.to_broker.fences() >= MAX_FENCES {
            return false;
        }
        if own > 0 && all.used() >= all.limit.saturating_mul(2) && self.is_stuck() {
            return false;
        }
        if Pressure::within_slack(own) {
            return true;
        }
        let blocks = self.shared.shed.unconfirmed == Unconfirmed::Block
            && self.publishing.unconfirmed_at == self.publishing.last_at;
        if blocks || self.sheds_after().is_none() {
            return false;
        }
        if self.publishing.awaited_close_oks > 0 {
            return all.used() < all.limit.saturating_mul(2);
        }
        if all.is_spent() {
            // Reading on leads to the refusal.
            return self.is_stuck();
        }
        self.node.in_alarm() || self.publishing.pressure.within_allowance(own)
    }

    pub fn takes_broker_bytes(&self) -> bool {
        self.to_client.unsent().len() < CLIENT_SLACK_BYTES
    }

    pub fn on_client_read(&mut self, bytes: usize) {
        self.publishing.waited_out &= self.publishing.bulk_read;
        self.publishing.bulk_read = bytes >= BULK_READ_BYTES;
    }

    pub fn sent(&mut self, to_client: usize, to_broker: usize) {
        self.to_client.advance(to_client);
        self.to_broker.advance(to_broker);
        if to_client > 0 {
            self.heartbeats.client.told_at = self.now;
        }
        if to_broker > 0 {
            self.heartbeats.broker.told_at = self.now;
        }
        if self.to_client.unsent().is_empty() {
            self.unread_answers = 0;
        }
        let backlog = self.to_broker.backlog() as u64;
        self.backlog.resize(backlog);
        if let Some(after) = self.shared.shed.after
            && (backlog > 0 || self.publishing.pressure.is_backed_up())
        {
            let buffer = self.shared.backlog.limit;
            self.publishing.pressure.review(to_broker as u64, backlog, &self.node, buffer, self.now, after);
            self.wake(self.now + POLL);
        }
    }

    pub fn plan_heartbeats(&mut self, reads_client: bool, reads_broker: bool) {
        if !reads_broker || self.heartbeats.broker.unread {
            self.publishing.deaf_at = self.now;
        }
        (self.heartbeats.client.unread, self.heartbeats.broker.unread) = (!reads_client, !reads_broker);
        for due in [self.heartbeats.due_to_broker(), self.heartbeats.due_to_client()].into_iter().flatten() {
            self.wake(due.max(self.now + POLL));
        }
    }

    pub fn tick(&mut self) {
        let is_due = |due: Option<Time>| due.is_some_and(|due| due <= self.now);
        if is_due(self.heartbeats.due_to_broker()) && self.to_broker.unsent().is_empty() {
            put::heartbeat(self.to_broker.ahead_of_fences());
        }
        if is_due(self.heartbeats.due_to_client()) && self.to_client.unsent().is_empty() {
            put::heartbeat(self.to_client.tail());
        }
        if self.node.in_alarm() {
            if self.blocked.is_some() {
                self.probe();
                self.wake(self.now + PROBE_EVERY);
            }
            return;
        }
        if self.to_broker.is_behind_alarm() {
            self.to_broker.lift(Fence::Alarm);
            // The wait was the alarm's doing. The broker starts afresh.
            self.publishing.pressure.forgive();
        } else if self.publishing.pressure.is_stuck(self.now) {
            self.probe();
        }
    }
}
