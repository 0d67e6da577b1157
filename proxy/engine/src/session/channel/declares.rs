//! What the app's declares say of the queues that damper tracks.

use std::rc::Rc;

use damper_broker::queue::QueueKind;
use damper_broker::queue::{Declared, Knowledge};
use damper_codec::Declare;

use super::calls::{Call, Calls};
use crate::session::context::Consuming;
use crate::shared::Queue;

/// This bounds the memory for a client that declares without end and never waits. Further declares teach nothing.
const MAX_PRESUMED: usize = 10_000;
/// Stands for a name that the broker will make up. Such a queue is temporary, and is not tracked.
const GENERATED_NAME: &str = "amq.gen";

#[derive(Default)]
pub struct Declares {
    /// The queue that was declared last. In AMQP an empty queue name stands for it.
    last: String,
    presumed: Vec<Presumption>,
}

/// A declare with `nowait`. It is believed at once, and stands only if the broker goes on to answer a later call.
struct Presumption {
    queue: Rc<Queue>,
    before: Knowledge,
    /// The calls that were made before it and have no answer yet.
    calls_ahead: usize,
}

impl Declares {
    /// The broker has answered a call, so it has accepted every declare that came before that.
    pub fn on_answer(&mut self) {
        self.presumed.retain(|presumption| presumption.calls_ahead > 0);
        for presumption in &mut self.presumed {
            presumption.calls_ahead -= 1;
        }
    }

    /// The broker has answered the client's close, so it has accepted every declare.
    pub fn on_close_ok(&mut self) {
        self.presumed.clear();
    }

    /// The channel has ended, and the broker may have refused or never read what is still presumed.
    pub fn unlearn(&mut self) {
        for presumption in self.presumed.drain(..).rev() {
            presumption.queue.restore(presumption.before);
        }
    }

    /// The queue that the broker takes this name to mean.
    pub fn queue_name(&self, name: &[u8]) -> String {
        if name.is_empty() { self.last.clone() } else { String::from_utf8_lossy(name).into_owned() }
    }

    pub fn on_declare(&mut self, declare: &Declare<'_>, calls: &mut Calls, cx: &Consuming<'_>) {
        let declared = if declare.passive { None } else { Some(Box::new(Declared::new(declare))) };
        self.last = if declare.queue.is_empty() { GENERATED_NAME.to_owned() } else { self.queue_name(declare.queue) };
        if !declare.nowait {
            calls.push(Call::Declare(declared), cx.timers.now());
        } else if let Some(declared) = declared {
            self.presume(*declared, calls.len(), cx);
        }
    }

    fn presume(&mut self, declared: Declared, calls_ahead: usize, cx: &Consuming<'_>) {
        // A stream is not protected, and nothing that is unconfirmed may switch a queue's protection off.
        let is_stream = declared.arguments.kind() == Some(QueueKind::Stream);
        if is_stream || self.presumed.len() >= MAX_PRESUMED {
            return;
        }
        if let Some((queue, before)) = learn(&self.last, declared, cx) {
            self.presumed.push(Presumption { queue, before, calls_ahead });
        }
    }

    /// The broker has accepted a declare. `declared` is `None` for a passive one.
    pub fn on_declared(&mut self, name: &[u8], declared: Option<Box<Declared>>, calls: &Calls, cx: &Consuming<'_>) {
        let name = self.queue_name(name);
        if let Some(declared) = declared {
            learn(&name, *declared, cx);
        }
        let is_last = !calls.awaits(|call| matches!(call, Call::Declare(_)));
        if is_last {
            self.last = name;
        }
    }
}

/// Returns the queue and what was known of it before, if it is tracked and the declare is news.
fn learn(name: &str, declared: Declared, cx: &Consuming<'_>) -> Option<(Rc<Queue>, Knowledge)> {
    if name.starts_with("amq.") {
        return None;
    }
    let queue = cx.info.queue(name, cx.timers.now())?;
    let before = queue.learn_declare(declared)?;
    Some((queue, before))
}
