//! To the app, the messages that wait for a retry are still in its queue. So its purge or delete must reach them too, and
//! its delete with `if-empty` must fail while there are any.

use std::rc::Rc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, channel};
use amq_protocol::types::{AMQPValue, FieldTable};
use damper_broker::amqp::calls;
use damper_broker::amqp::refusal::{ACCESS_REFUSED, PRECONDITION_FAILED, RESOURCE_LOCKED};
use damper_codec::{Close, Frame, put};
use damper_policy::Mode;

use super::calls::{Call, Calls, Passing};
use super::link::Link;
use crate::mover::request::Request;
use crate::session::context::{Consuming, Context};
use crate::shared::Queue;

/// After this, a delete with `if-empty` goes by the last count of the wait queue, so that it never hangs.
const COUNT_TIMEOUT: Duration = Duration::from_secs(3);
/// AMQP's numbers for the class `queue` and its method `delete`.
const QUEUE_CLASS: u16 = 50;
const DELETE_METHOD: u16 = 40;
/// A close ends with the class and the method that drew it. These are those of `queue.declare`.
const DRAWN_BY_A_DECLARE: [u8; 4] = [0, 50, 0, 10];

/// The app's `queue.delete`.
pub struct Delete {
    pub queue: String,
    /// It has `if-empty` or `if-unused`.
    pub conditional: bool,
    pub if_empty: bool,
    pub nowait: bool,
}

enum Waiting {
    Some,
    None,
    /// The mover has been asked.
    BeingCounted,
}

pub fn on_purge(queue: String, nowait: bool, frame: Frame<'_>, link: &mut Link, cx: &mut Context) -> Passing {
    let needs_answer = cx.info.shared.mode_of(&queue).may_wait();
    pass_on(Call::Purge(queue), nowait, needs_answer, frame, link, cx);
    Passing::Done
}

pub fn on_delete(delete: Delete, frame: Frame<'_>, link: &mut Link, cx: &mut Context) -> Passing {
    let Delete { queue, conditional, if_empty, nowait } = delete;
    let waiting = if if_empty { count_waiting(&queue, &mut cx.consuming()) } else { Waiting::None };
    match waiting {
        Waiting::BeingCounted => return Passing::Wait,
        Waiting::Some => {
            let declare = failing_declare(&queue);
            link.call_for_client(Call::RefuseDelete(queue), &declare, cx);
        }
        Waiting::None => {
            // A queue in hold mode has no wait queue, but damper has an exchange and a failed queue to tidy up.
            let mode = cx.info.shared.mode_of(&queue);
            let needs_answer = mode.may_wait() || mode == Mode::Hold;
            pass_on(Call::Delete { queue, conditional }, nowait, needs_answer, frame, link, cx);
        }
    }
    Passing::Done
}

/// Damper repeats a purge or a delete only once the broker has allowed the app's. So where it `needs_answer`, it asks for
/// one even if the app has not.
fn pass_on(call: Call, nowait: bool, needs_answer: bool, frame: Frame<'_>, link: &mut Link, cx: &mut Context) {
    if nowait && needs_answer {
        return link.ask_for_answer(call, frame, cx);
    }
    if !nowait {
        link.calls.push(call, cx.now());
    }
    cx.wire.forward_to_broker(frame);
}

/// Whether messages of this queue wait in damper. It is called again for the same frame until the count has come.
fn count_waiting(name: &str, cx: &mut Consuming<'_>) -> Waiting {
    if cx.info.shared.observe || !cx.info.shared.mode_of(name).intervenes() {
        return Waiting::None;
    }
    let Some(queue) = cx.info.queue(name, cx.timers.now()) else { return Waiting::None };
    let (counted_at, count_found_any) = queue.depths().last_wait_count;
    let asked_at = cx.timers.paused_at();
    let is_count_fresh = asked_at.is_some_and(|asked_at| counted_at >= asked_at);
    // In an alarm the mover's connection may be blocked, and would not answer.
    if has_own_queues(&queue) && !is_count_fresh && !cx.info.node.in_alarm() {
        if asked_at.is_none() {
            cx.mover.request(Request::CountWaiting(queue.clone()));
        }
        if cx.timers.pause_within(COUNT_TIMEOUT) {
            cx.timers.await_news(&queue.counted);
            cx.timers.await_news(&cx.info.node.alarm_began);
            return Waiting::BeingCounted;
        }
    }
    if (is_count_fresh && count_found_any) || queue.has_waiting() { Waiting::Some } else { Waiting::None }
}

/// Stands in for a delete with `if-empty` that must fail. A declare with an invalid argument needs the same permission,
/// and makes the broker close the channel with the same code.
fn failing_declare(queue: &str) -> AMQPClass {
    let mut invalid = FieldTable::default();
    invalid.insert("x-max-length".into(), AMQPValue::LongString("damper: its retries are waiting".into()));
    calls::declare_queue(queue, invalid)
}

/// What the broker would have said to the app's delete, if it was `failing_declare` that drew this close.
pub fn not_empty(close: Close<'_>, frame: Frame<'_>, calls: &Calls, vhost: &str) -> Option<AMQPClass> {
    let Call::RefuseDelete(queue) = calls.first()? else { return None };
    let is_expected_refusal = match close.code {
        PRECONDITION_FAILED => true,
        // An exclusive queue, and a name that the broker made up, fail its checks before it looks at the arguments.
        RESOURCE_LOCKED => true,
        ACCESS_REFUSED => queue.starts_with("amq."),
        _ => false,
    };
    if !is_expected_refusal || !frame.payload.ends_with(&DRAWN_BY_A_DECLARE) {
        return None;
    }
    let close = channel::Close {
        reply_code: PRECONDITION_FAILED,
        reply_text: put::short_string(&format!("PRECONDITION_FAILED - queue '{queue}' in vhost '{vhost}' not empty")),
        class_id: QUEUE_CLASS,
        method_id: DELETE_METHOD,
    };
    Some(AMQPClass::Channel(channel::AMQPMethod::Close(close)))
}

/// The broker has purged the app's queue. Even one whose failures are held now may have messages waiting from before.
pub fn on_purged(name: &str, cx: &mut Consuming<'_>) {
    if cx.info.shared.mode_of(name).may_wait()
        && let Some(queue) = find_with_own_queues(name, cx)
    {
        cx.mover.request(Request::Purge(queue));
    }
}

/// The broker has deleted the app's queue. After a `conditional` delete, what waits is kept.
pub fn on_deleted(name: &str, conditional: bool, cx: &mut Consuming<'_>) {
    let mode = cx.info.shared.mode_of(name);
    if mode.intervenes()
        && let Some(queue) = find_with_own_queues(name, cx)
    {
        if !conditional && mode.may_wait() {
            cx.mover.request(Request::Delete(queue.clone()));
        }
        cx.mover.request(Request::TidyUp(queue));
    }
    if let Some(queue) = cx.info.shared.known_queue(&cx.info.vhost, name) {
        queue.forget_what_it_is();
    }
}

fn find_with_own_queues(name: &str, cx: &Consuming<'_>) -> Option<Rc<Queue>> {
    cx.info.queue(name, cx.timers.now()).filter(|queue| has_own_queues(queue))
}

/// Whether damper may have made a wait queue and a failed queue for this queue alone.
fn has_own_queues(queue: &Queue) -> bool {
    queue.mode().intervenes() && queue.own_names().is_some()
}
