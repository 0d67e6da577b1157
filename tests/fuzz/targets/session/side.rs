//! The mover, against a scripted broker.

use std::io;
use std::rc::Rc;
use std::task::Poll;

use arbitrary::Arbitrary;
use damper_broker::amqp::login::Login;
use damper_codec::PROTOCOL_HEADER;
use damper_engine::mover::request::Reply;
use damper_engine::mover::{Mover, SessionId};
use damper_engine::relay::{MoverDriver, MoverTransport};
use damper_engine::shared::Shared;
use damper_policy::Time;

use crate::broker::Broker;
use crate::relay::Relay;

#[derive(Arbitrary, Debug)]
pub enum Act {
    Disconnect,
    RefuseDials(bool),
    ShutDown,
}

pub struct Side {
    pub mover: Mover,
    /// The one that is connected, or else the one that the next dial reaches.
    pub broker: Broker,
    driver: MoverDriver,
    is_cut: bool,
    refuses_dials: bool,
}

impl Side {
    pub fn new(shared: &Rc<Shared>, now: Time) -> Self {
        let mover = Mover::new(shared.clone(), 0, "/", Login::plain(b"app", b"secret"), now);
        let broker = Broker::new(PROTOCOL_HEADER.len());
        Self { mover, broker, driver: MoverDriver::default(), is_cut: false, refuses_dials: false }
    }

    pub fn act(&mut self, act: Act, now: Time) {
        match act {
            Act::Disconnect => self.is_cut = self.driver == MoverDriver::Connected,
            Act::RefuseDials(refuses) => self.refuses_dials = refuses,
            Act::ShutDown => self.mover.shut_down(now),
        }
    }

    /// Whether anything happened.
    pub fn poll(&mut self, relays: &mut [Relay], now: Time) -> bool {
        let is_cut = std::mem::take(&mut self.is_cut);
        let refuses_dials = self.refuses_dials;
        let mut io = Transport { broker: &mut self.broker, relays, is_cut, refuses_dials, has_written: false };
        let mut steps = 0;
        let mut has_more = false;
        while steps == 0 || now > self.mover.wake_at() {
            has_more |= self.driver.step(&mut self.mover, &mut io, now);
            steps += 1;
            assert!(steps < 100, "the mover keeps asking to be woken in the past");
        }
        has_more || io.has_written
    }
}

struct Transport<'a> {
    broker: &'a mut Broker,
    relays: &'a mut [Relay],
    is_cut: bool,
    refuses_dials: bool,
    has_written: bool,
}

impl MoverTransport for Transport<'_> {
    fn dial(&mut self) -> Poll<Result<usize, String>> {
        Poll::Ready(if self.refuses_dials { Err("connection refused".to_owned()) } else { Ok(0) })
    }

    fn read<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Poll<Result<T, String>> {
        if self.is_cut {
            return Poll::Ready(Err("the peer closed the socket".to_owned()));
        }
        self.broker.pipe.read().map_or(Poll::Pending, |bytes| Poll::Ready(Ok(take(&bytes))))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (count, frames) = self.broker.pipe.write(bytes, !self.broker.pipe.is_wild);
        self.broker.hear(&frames);
        self.has_written |= count > 0;
        Ok(count)
    }

    fn close(&mut self, _: &[u8], _: &str) {
        *self.broker = Broker::new(PROTOCOL_HEADER.len());
        self.is_cut = false;
    }

    fn send_to_session(&mut self, session: SessionId, reply: Reply) {
        self.relays.iter_mut().filter(|relay| relay.peers.id == session).for_each(|relay| relay.replies.push(reply));
    }
}
