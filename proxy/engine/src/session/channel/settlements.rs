//! The acks and requeues that damper sends the broker, for itself or in the place of the app.

use damper_codec::{NackMethod, Outcome, Settle, put};
use damper_policy::Time;

use crate::session::delivery::Delivery;

#[derive(Clone, Copy)]
pub struct OwnSettle {
    settle: Settle,
    method: NackMethod,
}

impl OwnSettle {
    pub fn one(broker_tag: u64, outcome: Outcome) -> Self {
        Self { settle: Settle::one(broker_tag, outcome), method: NackMethod::Nack }
    }

    pub fn put(self, to_broker: &mut Vec<u8>, channel: u16) {
        put::settle_with(to_broker, channel, self.settle, self.method);
    }
}

/// What the channel has yet to tell the broker.
#[derive(Default)]
#[must_use]
pub struct Settlements {
    pub own: Vec<OwnSettle>,
    /// The broker's tags of the deliveries that go back to their queue with the channel's close.
    pub given_back: Vec<(u64, NackMethod)>,
}

impl Settlements {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.own.is_empty() && self.given_back.is_empty()
    }

    pub fn settle(&mut self, broker_tag: u64, outcome: Outcome) {
        self.own.push(OwnSettle::one(broker_tag, outcome));
    }

    pub fn requeue(&mut self, delivery: Delivery, now: Time) {
        let settle = Settle::one(delivery.broker_tag, Outcome::Requeue);
        self.own.push(OwnSettle { settle, method: delivery.requeue_with });
        delivery.remember(now);
    }

    pub fn give_back(&mut self, delivery: Delivery, now: Time) {
        self.given_back.push((delivery.broker_tag, delivery.requeue_with));
        delivery.remember(now);
    }

    /// Replaces requeues by one with `multiple`, because a queue sorts each requeue in by itself, but those of a `multiple`
    /// at once. Only tags below `first_unacked` are joined, so that it covers nothing else.
    #[cold]
    pub fn join_requeues(&mut self, first_unacked: u64) {
        // Only a nack can be `multiple`.
        let joins = |OwnSettle { settle, method }: &mut OwnSettle| {
            settle.outcome == Outcome::Requeue && *method == NackMethod::Nack && settle.tag < first_unacked
        };
        let highest_joined = self.own.extract_if(.., joins).map(|own| own.settle.tag).max();
        if let Some(tag) = highest_joined {
            let settle = Settle { tag, multiple: true, outcome: Outcome::Requeue };
            self.own.push(OwnSettle { settle, method: NackMethod::Nack });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_requeues_follow_the_acks_and_cover_nothing_that_is_still_unacked() {
        let mut settlements = Settlements::default();
        for (tag, outcome) in [(1, Outcome::Requeue), (2, Outcome::Ack), (3, Outcome::Requeue), (5, Outcome::Requeue)] {
            settlements.settle(tag, outcome);
        }
        settlements.join_requeues(4);
        let sent: Vec<_> = settlements.own.iter().map(|own| (own.settle.tag, own.settle.multiple)).collect();
        assert_eq!(sent, [(2, false), (5, false), (3, true)]);
    }
}
