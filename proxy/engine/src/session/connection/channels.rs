//! A connection's channels: the routing of frames to them, and what concerns them all.

use std::collections::BTreeMap;

use damper_codec::{Flow, Frame, Kind, Method};
use damper_policy::{Death, Suspects, Time, Turn, Work};

use super::awaited_closes::AwaitedCloses;
use crate::mover::request::Ticket;
use crate::session::channel::{Channel, Removal};
use crate::session::context::Context;
use crate::session::fault::Fault;
use crate::session::timers::Timer;

pub struct Channels {
    open: BTreeMap<u16, Box<Channel>>,
    awaited_closes: AwaitedCloses,
    /// Each channel takes its seeds from this.
    random: fastrand::Rng,
}

impl Channels {
    pub fn new(seed: u64) -> Self {
        Self { open: BTreeMap::new(), awaited_closes: AwaitedCloses::default(), random: fastrand::Rng::with_seed(seed) }
    }

    pub fn open(&mut self, frame: Frame<'_>, cx: &mut Context) {
        self.awaited_closes.before_open(frame.channel, &mut cx.wire.to_broker);
        let channel = Channel::open(frame, &mut self.random, cx);
        self.open.insert(frame.channel, Box::new(channel));
    }

    pub fn get_mut(&mut self, number: u16) -> Option<&mut Channel> {
        self.open.get_mut(&number).map(Box::as_mut)
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.open.values_mut().map(Box::as_mut)
    }

