//! `--trace`: one line for each method that an app sends or receives. It reads a copy of the traffic, so it cannot
//! change a byte. The session tells it which deliveries a settlement covers.

mod describe;
mod follow;
mod line;
mod output;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use damper_codec::{Deframer, Error, Flow, Frame, Header, Kind, Method, method_names};
use damper_engine::session::{Label, Session};
use damper_engine::shared::{Pool, message_id};
use damper_host::clock;
use damper_host::config::{Config, Trace};
use damper_policy::Time;
use wildmatch::WildMatch;

use self::follow::{Channel, Subject};
use self::line::{Direction, Line};
use self::output::Output;

/// Above the session's own limit, so that the trace never gives up on a connection that goes on.
const MAX_FRAME_BYTES: usize = 16 << 20;
const BODY_BYTES_SHOWN: usize = 4096;
/// For following tags to their queues, over all connections.
const MEMORY_BYTES: u64 = 8 << 20;

thread_local! {
    static TRACER: RefCell<Option<Rc<Tracer>>> = const { RefCell::new(None) };
}

struct Tracer {
    settings: Trace,
    queue: Option<WildMatch>,
    memory: Rc<Pool>,
    output: Output,
}

/// Traces every connection that begins on this thread from now on.
pub fn start(config: &Config) -> Result<(), String> {
    let settings = config.trace.clone();
    if !settings.enabled {
        return Ok(());
    }
    let output = Output::start(settings.json).map_err(|error| format!("cannot start the trace: {error}"))?;
    // The trace may be read apart from the log, which also says this.
    let mode =
        if config.observe { "observe mode: damper changes nothing" } else { "active: damper takes part in retries" };
    output.print(&Line::note(mode, clock::now()));
    let queue = settings.queue.as_deref().map(WildMatch::new);
    TRACER.set(Some(Rc::new(Tracer { settings, queue, memory: Pool::new(MEMORY_BYTES), output })));
    Ok(())
}

/// Gives the last lines a moment to get out, since the process may be about to exit.
pub async fn flush() {
    if let Some(tracer) = TRACER.with_borrow(Clone::clone) {
        tracer.output.flush().await;
    }
}

/// Listens to one client connection.
pub struct ConnectionTrace {
    /// By `Direction`. `None` once that stream has stopped making sense.
    deframers: [Option<Deframer>; 2],
    listener: Listener,
}

struct Listener {
    tracer: Rc<Tracer>,
    connection: u64,
    channels: HashMap<u16, Channel>,
    /// At most one for each open channel and direction.
    messages: HashMap<(u16, Direction), Unfinished>,
    /// By channel and tag, until the session has the whole delivery.
    labels: Vec<(u16, u64, Label)>,
}

/// A method whose line waits for the header that follows it, and perhaps for the start of the body.
struct Unfinished {
    /// `None` where the filters leave it out.
    line: Option<Line>,
    body: Vec<u8>,
    body_size: u64,
}

impl ConnectionTrace {
    /// `None` unless tracing is on.
    pub fn begin(connection: u64) -> Option<Box<dyn damper_engine::relay::Trace>> {
        let (channels, messages, labels) = Default::default();
        let listener = Listener { tracer: TRACER.with_borrow(Clone::clone)?, connection, channels, messages, labels };
        Some(Box::new(Self { deframers: [(); 2].map(|()| Some(Deframer::default())), listener }))
    }

    #[cold]
    fn hear(&mut self, direction: Direction, bytes: &[u8], mut session: Option<&mut Session>, now: Time) {
        let slot = &mut self.deframers[direction as usize];
        let listener = &mut self.listener;
        let Some(deframer) = slot else { return };
        let on_frame = |frame: Frame<'_>| {
            match frame.kind {
                Kind::Method => listener.on_method(direction, frame, session.as_deref_mut(), now)?,
                Kind::Header | Kind::Body => listener.on_content(direction, frame),
                Kind::Heartbeat => {}
            }
            Ok::<_, Error>(Flow::Continue)
        };
        if let Err(error) = deframer.feed(bytes, MAX_FRAME_BYTES, on_frame) {
            *slot = None;
            let note = format!("connection {} is traced no further in one direction: {error}", listener.connection);
            listener.tracer.output.print(&Line::note(&note, now));
        }
    }
}

impl damper_engine::relay::Trace for ConnectionTrace {
    fn came_from_app(&mut self, bytes: &[u8], session: &mut Session, now: Time) {
        self.hear(Direction::FromApp, bytes, Some(session), now);
    }

