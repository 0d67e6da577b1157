//! The parts that a connection's channels have in common. Only the routers see them all, and lend each part what it needs.

use std::rc::Rc;

use damper_policy::{DeliveryGate, Time};

use super::delivery::Delivery;
use super::info::ConnectionInfo;
use super::mover_handle::MoverHandle;
use super::shedder::Shedder;
use super::timers::Timers;
use super::wire::Wire;
use crate::shared::Shared;

/// A delivery's owner is its channel's number.
pub type Gate = DeliveryGate<u16, Delivery>;

pub struct Context {
    pub info: ConnectionInfo,
    pub timers: Timers,
    pub wire: Wire,
    pub shedder: Shedder,
    pub mover: MoverHandle,
    pub gate: Gate,
}

/// What is lent to the parts that follow deliveries. They write to no socket.
pub struct Consuming<'a> {
    pub info: &'a ConnectionInfo,
    pub timers: &'a mut Timers,
    pub mover: &'a mut MoverHandle,
    pub gate: &'a mut Gate,
}

/// What is lent to the parts that follow publishes.
pub struct Publishing<'a> {
    pub timers: &'a mut Timers,
    pub wire: &'a mut Wire,
    pub shedder: &'a mut Shedder,
}

impl Context {
    pub fn new(shared: Rc<Shared>, node: usize) -> Self {
        let info = ConnectionInfo::new(shared, node);
        Self {
            timers: Timers::default(),
            wire: Wire::new(&info.shared.backlog),
            shedder: Shedder::new(info.shared.clone(), info.node.clone()),
            mover: MoverHandle::default(),
            gate: Gate::default(),
            info,
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.timers.now()
    }

    #[inline]
    pub fn consuming(&mut self) -> Consuming<'_> {
        self.consuming_and_wire().0
    }

    #[inline]
    pub fn consuming_and_wire(&mut self) -> (Consuming<'_>, &mut Wire) {
        let Self { info, timers, wire, mover, gate, .. } = self;
        (Consuming { info, timers, mover, gate }, wire)
    }

    #[inline]
    pub fn publishing(&mut self) -> Publishing<'_> {
        self.info_and_publishing().1
    }

    #[inline]
    pub fn info_and_publishing(&mut self) -> (&ConnectionInfo, Publishing<'_>) {
        (&self.info, Publishing { timers: &mut self.timers, wire: &mut self.wire, shedder: &mut self.shedder })
    }
}

#[cfg(test)]
impl Default for Context {
    fn default() -> Self {
        let mut context = Self::new(Rc::new(Shared::new(&crate::settings::Settings::default())), 0);
        context.timers.advance_to(Time::from_millis(1_000_000));
        context
    }
}
