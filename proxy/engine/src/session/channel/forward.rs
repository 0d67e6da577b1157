//! How the app's ack or reject is passed on, so that the broker applies it to just the deliveries that the app meant.

use damper_codec::Settle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forward {
    /// The app's own frame goes on, byte for byte.
    Unchanged,
    /// The app's frame goes on, with the broker's tag of the last delivery that it covers.
    Retagged,
    /// Each delivery that damper does not take over gets a frame of its own.
    OneByOne,
}

/// How the app's view of the channel differs from the broker's.
#[derive(Clone, Copy, Default)]
pub struct Differences {
    /// The broker counts deliveries unacked that the app has settled already, or has not seen yet.
    pub has_hidden_deliveries: bool,
    /// The app has been shown deliveries in another order than the broker sent them.
    pub is_reordered: bool,
    /// The app's tags are no longer the broker's.
    pub is_renumbered: bool,
}

impl Forward {
    /// `takes_over_any` says that damper keeps some of this settlement from the broker. `may_take_over` says whether it
    /// has had to do so before, on any of the channel's queues.
    #[inline]
    pub fn choose(
        settle: Settle,
        differences: Differences,
        takes_over_any: bool,
        may_take_over: impl FnOnce() -> bool,
    ) -> Self {
        let would_cover_others = settle.multiple && (differences.has_hidden_deliveries || differences.is_reordered);
        if takes_over_any || would_cover_others {
            return Self::OneByOne;
        }
        if differences.is_renumbered {
            return Self::Retagged;
        }
        // Tag 0 also covers deliveries that are still on their way, which damper might then settle a second time.
        if settle.tag == 0 && may_take_over() {
            return Self::Retagged;
        }
        Self::Unchanged
    }
}

#[cfg(test)]
mod tests {
    use damper_codec::Outcome;

    use super::*;

    fn ack(tag: u64, multiple: bool) -> Settle {
        Settle { tag, multiple, outcome: Outcome::Ack }
    }

    #[test]
    fn multiple_is_split_up_only_where_it_would_cover_too_much() {
        let choose = |multiple, differences| Forward::choose(ack(3, multiple), differences, false, || true);
        let same = Differences::default();
        assert_eq!(choose(true, same), Forward::Unchanged);
        assert_eq!(choose(true, Differences { is_renumbered: true, ..same }), Forward::Retagged);
        assert_eq!(choose(true, Differences { is_reordered: true, ..same }), Forward::OneByOne);
        assert_eq!(choose(true, Differences { has_hidden_deliveries: true, ..same }), Forward::OneByOne);
        assert_eq!(choose(false, Differences { has_hidden_deliveries: true, ..same }), Forward::Unchanged);
    }

    #[test]
    fn tag_zero_is_spelt_out_once_a_queue_has_had_a_retry() {
        let choose = |has_had_retry| Forward::choose(ack(0, true), Differences::default(), false, || has_had_retry);
        assert_eq!([false, true].map(choose), [Forward::Unchanged, Forward::Retagged]);
    }
}
