//! Channels that the client has been told are closed, while the broker has yet to say so.

use std::collections::{BTreeMap, BTreeSet};

use damper_codec::{Method, put};

use crate::session::wire::{BrokerOutbox, Fence};

#[derive(Default)]
pub struct AwaitedCloses {
    by_number: BTreeMap<u16, OfOneNumber>,
    /// The numbers whose last close has no fence behind it yet.
    unfenced: BTreeSet<u16>,
}

#[derive(Default)]
struct OfOneNumber {
    /// A client may open and close a number several times before the broker answers.
    count: u32,
    /// The broker closed the oldest by itself, and waits for a close-ok.
    owed_close_ok: bool,
}

impl AwaitedCloses {
    #[inline]
    pub fn contains(&self, number: u16) -> bool {
        self.by_number.contains_key(&number)
    }

    pub fn add(&mut self, number: u16, owed_close_ok: bool) {
        let closes = self.by_number.entry(number).or_default();
        closes.count += 1;
        closes.owed_close_ok |= owed_close_ok;
        self.unfenced.insert(number);
    }

    /// Call before a channel opens. The broker must have freed its number. And the broker works on its channels side by
    /// side, so a new one's publishes could overtake those of a channel that the client has seen end.
    pub fn fence_all(&mut self, to_broker: &mut BrokerOutbox) {
        for number in std::mem::take(&mut self.unfenced) {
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
                closes.count -= 1;
                if closes.count == 0 {
                    self.by_number.remove(&number);
                    self.unfenced.remove(&number);
                }
                to_broker.lift(Fence::Reopen(number));
            }
            _ => {}
        }
    }
}
