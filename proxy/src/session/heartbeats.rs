//! Stands in for a peer's heartbeats while damper does not read it, or passes nothing of it on.

use std::time::Duration;

use damper_policy::Time;

#[derive(Default)]
pub struct Heartbeats {
    /// Half the negotiated timeout, or `None` where heartbeats are off.
    pub interval: Option<Duration>,
    pub client: Peer,
    pub broker: Peer,
}

#[derive(Clone, Copy, Default)]
pub struct Peer {
    pub heard_at: Time,
    pub told_at: Time,
    /// Damper is not reading it.
    pub unread: bool,
}

impl Heartbeats {
    pub fn due_to_broker(&self) -> Option<Time> {
        self.due(self.client, self.broker)
    }

    pub fn due_to_client(&self) -> Option<Time> {
        self.due(self.broker, self.client)
    }

    /// A peer that is simply silent gets no stand-in, so that the other still notices when it dies.
    fn due(&self, from: Peer, to: Peer) -> Option<Time> {
        self.interval.filter(|_| from.unread || from.heard_at > to.told_at).map(|interval| to.told_at + interval)
    }
}
