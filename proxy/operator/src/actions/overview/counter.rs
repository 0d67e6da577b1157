//! Has the broker count one queue after another, and goes on past those that do not answer.

use std::time::{Duration, Instant};

use crate::actions::client::{Broker, Client, Presence};
use crate::actions::error::Result;

/// Once one queue has used up its time, others on its node would too.
const PATIENCE_AFTER_SILENCE: Duration = Duration::from_secs(1);

pub struct Counter<'a> {
    broker: &'a Broker,
    client: Client,
    deadline: Instant,
    has_met_silence: bool,
}

impl<'a> Counter<'a> {
    pub fn new(broker: &'a Broker, client: Client, deadline: Instant) -> Self {
        Self { broker, client, deadline, has_met_silence: false }
    }

    /// `None` once there is no time left to ask. Fails only if the broker itself has gone.
    pub fn find(&mut self, queue: &str) -> Result<Option<Presence>> {
        let asked_at = Instant::now();
        let Some(client) = self.client()? else { return Ok(None) };
        match client.find(queue) {
            Ok(presence) => Ok(Some(presence)),
            Err(_) if self.is_late() && asked_at.elapsed() < PATIENCE_AFTER_SILENCE => Ok(None),
            Err(problem) => {
                self.has_met_silence = true;
                Ok(Some(Presence::OutOfReach(problem)))
            }
        }
    }

    /// `None` if the broker does not say.
    pub fn has_exchange(&mut self, exchange: &str) -> Result<Option<bool>> {
        Ok(self.client()?.and_then(|client| client.has_exchange(exchange).ok()))
    }

    /// A call that went unanswered blocks its connection, so the next gets a new one.
    fn client(&mut self) -> Result<Option<&mut Client>> {
        if self.is_late() {
            return Ok(None);
        }
        if self.client.has_failed() {
            self.client = match Client::connect_until(self.broker, Some(self.deadline)) {
                Err(_) if self.is_late() => return Ok(None),
                connected => connected?,
            };
        }
        let soon = Instant::now() + PATIENCE_AFTER_SILENCE;
        self.client.give_up_at(if self.has_met_silence { self.deadline.min(soon) } else { self.deadline });
        Ok(Some(&mut self.client))
    }

    fn is_late(&self) -> bool {
        Instant::now() >= self.deadline
    }
}
