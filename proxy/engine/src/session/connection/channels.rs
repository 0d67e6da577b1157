//! A connection's channels: the routing of frames to them, and what concerns them all.

use std::collections::BTreeMap;

use damper_codec::{Flow, Frame, Kind, Method};
use damper_policy::{Death, Time, Turn, Work};

use super::awaited_closes::AwaitedCloses;
use crate::mover::request::Ticket;
use crate::session::channel::{Channel, Removal};
use crate::session::context::Context;
use crate::session::fault::Fault;
use crate::session::timers::Timer;

pub struct Channels {
    open: BTreeMap<u16, Box<Channel>>,
    awaited_closes: AwaitedCloses,
    random: fastrand::Rng,
}

impl Channels {
    pub fn new(seed: u64) -> Self {
        Self { open: BTreeMap::new(), awaited_closes: AwaitedCloses::default(), random: fastrand::Rng::with_seed(seed) }
    }

    pub fn open(&mut self, frame: Frame<'_>, cx: &mut Context) {
        self.awaited_closes.fence_all(&mut cx.wire.to_broker);
        let channel = Channel::open(frame, &mut self.random, cx);
        self.open.insert(frame.channel, Box::new(channel));
    }

    pub fn get_mut(&mut self, number: u16) -> Option<&mut Channel> {
        self.open.get_mut(&number).map(Box::as_mut)
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.open.values_mut().map(Box::as_mut)
    }

    /// `None` where the frame is for no open channel.
    #[inline]
    pub fn on_client_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Option<Flow>, Fault> {
        if frame.is_channel_close() {
            self.note_company(frame.channel, cx);
        }
        let Some(channel) = self.open.get_mut(&frame.channel) else { return Ok(None) };
        let flow = channel.on_client_frame(frame, cx)?;
        channel.removal().into_iter().for_each(|removal| self.remove(frame.channel, removal, cx));
        Ok(Some(flow))
    }

    /// With no client to take it, a frame is dropped. What is unacked goes back when the connection closes.
    #[inline]
    pub fn on_broker_frame(&mut self, frame: Frame<'_>, has_client: bool, cx: &mut Context) -> Result<(), Fault> {
        if frame.is_channel_close() {
            self.note_company(frame.channel, cx);
        }
        if !cx.wire.closing.is_empty() {
            cx.wire.closing.on_broker_frame(frame, &mut cx.wire.to_broker);
        }
        if self.awaited_closes.contains(frame.channel) {
            if frame.kind == Kind::Method {
                self.awaited_closes.on_broker_method(
                    frame.channel,
                    Method::parse(frame.payload)?,
                    &mut cx.wire.to_broker,
                );
            }
            return Ok(());
        }
        match self.open.get_mut(&frame.channel) {
            _ if !has_client => {}
            Some(channel) => {
                channel.on_broker_frame(frame, cx)?;
                channel.removal().into_iter().for_each(|removal| self.remove(frame.channel, removal, cx));
            }
            None => cx.wire.to_client.tail().extend_from_slice(frame.bytes),
        }
        Ok(())
    }

    pub fn on_copied(&mut self, ticket: Ticket, is_stored: bool, cx: &mut Context) {
        self.get_mut(ticket.channel).into_iter().for_each(|channel| channel.on_copied(ticket.serial, is_stored, cx));
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.each_undecided(|channel| channel.review_undecided(cx));
        let mut removals = Vec::new();
        for (number, channel) in &mut self.open {
            channel.tick(cx);
            removals.extend(channel.removal().map(|removal| (*number, removal)));
        }
        removals.into_iter().for_each(|(number, removal)| self.remove(number, removal, cx));
    }

    /// Visits the channels that have an undecided publish, in the order in which the client published.
    fn each_undecided(&mut self, visit: impl FnMut(&mut Channel)) {
        let mut channels: Vec<_> = self.each().filter(|channel| channel.undecided_since().is_some()).collect();
        channels.sort_by_key(|channel| channel.undecided_since());
        channels.into_iter().for_each(visit);
    }

    /// Shows the app what the gate lets go next.
    #[inline]
    pub fn show_next(&mut self, cx: &mut Context) {
        let now = cx.now();
        while cx.gate.has_turns() {
            let app_has_some = self.open.values().any(|channel| channel.deliveries().has_work_in_hand(now));
            let work = Work { app_has_some, has_copies_in_flight: self.has_copies_to_finish() };
            let can_take = |number| self.open.get(&number).is_none_or(|channel| !channel.is_mid_delivery());
            match cx.gate.next_turn(work, !cx.info.shared.bodies.is_spent(), can_take, now) {
                Turn::Show(number, delivery) => self.get_mut(number).map_or((), |channel| channel.show(delivery, cx)),
                Turn::Wait(until) => return cx.timers.set(Timer::Turn, until),
            }
        }
    }

    pub fn has_copies_to_finish(&self) -> bool {
        self.open.values().any(|channel| channel.deliveries().has_copies_to_finish())
    }

    pub fn next_copy_bytes(&self, now: Time) -> Option<u64> {
        self.open.values().filter_map(|channel| channel.deliveries().failures.next_copy_bytes(now)).max()
    }

    /// Before a channel closes: its message is not alone if the app has work on other channels.
    #[cold]
    fn note_company(&self, number: u16, cx: &mut Context) {
        let now = cx.now();
        let has_work = |channel: &Channel| channel.deliveries().suspects(&Death::CleanClose, now) > 0;
        if self.open.get(&number).is_some_and(|channel| has_work(channel))
            && self.open.values().filter(|channel| has_work(channel)).count() > 1
        {
            cx.gate.had_company(now);
        }
    }

    pub fn abandon(&mut self, death: &Death, cx: &mut Context) {
        let now = cx.now();
        // What the app has settled in an open transaction is no company for a message in hand on another channel.
        let has_any_in_hand = self.each().any(|channel| channel.deliveries().suspects_in_hand(death, now) > 0);
        let suspects = |channel: &Channel| {
            let deliveries = channel.deliveries();
            if has_any_in_hand { deliveries.suspects_in_hand(death, now) } else { deliveries.suspects(death, now) }
        };
        let has_one = self.each().map(|channel| suspects(channel)).sum::<usize>() == 1;
        self.each().for_each(|channel| channel.abandon(death, has_one && suspects(channel) == 1, cx));
    }

    /// The client is leaving.
    pub fn release_consumers(&mut self, cx: &mut Context) {
        // These come first, since they may raise the fence that the consumers must be released ahead of.
        self.each_undecided(|channel| channel.forward_undecided(cx));
        self.each().for_each(|channel| channel.release_consumers(cx));
    }

    /// Returns whether there were any.
    pub fn cancel_no_ack_consumers(&mut self, cx: &mut Context) -> bool {
        self.each().fold(false, |any, channel| channel.cancel_no_ack_consumers(cx) | any)
    }

    #[cold]
    fn remove(&mut self, number: u16, removal: Removal, cx: &mut Context) {
        self.open.remove(&number).into_iter().for_each(|channel| channel.end(cx));
        if let Removal::AwaitedClose { owed_close_ok } = removal {
            self.awaited_closes.add(number, owed_close_ok);
        }
    }

    pub fn end_all(&mut self, cx: &mut Context) {
        std::mem::take(&mut self.open).into_values().for_each(|channel| channel.end(cx));
    }
}
