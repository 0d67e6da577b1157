//! Consumers and deliveries that the client is done with, on channels that the broker has yet to close.
//!
//! A close that waits behind an alarm's fence would leave them taking messages until the alarm ends. So they are
//! cancelled and requeued ahead of it, which vouches for no publish.

use std::collections::BTreeMap;

use damper_codec::{Delivery, Frame, Method, NackMethod, Outcome, Settle, Via, put};

use super::broker_outbox::{AlarmFence, BrokerOutbox};

#[derive(Default)]
pub struct ClosingChannels {
    by_channel: BTreeMap<u16, ClosingChannel>,
    /// Exclusive queues last as long as the connection.
    has_exclusive_queue: bool,
    lost_deliveries: u64,
}

pub struct ClosingChannel {
    /// For each consumer tag, whether that consumer acks.
    pub consumers: BTreeMap<Vec<u8>, bool>,
    /// A frame may go ahead of the fence on this channel.
    pub can_cancel: bool,
    /// The channel is not transacted, so a requeue takes effect without a commit.
    pub can_requeue: bool,
    /// The fence that its close is behind.
    pub fence: Option<AlarmFence>,
}

impl ClosingChannels {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_channel.is_empty()
    }

    pub fn contains(&self, number: u16) -> bool {
        self.by_channel.contains_key(&number)
    }

    pub fn declared_exclusive_queue(&mut self) {
        self.has_exclusive_queue = true;
    }

    pub fn add(&mut self, number: u16, channel: ClosingChannel, to_broker: &mut BrokerOutbox) {
        if channel.can_cancel && channel.fence.is_some() {
            let mut frames = Vec::new();
            for tag in channel.consumers.keys() {
                put::cancel_nowait(&mut frames, number, tag);
            }
            to_broker.put_before_alarm(&frames);
        }
        self.by_channel.insert(number, channel);
    }

    #[cold]
    pub fn on_broker_frame(&mut self, frame: Frame<'_>, to_broker: &mut BrokerOutbox) {
        match frame.method() {
            Some(Method::Delivery(delivery)) => self.on_delivery(frame.channel, &delivery, to_broker),
            Some(Method::ChannelClose(_) | Method::ChannelCloseOk) => {
                self.by_channel.remove(&frame.channel);
            }
            _ => {}
        }
    }

    /// Requeues a delivery that nobody will settle, if that can go ahead of the fence. Otherwise the close does it.
    pub fn give_back(&self, number: u16, broker_tag: u64, method: NackMethod, to_broker: &mut BrokerOutbox) {
        if self.by_channel.get(&number).is_some_and(|channel| channel.is_released(to_broker)) {
            let mut frame = Vec::new();
            put::settle_with(&mut frame, number, Settle::one(broker_tag, Outcome::Requeue), method);
            to_broker.put_before_alarm(&frame);
        }
    }

    pub fn on_delivery(&mut self, number: u16, delivery: &Delivery<'_>, to_broker: &mut BrokerOutbox) {
        let Via::Consumer(tag) = delivery.via else { return };
        let Some(channel) = self.by_channel.get(&number) else { return };
        let Some(&consumer_acks) = channel.consumers.get(tag) else { return };
        if consumer_acks {
            self.give_back(number, delivery.tag, NackMethod::Nack, to_broker);
        } else {
            self.lost_deliveries += 1;
        }
    }

    /// Deliveries to no-ack consumers that nobody was left to take.
    pub fn lost_deliveries(&self) -> u64 {
        self.lost_deliveries
    }

    /// Whether the connection keeps anything from other clients, as long as the broker does not read it.
    pub fn hold_anything(&self) -> bool {
        self.has_exclusive_queue || !self.is_empty()
    }

    /// Whether it lets go of all that, once the broker has read what is ahead of the fence.
    pub fn are_released(&self, to_broker: &BrokerOutbox) -> bool {
        !self.has_exclusive_queue && self.by_channel.values().all(|channel| channel.is_released(to_broker))
    }
}

impl ClosingChannel {
    fn is_released(&self, to_broker: &BrokerOutbox) -> bool {
        let is_close_still_fenced = self.fence.is_some() && self.fence == to_broker.alarm_fence();
        is_close_still_fenced && self.can_cancel && self.can_requeue
    }
}
