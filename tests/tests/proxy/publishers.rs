//! Publishers that number their messages and check every answer, and a reader for what arrived.

use std::collections::BTreeSet;
use std::io::Write;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use damper_codec::{Header, Method, Outcome, Property, put};
use damper_tests::{Args, Damper, Endpoint, Incoming, Raw, Vhost, eventually, eventually_eq};

/// Long enough for `shed.after` to have passed twice.
pub const WELL_PAST_SHEDDING: Duration = Duration::from_millis(2500);
/// The size of a publish without confirms.
pub const BULKY: usize = 64 << 10;
/// So many of them overfill the default buffer, but not twice over.
pub const OVER_THE_BUFFER: u64 = 480;

pub fn numbered(number: u64, size: usize) -> Vec<u8> {
    let mut body = vec![0; size];
    body[..8].copy_from_slice(&number.to_be_bytes());
    body
}

/// The frames of a persistent publish to a queue on channel 1.
pub fn publish_frames(queue: &str, body: &[u8]) -> Vec<u8> {
    let mut header = Header::default().with(Property::DeliveryMode, Some(&[2]));
    header.body_size = body.len() as u64;
    let publish = put::Publish { exchange: b"", routing_key: queue.as_bytes(), mandatory: false, header };
    let mut frames = Vec::new();
    put::publish(&mut frames, 1, &publish, [body], 128 << 10);
    frames
}

/// Takes the numbered messages that are in the queue now.
pub fn arrived(vhost: &Vhost, queue: &str) -> Vec<u64> {
    let count = vhost.depth(queue);
    let mut raw = Raw::connect(&vhost.direct);
    let no_ack = 2;
    raw.expect(Args::method(60, 20).u16(0).short(queue).short("").u8(no_ack).long([]));
    let number =
        |delivery: Incoming| u64::from_be_bytes(*delivery.message.body().next().unwrap().first_chunk().unwrap());
    let numbers = (0..count).map(|_| number(raw.delivery())).collect();
    raw.close();
    numbers
}

/// The messages 0 to `count - 1` reach the queue, once each and in order.
#[track_caller]
pub fn assert_all_arrive(vhost: &Vhost, queue: &str, count: u64) {
    eventually_eq("messages that arrived", count, || vhost.depth(queue) as u64);
    assert_eq!(arrived(vhost, queue), Vec::from_iter(0..count));
}

pub fn shed(damper: &Damper, reason: &str) -> usize {
    damper.metric("damper_shed_total", &[("reason", reason)]) as usize
}

#[track_caller]
pub fn assert_logs_one_episode(damper: &Damper) {
    damper.await_log("shedding ended");
    let log = damper.log();
    assert_eq!(["shedding started", "shedding ended"].map(|line| log.matches(line).count()), [1, 1]);
}

/// Publishes without confirms until the channel is closed with 311, and answers that. Returns how many it sent.
#[track_caller]
pub fn flood_until_refused(raw: &mut Raw, queue: &str) -> u64 {
    for sent in 1..=4 * OVER_THE_BUFFER {
        raw.publish(queue, numbered(sent - 1, BULKY));
        if let Some(close) = raw.try_receive(Duration::from_millis(1)).filter(|incoming| incoming.close().is_some()) {
            accept_refusal(raw, &close, "buffer is full");
            return sent;
        }
    }
    panic!("the publisher was never refused");
}

#[track_caller]
pub fn accept_refusal(raw: &mut Raw, close: &Incoming, reason: &str) {
    let is_refusal = close.close().is_some_and(|(code, text)| code == 311 && text.contains(reason));
    assert!(is_refusal && close.channel == raw.channel, "{close:?}");
    raw.send(Args::method(20, 41));
}

/// Publishes without confirms on channel 1 from another thread, which may block.
pub fn flood_in_background(raw: &Raw, queue: &'static str, count: u64) -> JoinHandle<()> {
    let mut socket = raw.socket.try_clone().unwrap();
    thread::spawn(move || {
        for number in 0..count {
            socket.write_all(&publish_frames(queue, &numbered(number, BULKY))).unwrap();
        }
    })
}

/// A channel in confirm mode. Each body holds its confirm number. A second answer to a publish fails the test.
pub struct Confirming {
    pub raw: Raw,
    pub size: usize,
    pub acked: BTreeSet<u64>,
    pub nacked: BTreeSet<u64>,
    pub unanswered: BTreeSet<u64>,
    /// Whatever else was received.
    pub others: Vec<Incoming>,
    sent: u64,
}

impl Confirming {
    pub fn connect(endpoint: &Endpoint) -> Self {
        Self::on(Raw::connect(endpoint))
    }

    pub fn on(mut raw: Raw) -> Self {
        raw.confirm_select();
        let (acked, nacked, unanswered, others) = <_>::default();
        Self { raw, size: 900, acked, nacked, unanswered, others, sent: 0 }
    }

    /// A mandatory publish. Returns its number.
    pub fn send(&mut self, queue: &str) -> u64 {
        let number = self.count_one();
        let header = Header::default().with(Property::DeliveryMode, Some(&[2]));
        let publish = put::Publish { exchange: b"", routing_key: queue.as_bytes(), mandatory: true, header };
        self.raw.publish_with(publish, &numbered(number, self.size));
        number
    }

    /// For a publish that the caller sends itself.
    pub fn count_one(&mut self) -> u64 {
        self.sent += 1;
        self.unanswered.insert(self.sent);
        self.sent
    }

    /// Publishes, waits for all answers, and says whether this one was an ack.
    #[track_caller]
    pub fn call(&mut self, queue: &str) -> bool {
        let number = self.send(queue);
        self.await_answers();
        self.acked.contains(&number)
    }

    #[track_caller]
    pub fn call_until_acked(&mut self, queue: &str) {
        eventually("a publish is acked", || self.call(queue));
    }

    #[track_caller]
    pub fn await_answers(&mut self) {
        while !self.unanswered.is_empty() {
            self.receive();
        }
    }

    #[track_caller]
    pub fn receive(&mut self) {
        let incoming = self.raw.receive();
        self.record(incoming);
    }

    /// Reads until nothing has come for `silence`.
    pub fn listen(&mut self, silence: Duration) {
        while let Some(incoming) = self.raw.try_receive(silence) {
            self.record(incoming);
        }
    }

    /// Every acked publish is in the queue, once and in order. Returns the nacked ones that are there too.
    #[track_caller]
    pub fn assert_acked_arrived(&self, vhost: &Vhost, queue: &str) -> Vec<u64> {
        let (acked, nacked): (Vec<_>, _) = arrived(vhost, queue).iter().partition(|number| self.acked.contains(number));
        assert_eq!(acked, Vec::from_iter(self.acked.iter().copied()));
        nacked
    }

    #[track_caller]
    fn record(&mut self, incoming: Incoming) {
        assert_eq!(incoming.close(), None);
        let Method::Settle(answer) = incoming.method() else { return self.others.push(incoming) };
        assert!(self.unanswered.contains(&answer.tag), "{answer:?} answers a publish that awaits no answer");
        let first = if answer.multiple { 0 } else { answer.tag };
        for number in Vec::from_iter(self.unanswered.range(first..=answer.tag).copied()) {
            self.unanswered.remove(&number);
            if answer.outcome == Outcome::Ack { &mut self.acked } else { &mut self.nacked }.insert(number);
        }
    }
}
