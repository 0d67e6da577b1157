//! The mover on a simulated side connection.

use std::io;
use std::task::Poll;

use damper_broker::queue::ApiError;
use damper_codec::PROTOCOL_HEADER;
use damper_engine::mover::request::Reply;
use damper_engine::mover::{Mover, SessionId};
use damper_engine::relay::{MoverDriver, MoverTransport};

use crate::audit::Pace;
use crate::broker::Broker;
use crate::env::Env;
use crate::net::Socket;

pub struct Side {
    pub mover: Mover,
    pub socket: Option<Socket>,
    pub is_woken: bool,
    pub is_stopping: bool,
    driver: MoverDriver,
    /// How much of the mover's unsent output the pace has seen.
    paced: usize,
}

impl Side {
    pub fn new(mover: Mover) -> Self {
        Self { mover, socket: None, is_woken: true, is_stopping: false, driver: MoverDriver::default(), paced: 0 }
    }

    pub fn is_ready(&mut self, env: &mut Env) -> bool {
        let has_output = !self.mover.for_broker().is_empty();
        let is_ready = |socket: &Socket, env| socket.is_readable(env) || (has_output && socket.is_writable());
        std::mem::take(&mut self.is_woken)
            || env.is_due(self.mover.wake_at())
            || self.socket.as_ref().is_some_and(|socket| is_ready(socket, env))
    }

    pub fn step(&mut self, broker: &mut Broker, pace: &mut Pace, env: &mut Env) -> Vec<(SessionId, Reply)> {
        let (socket, paced, now) = (&mut self.socket, &mut self.paced, env.now);
        let mut io = Transport { socket, paced, broker, pace, env, replies: Vec::new() };
        self.is_woken = self.driver.step(&mut self.mover, &mut io, now);
        // The model broker has no management API.
        if self.mover.next_api_question(now).is_some() {
            self.mover.on_api_answer(Err(ApiError::Refused("there is none".to_owned())), now);
            self.is_woken = true;
        }
        io.replies
    }
}

struct Transport<'a> {
    socket: &'a mut Option<Socket>,
    paced: &'a mut usize,
    broker: &'a mut Broker,
    pace: &'a mut Pace,
    env: &'a mut Env,
    replies: Vec<(SessionId, Reply)>,
}

impl MoverTransport for Transport<'_> {
    fn dial(&mut self) -> Poll<Result<usize, String>> {
        (*self.socket, *self.paced) = (self.broker.dial(self.env.now), PROTOCOL_HEADER.len());
        Poll::Ready(self.socket.as_ref().map(|_| 0).ok_or("connection refused".to_owned()))
    }

    fn read<T>(&mut self, take: impl FnOnce(&[u8]) -> T) -> Poll<Result<T, String>> {
        self.socket.as_ref().unwrap().poll_read(self.env).map_ok(|bytes| take(&bytes))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pace.check(&bytes[*self.paced..], &mut self.env.audit);
        let count = self.socket.as_ref().unwrap().write(bytes, self.env);
        *self.paced = bytes.len() - count;
        Ok(count)
    }

    fn close(&mut self, unsent: &[u8], cause: &str) {
        self.env.trace(format_args!("a mover is disconnected: {cause}"));
        self.socket.take().iter().for_each(|socket| _ = socket.write(unsent, self.env));
        self.env.stirred = true;
    }

    fn send_to_session(&mut self, session: SessionId, reply: Reply) {
        self.replies.push((session, reply));
    }
}
