//! A session's requests to its mover.

use crate::mover::request::{Request, Ticket};

#[derive(Default)]
pub struct MoverHandle {
    requests: Vec<Request>,
    tickets: u64,
}

impl MoverHandle {
    pub fn request(&mut self, request: Request) {
        self.requests.push(request);
    }

    /// A new ticket, by which the mover's answer to a copy finds its way back to the channel.
    pub fn ticket(&mut self, channel: u16) -> Ticket {
        self.tickets += 1;
        Ticket { channel, serial: self.tickets }
    }

    pub fn has_copied(&self) -> bool {
        self.tickets > 0
    }

    pub fn take_requests(&mut self) -> Vec<Request> {
        std::mem::take(&mut self.requests)
    }
}
