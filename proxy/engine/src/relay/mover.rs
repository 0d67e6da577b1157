//! One mover, on a side connection that comes and goes.

use std::io;
use std::task::Poll;

use damper_policy::Time;

use crate::mover::request::Reply;
use crate::mover::{Mover, SessionId};

pub trait MoverTransport {
    /// Begins a dial, or goes on with the one that was `Pending`. Gives the index of the upstream that answered.
    fn dial(&mut self) -> Poll<Result<usize, String>>;
    /// Lends what has come to `take`. An error says why the stream has ended.
    fn read<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Poll<Result<T, String>>;
    /// Returns how much the socket took.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize>;
    /// Ends the dial or the connection. `unsent` may hold a close-ok, so an open socket is offered it first.
    fn close(&mut self, unsent: &[u8], cause: &str);
    fn send_to_session(&mut self, session: SessionId, reply: Reply);
}

/// It borrows its mover for each step, since sessions hand that their requests in between.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum MoverDriver {
    #[default]
    Disconnected,
    Dialling,
    Connected,
}

impl MoverDriver {
    /// Returns whether to step again without waiting.
    #[must_use]
    pub fn step(&mut self, mover: &mut Mover, io: &mut impl MoverTransport, now: Time) -> bool {
        let has_worked = self.work(mover, io, now).unwrap_or_else(|cause| {
            *self = Self::Disconnected;
            io.close(mover.for_broker(), &cause);
            mover.on_disconnected(&cause, now);
            true
        });
        mover.take_replies().into_iter().for_each(|(session, reply)| io.send_to_session(session, reply));
        has_worked
    }

    fn work(&mut self, mover: &mut Mover, io: &mut impl MoverTransport, now: Time) -> Result<bool, String> {
        let is_due = now >= mover.wake_at();
        if is_due {
            mover.on_timer(now)?;
        }
        match self {
            Self::Disconnected if !mover.wants_to_dial(now) => Ok(is_due),
            Self::Disconnected | Self::Dialling => {
                *self = Self::Dialling;
                let Poll::Ready(node) = io.dial()? else { return Ok(is_due) };
                *self = Self::Connected;
                mover.on_connected(node, now);
                Ok(true)
            }
            Self::Connected => {
                let read = io.read(|bytes| mover.on_bytes(bytes, now))?;
                let has_read = read?.is_ready();
                let written = io.write(mover.for_broker()).map_err(|error| error.to_string())?;
                mover.sent(written, now);
                Ok(is_due || has_read)
            }
        }
    }
}