    /// Returns `None` where the frame is for no open channel.
    #[inline]
    pub fn on_client_frame(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<Option<Flow>, Fault> {
        if frame.is_channel_close() {
            self.note_company(frame.channel, cx);
        }
        let Some(channel) = self.open.get_mut(&frame.channel) else { return Ok(None) };
        let flow = channel.on_client_frame(frame, cx)?;
        if let Some(removal) = channel.removal() {
            self.remove(frame.channel, removal, cx);
        }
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
        // Until its close is answered, a number's frames belong to the old channel, even if the client has opened a new one.
        if self.awaited_closes.contains(frame.channel) {
            if frame.kind == Kind::Method {
                let method = Method::parse(frame.payload)?;
                self.awaited_closes.on_broker_method(frame.channel, method, &mut cx.wire.to_broker);
            }
            return Ok(());
        }
        if !has_client {
            return Ok(());
        }
        let Some(channel) = self.open.get_mut(&frame.channel) else {
            cx.wire.forward_to_client(frame);
            return Ok(());
        };
        channel.on_broker_frame(frame, cx)?;
        if let Some(removal) = channel.removal() {
            self.remove(frame.channel, removal, cx);
        }
        Ok(())
    }

    pub fn on_copied(&mut self, ticket: Ticket, is_stored: bool, cx: &mut Context) {
        if let Some(channel) = self.get_mut(ticket.channel) {
            channel.on_copied(ticket.serial, is_stored, cx);
        }
    }

    pub fn tick(&mut self, cx: &mut Context) {
        for channel in self.with_undecided_publishes() {
            channel.review_undecided(cx);
        }
        let mut removals = Vec::new();
        for (number, channel) in &mut self.open {
            channel.tick(cx);
            if let Some(removal) = channel.removal() {
                removals.push((*number, removal));
            }
        }
        for (number, removal) in removals {
            self.remove(number, removal, cx);
        }
    }

    /// They come in the order in which the client published.
    fn with_undecided_publishes(&mut self) -> Vec<&mut Channel> {
        let mut channels: Vec<_> = self.each().filter(|channel| channel.undecided_since().is_some()).collect();
        channels.sort_by_key(|channel| channel.undecided_since());
        channels
    }

    pub fn has_undecided(&self) -> bool {
        self.open.values().any(|channel| channel.undecided_since().is_some())
    }

    pub fn forward_undecided(&mut self, cx: &mut Context) {
        for channel in self.with_undecided_publishes() {
            channel.forward_undecided(cx);
        }
    }

    /// Shows the app what the gate lets go next.
    #[inline]
    pub fn show_next(&mut self, cx: &mut Context) {
        let now = cx.now();
        while cx.gate.has_turns() {
            let work = Work {
                app_has_some: self.open.values().any(|channel| channel.deliveries().in_hand.has_work(now)),
                has_copies_in_flight: self.has_copies_to_finish(),
            };
            let has_room_for_bodies = !cx.info.shared.bodies.is_spent();
            let can_take = |number| self.open.get(&number).is_none_or(|channel| !channel.is_mid_delivery());
            match cx.gate.next_turn(work, has_room_for_bodies, can_take, now) {
                Turn::Wait(until) => return cx.timers.set(Timer::Turn, until),
                Turn::Show(number, delivery) => {
                    if let Some(channel) = self.get_mut(number) {
                        channel.show(delivery, cx);
                    }
                }
            }
        }
    }

    pub fn has_copies_to_finish(&self) -> bool {
        self.open.values().any(|channel| channel.deliveries().has_copies_to_finish())
    }

    /// The size of the largest copy that is next on its channel.
    pub fn next_copy_bytes(&self, now: Time) -> Option<u64> {
        self.open.values().filter_map(|channel| channel.deliveries().failures.next_copy_bytes(now)).max()
    }

    /// Call before a channel closes. If the app has work both on it and on another, then neither message was alone, even
    /// though each may be the only one on its channel when that closes.
    #[cold]
    fn note_company(&self, number: u16, cx: &mut Context) {
        let now = cx.now();
        let has_work = |channel: &Channel| channel.deliveries().suspects(&Death::CleanClose, now).count() > 0;
        let Some(closing) = self.open.get(&number) else { return };
        if has_work(closing) && self.open.values().filter(|channel| has_work(channel)).count() > 1 {
            cx.gate.note_other_work(now);
        }
    }

    /// The app will settle nothing more, on any channel.
    pub fn abandon(&mut self, death: &Death, cx: &mut Context) {
        let now = cx.now();
        let suspects: Vec<_> = self.each().map(|channel| channel.deliveries().suspects(death, now)).collect();
        let with_sole_suspect = Suspects::find_sole(&suspects);
        for (index, channel) in self.each().enumerate() {
            channel.abandon(death, with_sole_suspect == Some(index), cx);
        }
    }

    /// The client is leaving.
    pub fn release_consumers(&mut self, cx: &mut Context) {
        // These come first, since they may raise the fence that the consumers must be released ahead of.
        self.forward_undecided(cx);
        for channel in self.each() {
            channel.release_consumers(cx);
        }
    }

    /// Returns whether there were any.
    pub fn cancel_no_ack_consumers(&mut self, cx: &mut Context) -> bool {
        let mut had_any = false;
        for channel in self.each() {
            had_any |= channel.cancel_no_ack_consumers(cx);
        }
        had_any
    }

    /// Returns whether a copy, or the ack of one, is still to be waited for on any channel.
    pub fn finish_copies(&mut self, hears_answers: bool, cx: &mut Context) -> bool {
        let mut is_busy = false;
        for channel in self.each() {
            is_busy |= channel.finish_copies(hears_answers, cx);
        }
        is_busy
    }

    pub fn give_back_failures(&mut self, cx: &mut Context) {
        for channel in self.each() {
            channel.give_back_failures(cx);
        }
    }

    #[cold]
    fn remove(&mut self, number: u16, removal: Removal, cx: &mut Context) {
        let Some(channel) = self.open.remove(&number) else { return };
        if let Removal::AwaitedClose { owed_close_ok } = removal {
            self.awaited_closes.add(number, owed_close_ok);
            if channel.may_have_unread_publishes(cx) {
                self.awaited_closes.keep_ahead_of_new_channels(number);
            }
        }
        channel.end(cx);
    }

    pub fn end_all(&mut self, cx: &mut Context) {
        for channel in std::mem::take(&mut self.open).into_values() {
            channel.end(cx);
        }
    }
}
