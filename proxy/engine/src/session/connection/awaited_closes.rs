//! Channels that the client has been told are closed, while the broker has yet to say so.

use std::collections::{BTreeMap, BTreeSet};

use damper_codec::{Method, put};

use crate::session::wire::{BrokerOutbox, Fence};

#[derive(Default)]
pub struct AwaitedCloses {
    by_number: BTreeMap<u16, ClosesOfNumber>,
    /// The channels whose publishes a new channel must not overtake. A number leaves once its fence is up.
    with_unread_publishes: BTreeSet<u16>,
}

/// A client can open and close the same number many times before the broker answers the first close.
#[derive(Default)]
struct ClosesOfNumber {
    unanswered: u32,
    /// The broker closed the oldest by itself, and waits for a close-ok.
    owed_close_ok: bool,
    /// A fence already waits for the answer to the newest.
    is_fenced: bool,
}

impl AwaitedCloses {
    #[inline]
    pub fn contains(&self, number: u16) -> bool {
        self.by_number.contains_key(&number)
    }

    pub fn add(&mut self, number: u16, owed_close_ok: bool) {
        let closes = self.by_number.entry(number).or_default();
        closes.unanswered += 1;
        closes.owed_close_ok |= owed_close_ok;
        closes.is_fenced = false;
    }

    /// The broker works on its channels side by side, so a new channel's publishes could overtake this one's.
    pub fn keep_ahead_of_new_channels(&mut self, number: u16) {
        self.with_unread_publishes.insert(number);
    }

    /// Makes a channel that opens wait until the broker has freed its number, and has taken the publishes of closed
    /// channels. A fence holds up the whole connection, so no other close gets one.
    pub fn before_open(&mut self, number: u16, to_broker: &mut BrokerOutbox) {
        self.fence(number, to_broker);
        for closed in std::mem::take(&mut self.with_unread_publishes) {
            self.fence(closed, to_broker);
        }
    }

    fn fence(&mut self, number: u16, to_broker: &mut BrokerOutbox) {
        if let Some(closes) = self.by_number.get_mut(&number)
            && !closes.is_fenced
        {
            closes.is_fenced = true;
            to_broker.fence(Fence::Reopen(number));
        }
    }

    #[cold]
    pub fn on_broker_method(&mut self, number: u16, method: Method<'_>, to_broker: &mut BrokerOutbox) {
        let Some(closes) = self.by_number.get_mut(&number) else { return };
        match method {
            Method::ChannelClose(close) => {
                closes.owed_close_ok = true;
                let text = close.reason();
                tracing::warn!(
                    code = close.code,
                    text = &*text,
                    "the broker refused buffered work of a channel that had closed"
                );
            }
            // This answers damper's close. Only now can a close-ok no longer overtake the channel's own frames.
            Method::ChannelCloseOk => {
                if closes.owed_close_ok {
                    closes.owed_close_ok = false;
                    put::close_ok(to_broker.ahead_of_fences(), number);
                }
                closes.unanswered -= 1;
                if closes.unanswered == 0 {
                    self.by_number.remove(&number);
                    self.with_unread_publishes.remove(&number);
                }
                to_broker.lift(Fence::Reopen(number));
            }
            _ => {}
        }
    }
}
