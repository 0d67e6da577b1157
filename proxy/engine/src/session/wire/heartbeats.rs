//! Stands in for a peer's heartbeats while damper does not read it, or passes nothing of it on.

use std::time::Duration;

use damper_policy::Time;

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
        self.interval = (!timeout.is_zero()).then(|| timeout / 2);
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
        let ([client, broker], interval) = (self.peers, self.interval?);
        let is_silent = |peer: Contact| !peer.is_unread && now - peer.heard_at >= interval * 3;
        (is_silent(client) && now - broker.told_at >= interval * 3 && !is_silent(broker))
            .then(|| client.heard_at + interval * 2)
    }

    /// A peer that is simply silent gets no stand-in, so that the other still notices when it dies.
    pub fn due_to(&self, peer: Peer) -> Option<Time> {
        let (to, from) = (self.peers[peer as usize], self.peers[1 - peer as usize]);
        self.interval.filter(|_| from.is_unread || from.heard_at > to.told_at).map(|interval| to.told_at + interval)
    }
}
