//! A client that logs in and answers closes by itself, and otherwise does as the script says.

use arbitrary::Arbitrary;
use damper_codec::{Frame, Kind, Method, Outcome, Settle, TableBuilder, put};

use crate::content::{Content, QUEUE};
use crate::pick;
use crate::pipe::{self, FRAME_MAX, Pipe, long, short};
use crate::settings::Settings;

const QUEUES: [&[u8]; 7] = [QUEUE.as_bytes(), b"r", b"", b"q.failed", b"amq.rabbitmq.reply-to", b"\xff", &[b'n'; 250]];
const TAGS: [&[u8]; 3] = [b"a", b"b", b""];
const ARGUMENTS: [(&str, &str); 5] = [
    ("", ""),
    ("x-queue-type", "stream"),
    ("x-stream-offset", "first"),
    ("x-queue-type", "quorum"),
    ("x-overflow", "reject-publish"),
];
const NUMBERS: [&str; 4] = ["", "x-message-ttl", "x-max-length", "x-expires"];
const TICKET: &[u8] = &[0, 0];

#[derive(Arbitrary, Debug)]
pub enum Act {
    /// Settles a recent delivery, on its own channel.
    Settle {
        age: u8,
        multiple: bool,
        outcome: u8,
    },
    Publish {
        to: u8,
        content: Content,
    },
    Call(Call),
    /// Later publishes and calls go to the other channel.
    SwitchChannel,
    Socket(pipe::Act),
}

#[derive(Arbitrary, Debug)]
pub enum Call {
    Consume { queue: u8, tag: u8, flags: u8, arguments: u8 },
    Cancel { tag: u8, nowait: bool },
    Get { queue: u8, no_ack: bool },
    Declare { queue: u8, flags: u8, arguments: u8 },
    Purge { queue: u8, nowait: bool },
    Delete { queue: u8, flags: u8 },
    Settle { tag: u8, multiple: bool, outcome: u8 },
    Recover { asynchronous: bool, requeue: bool },
    Confirm { nowait: bool },
    Transaction(u8),
    Open,
    Close { connection: bool, clean: bool },
    UpdateSecret,
    AnswerCloses(bool),
}

pub struct Client {
    pub pipe: Pipe,
    channel: u16,
    deliveries: Vec<(u16, u64)>,
    unanswered_closes: Vec<u16>,
    answers_closes: bool,
    head_start: u8,
    heartbeat_seconds: u8,
    product: &'static str,
}

impl Client {
    pub fn new(settings: &Settings) -> Self {
        Self {
            pipe: Pipe::new(0),
            channel: 1,
            deliveries: Vec::new(),
            unanswered_closes: Vec::new(),
            answers_closes: true,
            head_start: pick(&[4, 4, 4, 4, 3, 2, 1, 0], settings.head_start),
            heartbeat_seconds: if settings.heartbeats { 2 } else { 0 },
            product: if settings.hangs_when_blocked { "lapin" } else { "pika" },
        }
    }

    pub fn act(&mut self, act: Act) {
        match act {
            Act::Settle { age, multiple, outcome } => {
                if let Some(at) = usize::from(age).checked_rem(self.deliveries.len()) {
                    let (channel, tag) = self.deliveries.remove(at);
                    self.settle(channel, tag, multiple, outcome);
                }
            }
            Act::Publish { to, content } => {
                let exchange = pick(&["", "events"], to / 8).as_bytes();
                let arguments = [TICKET, &short(exchange), &short(pick(&QUEUES, to)), &[to >> 7]];
                self.pipe.call(self.channel, (60, 40), &arguments);
                content.write(&mut self.pipe.out, self.channel);
            }
            Act::Call(call) => self.call(call),
            Act::SwitchChannel => self.channel = 3 - self.channel,
            Act::Socket(act) => self.pipe.act(act),
        }
    }