    fn sent_to_app(&mut self, bytes: &[u8], now: Time) {
        self.hear(Direction::ToApp, bytes, None, now);
    }

    fn label_deliveries(&mut self, session: &mut Session) {
        let keep = |(channel, tag, label)| Some((channel, tag, session.label(channel, tag, label)?));
        self.listener.labels = self.listener.labels.drain(..).filter_map(keep).collect();
    }

    fn end(self: Box<Self>) {
        let output = &self.listener.tracer.output;
        self.listener.messages.into_values().filter_map(|message| message.line).for_each(|line| output.print(&line));
    }
}

impl Listener {
    fn on_content(&mut self, direction: Direction, frame: Frame<'_>) {
        let key = (frame.channel, direction);
        let Some(message) = self.messages.get_mut(&key) else { return };
        let shows_bodies = self.tracer.settings.bodies;
        if frame.kind == Kind::Body {
            message.body.extend(frame.payload.iter().take(BODY_BYTES_SHOWN - message.body.len()));
        } else if let Ok(header) = Header::parse(frame.payload) {
            message.body_size = header.body_size;
            if let Some(channel) = self.channels.get_mut(&frame.channel) {
                let delivery = channel.name_last_message(direction, message_id(&header));
                self.labels.extend(delivery.map(|(tag, label)| (frame.channel, tag, label)));
            }
            if let Some(line) = &mut message.line {
                describe::header(&header, shows_bodies, line);
            }
        }
        let wanted = if shows_bodies { message.body_size.min(BODY_BYTES_SHOWN as u64) } else { 0 };
        if message.body.len() as u64 >= wanted
            && let Some(Unfinished { line: Some(mut line), body, body_size }) = self.messages.remove(&key)
        {
            if shows_bodies {
                line.text("body", &body).flag("truncated", body_size > body.len() as u64);
            }
            self.tracer.output.print(&line);
        }
    }

    fn on_method(
        &mut self,
        direction: Direction,
        frame: Frame<'_>,
        session: Option<&mut Session>,
        now: Time,
    ) -> Result<(), Error> {
        let &[a, b, c, d] = frame.payload.first_chunk().ok_or(Error::Undecodable)?;
        let class = u16::from_be_bytes([a, b]);
        let number = u16::from_be_bytes([c, d]);
        let method = Method::parse(frame.payload).unwrap_or(Method::Other { class, method: number });
        let subject = match (method, session, self.channels.get_mut(&frame.channel)) {
            (Method::Settle(settle), Some(session), Some(channel)) => {
                channel.settled(session.take_labels(frame.channel, settle.tag, settle.multiple))
            }
            _ => self.follow(direction, &method, frame),
        };
        let name = method_names::name(class, number);
        let Tracer { settings, queue: pattern, output, .. } = &*self.tracer;
        let queue = subject.queues.iter().find(|queue| pattern.as_ref().is_none_or(|pattern| pattern.matches(queue)));
        let is_wanted = (pattern.is_none() || queue.is_some())
            && (settings.kinds.is_empty() || settings.kinds.iter().any(|kind| method_names::covers(kind, name)));
        let line = is_wanted.then(|| {
            let mut line = Line::method(self.connection, frame.channel, direction, name, now);
            describe::subject(queue, &subject, &mut line);
            describe::method(&method, name, direction, frame.payload, &mut line);
            line
        });
        let has_content = matches!(method, Method::Publish { .. } | Method::Delivery(_) | Method::Return { .. });
        if has_content && self.channels.contains_key(&frame.channel) {
            self.messages.insert((frame.channel, direction), Unfinished { line, body: Vec::new(), body_size: 0 });
        } else if let Some(line) = line {
            output.print(&line);
        }
        Ok(())
    }

    fn follow(&mut self, direction: Direction, method: &Method<'_>, frame: Frame<'_>) -> Subject {
        match method {
            Method::ChannelOpen => {
                self.channels.insert(frame.channel, Channel::new(&self.tracer.memory));
                Subject::default()
            }
            Method::ChannelCloseOk => {
                self.channels.remove(&frame.channel);
                Subject::default()
            }
            Method::ConnectionClose(_) => Subject::of(self.channels.values().flat_map(Channel::queues_in_use)),
            _ => match self.channels.get_mut(&frame.channel) {
                Some(channel) => channel.follow(direction, method, frame.payload),
                None => Subject::default(),
            },
        }
    }
}
