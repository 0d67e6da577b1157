//! What the app's declares, purges and deletes mean for the queues that damper tracks.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel};
use amq_protocol::types::{AMQPValue, FieldTable};
use damper_broker::amqp::calls;
use damper_broker::amqp::refusal::{ACCESS_REFUSED, PRECONDITION_FAILED, RESOURCE_LOCKED};
use damper_broker::queue::QueueKind;
use damper_codec::{Close, Declare, Frame, put};

use super::calls::{Call, Calls};
use crate::mover::request::Request;
use crate::session::context::Consuming;
use crate::shared::{Declared, Knowledge, Queue};

const MAX_PRESUMED: usize = 10_000;
/// After this, a delete with `if-empty` goes by the last count of the wait queue.
const COUNT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Declares {
    /// What an empty queue name stands for.
    last: String,
    presumed: Vec<Presumption>,
}

/// A declare with `nowait`. It is believed at once, and stands only if the broker goes on to answer a later call.
struct Presumption {
    queue: Arc<Queue>,
    before: Knowledge,
    calls_ahead: usize,
}

impl Declares {
    pub fn on_answer(&mut self, is_last: bool) {
        self.presumed.retain(|presumption| presumption.calls_ahead > 0 && !is_last);
        self.presumed.iter_mut().for_each(|presumption| presumption.calls_ahead -= 1);
    }

    /// The channel has ended, and the broker may have refused or never read what is still presumed.
    pub fn unlearn(&mut self) {
        self.presumed.drain(..).rev().for_each(|presumption| presumption.queue.restore(presumption.before));
    }

    pub fn queue_name(&self, name: &[u8]) -> String {
        if name.is_empty() { self.last.clone() } else { String::from_utf8_lossy(name).into_owned() }
    }

    pub fn on_declare(&mut self, declare: &Declare<'_>, calls: &mut Calls, cx: &Consuming<'_>) {
        let declared = (!declare.passive).then(|| Box::new(Declared::new(declare)));
        // A generated name that the broker has not told, or never will, is that of a temporary queue.
        self.last = self.queue_name(if declare.queue.is_empty() { b"amq.gen" } else { declare.queue });
        if !declare.nowait {
            calls.push(Call::Declare(declared), cx.timers.now());
        } else if self.presumed.len() < MAX_PRESUMED {
            // Nothing unconfirmed may switch a queue's protection off.
            let declared = declared.filter(|declared| declared.arguments.kind() != Some(QueueKind::Stream));
            let learnt = learn(&self.last, declared, cx);
            self.presumed.extend(learnt.map(|(queue, before)| Presumption { queue, before, calls_ahead: calls.len() }));
        }
    }

    pub fn on_declared(&mut self, name: &[u8], declared: Option<Box<Declared>>, calls: &Calls, cx: &Consuming<'_>) {
        let name = self.queue_name(name);
        learn(&name, declared, cx);
        if !calls.awaits(|call| matches!(call, Call::Declare(_))) {
            self.last = name;
        }
    }
}

/// Stands in for a delete with `if-empty` that must fail. A declare with an invalid argument needs the same permission,
/// and makes the broker close the channel with the same code.
pub fn failing_declare(queue: &str) -> AMQPClass {
    let mut invalid = FieldTable::default();
    invalid.insert("x-max-length".into(), AMQPValue::LongString("damper: its retries are waiting".into()));
    calls::declare_queue(queue, invalid)
}

/// What the broker would have said to that delete, if `failing_declare` drew this close.
pub fn not_empty(close: Close<'_>, frame: Frame<'_>, calls: &Calls, vhost: &str) -> Option<AMQPClass> {
    const OF_A_DECLARE: [u8; 4] = [0, 50, 0, 10];
    let Call::RefuseDelete(queue) = calls.first()? else { return None };
    // An exclusive queue and a name that the broker made up fail its earlier checks.
    let is_drawn = [PRECONDITION_FAILED, RESOURCE_LOCKED].contains(&close.code)
        || (close.code == ACCESS_REFUSED && queue.starts_with("amq."));
    let reply_text = put::short_string(&format!("PRECONDITION_FAILED - queue '{queue}' in vhost '{vhost}' not empty"));
    let close = channel::Close { reply_code: PRECONDITION_FAILED, reply_text, class_id: 50, method_id: 40 };
    (is_drawn && frame.payload.ends_with(&OF_A_DECLARE))
        .then_some(AMQPClass::Channel(channel::AMQPMethod::Close(close)))
}

/// Whether messages of this queue wait in damper. `None` while the client's frame must wait for a count.
pub fn has_waiting(name: &str, cx: &mut Consuming<'_>) -> Option<bool> {
    let intervenes = !cx.info.shared.observe && cx.info.shared.mode_of(name).intervenes();
    let Some(queue) = intervenes.then(|| cx.info.queue(name, cx.timers.now())).flatten() else {
        return Some(false);
    };
    let (has_wait_queue, (counted_at, has_any)) =
        (queue.mode().intervenes() && queue.own_names().is_some(), queue.depths().last_wait_count);
    let is_counted = cx.timers.paused_at().is_some_and(|paused_at| counted_at >= paused_at);
    if has_wait_queue && !is_counted && !cx.info.node.in_alarm() {
        if cx.timers.paused_at().is_none() {
            cx.mover.request(Request::CountWaiting(queue.clone()));
        }
        if cx.timers.pause_within(COUNT_TIMEOUT) {
            cx.timers.await_news(&queue.counted);
            cx.timers.await_news(&cx.info.node.alarm_began);
            return None;
        }
    }
    Some((is_counted && has_any) || queue.has_waiting())
}

pub fn purged(name: &str, cx: &mut Consuming<'_>) {
    follow(name, Request::Purge, cx);
}

pub fn deleted(name: &str, conditional: bool, cx: &mut Consuming<'_>) {
    if !conditional {
        follow(name, Request::Delete, cx);
    }
    if cx.info.shared.mode_of(name).intervenes()
        && let Some(queue) = cx.info.queue(name, cx.timers.now())
        && queue.mode().intervenes()
        && queue.own_names().is_some()
    {
        cx.mover.request(Request::TidyUp(queue));
    }
    if let Some(queue) = cx.info.shared.known_queue(&cx.info.vhost, name) {
        queue.forget_what_it_is();
    }
}

/// Even a queue whose failures are held now may have messages waiting from before.
fn follow(name: &str, request: fn(Arc<Queue>) -> Request, cx: &mut Consuming<'_>) {
    if cx.info.shared.mode_of(name).may_wait()
        && let Some(queue) = cx.info.queue(name, cx.timers.now())
        && queue.mode().intervenes()
        && queue.own_names().is_some()
    {
        cx.mover.request(request(queue));
    }
}

/// Returns the queue and what was known of it before, if it is tracked and the declare is news.
fn learn(name: &str, declared: Option<Box<Declared>>, cx: &Consuming<'_>) -> Option<(Arc<Queue>, Knowledge)> {
    let declared = declared.filter(|_| !name.starts_with("amq."))?;
    let queue = cx.info.queue(name, cx.timers.now())?;
    let before = queue.learn_declare(*declared)?;
    Some((queue, before))
}
