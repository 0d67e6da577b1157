//! Stands in for a peer's heartbeats while damper does not read it, or passes nothing of it on.

use std::time::Duration;

use damper_policy::Time;

/// A peer that has missed this many heartbeats may be dropped at any moment. RabbitMQ does it by the fourth.
const SILENT_AFTER_INTERVALS: u32 = 3;

#[derive(Clone, Copy)]
pub enum Peer {
    Client,
    Broker,
}

#[derive(Default)]
pub struct Heartbeats {
    /// Half the negotiated timeout, or `None` where heartbeats are off.
    interval: Option<Duration>,
    peers: [Contact; 2],
}

#[derive(Clone, Copy, Default)]
struct Contact {
    heard_at: Time,
    told_at: Time,
    is_unread: bool,
}

impl Heartbeats {
    pub fn agree(&mut self, timeout: Duration) {
        self.interval = if timeout.is_zero() { None } else { Some(timeout / 2) };
    }

    pub fn heard(&mut self, peer: Peer, now: Time) {
        self.peers[peer as usize].heard_at = now;
    }

    pub fn told(&mut self, peer: Peer, now: Time) {
        self.peers[peer as usize].told_at = now;
    }

    pub fn set_reading(&mut self, peer: Peer, is_read: bool) {
        self.peers[peer as usize].is_unread = !is_read;
    }

    /// When the client's heartbeat became overdue, if that is why the broker would drop it now. RabbitMQ waits for two
    /// timeouts, and a broker that is silent too was cut off.
    pub fn client_silent_since(&self, now: Time) -> Option<Time> {
        let interval = self.interval?;
        let [client, broker] = self.peers;
        let silence = interval * SILENT_AFTER_INTERVALS;
        let is_silent = |peer: Contact| !peer.is_unread && now - peer.heard_at >= silence;
        let has_broker_heard_nothing = now - broker.told_at >= silence;
        if is_silent(client) && has_broker_heard_nothing && !is_silent(broker) {
            let timeout = interval * 2;
            return Some(client.heard_at + timeout);
        }
        None
    }

    /// A peer that is simply silent gets no stand-in, so that the other still notices when it dies.
    pub fn due_to(&self, peer: Peer) -> Option<Time> {
        let interval = self.interval?;
        let [client, broker] = self.peers;
        let (receiver, sender) = match peer {
            Peer::Client => (client, broker),
            Peer::Broker => (broker, client),
        };
        let may_be_alive = sender.is_unread || sender.heard_at > receiver.told_at;
        if may_be_alive { Some(receiver.told_at + interval) } else { None }
    }
}