    fn call(&mut self, call: Call) {
        let pipe = &mut self.pipe;
        let channel = self.channel;
        let name = |choice| [TICKET, &short(pick(&QUEUES, choice))].concat();
        match call {
            Call::Consume { queue, tag, flags, arguments } => {
                pipe.call(channel, (60, 20), &[&name(queue), &short(pick(&TAGS, tag)), &[flags], &table(arguments)]);
            }
            Call::Cancel { tag, nowait } => pipe.call(channel, (60, 30), &[&short(pick(&TAGS, tag)), &[nowait.into()]]),
            Call::Get { queue, no_ack } => pipe.call(channel, (60, 70), &[&name(queue), &[no_ack.into()]]),
            Call::Declare { queue, flags, arguments } => {
                pipe.call(channel, (50, 10), &[&name(queue), &[flags], &table(arguments)]);
            }
            Call::Purge { queue, nowait } => pipe.call(channel, (50, 30), &[&name(queue), &[nowait.into()]]),
            Call::Delete { queue, flags } => pipe.call(channel, (50, 40), &[&name(queue), &[flags]]),
            Call::Settle { tag, multiple, outcome } => {
                self.settle(channel, pick(&[0, 1, 2, 3, 4, 5, 9, u64::MAX], tag), multiple, outcome);
            }
            Call::Recover { asynchronous, requeue } => {
                pipe.call(channel, (60, if asynchronous { 100 } else { 110 }), &[&[requeue.into()]]);
            }
            Call::Confirm { nowait } => pipe.call(channel, (85, 10), &[&[nowait.into()]]),
            Call::Transaction(step) => pipe.call(channel, (90, pick(&[10, 20, 30], step)), &[]),
            Call::Open => pipe.call(channel, (20, 10), &[&[0]]),
            Call::Close { connection, clean } => {
                put::close(&mut pipe.out, if connection { 0 } else { channel }, if clean { 200 } else { 541 }, "bye");
            }
            Call::UpdateSecret => pipe.call(0, (10, 70), &[&long(b"token"), &short(b"expiry")]),
            Call::AnswerCloses(answers) => self.answers_closes = answers,
        }
    }

    fn settle(&mut self, channel: u16, tag: u64, multiple: bool, outcome: u8) {
        let outcome = pick(&[Outcome::Requeue, Outcome::Ack, Outcome::Discard], outcome);
        put::settle(&mut self.pipe.out, channel, Settle { tag, multiple, outcome });
    }

    pub fn hear(&mut self, frames: &[u8]) {
        for frame in Frame::all(frames).filter(|frame| frame.kind == Kind::Method) {
            match Method::parse(frame.payload) {
                Ok(Method::Start { .. }) if self.head_start > 0 => {
                    let mut properties = TableBuilder::default();
                    properties.text("product", self.product);
                    put::start_ok(&mut self.pipe.out, properties.table(), b"PLAIN", b"\0app\0secret");
                }
                Ok(Method::Tune(_)) if self.head_start > 1 => {
                    self.pipe.call(0, (10, 31), &[&[0, 9], &FRAME_MAX.to_be_bytes(), &[0, self.heartbeat_seconds]]);
                    self.pipe.call(0, (10, 40), &[&short(b"/"), &[0, 0]]);
                }
                Ok(Method::OpenOk) if self.head_start > 2 => {
                    [1, 2].into_iter().for_each(|channel| self.pipe.call(channel, (20, 10), &[&[0]]));
                }
                Ok(Method::ChannelOpenOk) if self.head_start > 3 => {
                    self.head_start = 0;
                    self.call(Call::Consume { queue: 0, tag: 0, flags: 0, arguments: 0 });
                }
                Ok(Method::Delivery(delivery)) => self.deliveries.insert(0, (frame.channel, delivery.tag)),
                Ok(Method::ChannelClose(_) | Method::ConnectionClose(_)) => self.unanswered_closes.push(frame.channel),
                _ => {}
            }
        }
        if self.answers_closes {
            self.unanswered_closes.drain(..).for_each(|channel| put::close_ok(&mut self.pipe.out, channel));
        }
    }
}

fn table(choice: u8) -> Vec<u8> {
    let (key, text) = pick(&ARGUMENTS, choice);
    let mut table = TableBuilder::default();
    table.text(key, text).integer(pick(&NUMBERS, choice / 8), 5).flag("x-single-active-consumer", choice > 200);
    long(table.table().bytes())
}
