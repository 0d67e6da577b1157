//! A client's place under the connection limit.

use std::rc::Rc;

use super::state::Server;

pub struct ConnectionSlot(Rc<Server>);

impl ConnectionSlot {
    pub fn take(server: &Rc<Server>) -> Option<Self> {
        let connections = &server.shared.connections;
        (connections.get() < server.config.limits.connections as u64).then(|| {
            connections.update(|count| count + 1);
            Self(server.clone())
        })
    }

    pub fn server(&self) -> &Rc<Server> {
        &self.0
    }

    /// A connection to the broker can outlive its client. As many again as the limit may do so without a slot.
    pub fn may_be_given_up(&self) -> bool {
        let slots_taken = self.0.shared.connections.get() as usize;
        self.0.sessions.borrow().len().saturating_sub(slots_taken) < self.0.config.limits.connections
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.0.shared.connections.update(|count| count - 1);
        self.0.drain_progress.notify_one();
    }
}
