//! What the tests of a worker's parts have in common.

use std::rc::{Rc, Weak};

use damper_broker::samples::delivery;
use damper_broker::stored::{Envelope, Route};
use damper_codec::{Delivery, Header, Message, TableBuilder, Via};
use damper_policy::Time;

use super::capacity::Bounds;
use super::copier::PublishChannel;
use super::job::{Job, Origin};
use super::plan::Plan;
use super::step::{Routes, Status};
use crate::mover::connection::SideConnection;
use crate::mover::fixtures::{at, open_connection, shared};
use crate::mover::request::Ticket;
use crate::mover::timers::Wake;
use crate::shared::{Body, SetAside};

/// The queue `q`, with all routes ready.
pub struct Bench {
    pub connection: SideConnection,
    pub plan: Plan,
    pub routes: Routes,
    pub wake: Wake,
}

impl Bench {
    pub fn new() -> Self {
        let connection = open_connection();
        let ready = Status::Ready;
        let plan = Plan::of(connection.shared().queue("/", "q", at(0)).unwrap(), false);
        let routes = Routes {
            statuses: [ready; 3],
            failed_bounds: Some(Bounds { messages: u64::MAX, bytes: u64::MAX }),
            failed_is_own: ready,
            failed_keeps_hand_backs: false,
            failed_expires: None,
            retries_wait_until: Time::EPOCH,
            is_queue_gone: false,
        };
        Self { connection, plan, routes, wake: Wake::NEVER }
    }

    pub fn outlet(&mut self, now: Time) -> PublishChannel<'_> {
        self.wake = Wake::NEVER;
        let Self { connection, plan, routes, wake } = self;
        PublishChannel { connection, channel: 2, plan, routes: *routes, wake, now }
    }

    /// A copy as damper stores it, which `edit` may have changed.
    pub fn stored(&self, tag: u64, route: Route, edit: impl FnOnce(&mut Envelope)) -> Message {
        let mut envelope = envelope();
        edit(&mut envelope);
        envelope.seal(Header::default(), route, &self.plan.names, b"guest", at(0), |header| message(tag, false, header))
    }
}

pub fn message(tag: u64, redelivered: bool, header: Header<'_>) -> Message {
    let via = Via::Consumer(b"damper");
    Message::begin(&delivery(2, &Delivery { via, tag, redelivered, ..Delivery::default() }, header), &[], 0)
}

/// A quorum queue has had it back before.
pub fn requeued_before(tag: u64) -> Message {
    let mut headers = TableBuilder::default();
    headers.integer(damper_broker::stored::DELIVERY_COUNT, 1);
    message(tag, true, Header::default().with_headers(headers.table()))
}

pub fn envelope() -> Envelope {
    Envelope { attempts: 1, ..Envelope::new("q", b"", b"q", &Header::default(), at(0)) }
}

pub fn job(origin: Origin) -> Job {
    let shared = shared();
    let body = Rc::new(Body { message: message(1, false, Header::default()), lease: shared.bodies.lease(0) });
    Job { origin, queue: shared.queue("/", "q", at(0)).unwrap(), body, envelope: envelope(), tries: 1 }
}

pub fn of_session() -> Job {
    awaited_by(Weak::new())
}

pub fn awaited_by(session: Weak<()>) -> Job {
    job(Origin::Session(0, Ticket { channel: 1, serial: 1 }, session))
}

pub fn of_window() -> Job {
    job(Origin::Window(1, SetAside::default()))
}
