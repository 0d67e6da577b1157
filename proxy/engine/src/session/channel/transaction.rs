//! A transacted channel. The app's settlements count at its commit, and damper's own must ride in a commit too.

use damper_codec::Outcome;

use super::settlements::OwnSettle;

/// A delivery that the app has settled, under the tag that it knew.
pub struct Settled<T> {
    pub tag: u64,
    pub delivery: T,
    pub outcome: Outcome,
    /// Damper has kept the settlement from the broker.
    pub is_taken_over: bool,
}

pub struct Transaction<T> {
    /// The app has published or settled since its last commit or rollback.
    is_dirty: bool,
    /// Damper's settlements, which wait until a commit of them commits nothing that the app has not.
    own: Vec<OwnSettle>,
    settled: Vec<Settled<T>>,
    /// How many of `settled` damper has kept from the broker.
    taken_over: usize,
}

impl<T> Default for Transaction<T> {
    fn default() -> Self {
        Self { is_dirty: false, own: Vec::new(), settled: Vec::new(), taken_over: 0 }
    }
}

impl<T> Transaction<T> {
    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub fn set_dirty(&mut self, is_dirty: bool) {
        self.is_dirty = is_dirty;
    }

    /// How many deliveries a commit would settle, the app's and damper's together.
    pub fn uncommitted(&self) -> usize {
        self.settled.len() + self.own.len()
    }

    pub fn deliveries(&self) -> impl Iterator<Item = &T> {
        self.settled.iter().map(|settled| &settled.delivery)
    }

    /// Whether the broker counts something unacked that the app is done with.
    pub fn withholds(&self) -> bool {
        self.taken_over > 0 || self.has_own()
    }

    pub fn has_own(&self) -> bool {
        !self.own.is_empty()
    }

    /// Whether damper's settlements could go in a commit of their own.
    pub fn may_commit_own(&self) -> bool {
        self.has_own() && !self.is_dirty
    }

    pub fn record(&mut self, settled: Settled<T>) {
        self.taken_over += usize::from(settled.is_taken_over);
        self.settled.push(settled);
    }

    pub fn record_own(&mut self, settlements: impl Iterator<Item = OwnSettle>) {
        self.own.extend(settlements);
    }

    pub fn take_own(&mut self) -> Vec<OwnSettle> {
        std::mem::take(&mut self.own)
    }

    pub fn take_settled(&mut self) -> Vec<Settled<T>> {
        self.taken_over = 0;
        std::mem::take(&mut self.settled)
    }

    /// A recover requeues what the broker has not seen settled. Returns the deliveries among those that the app had settled.
    pub fn recover(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.own.clear();
        let (requeued, seen_by_broker): (Vec<_>, _) =
            self.take_settled().into_iter().partition(|settled| settled.is_taken_over);
        self.settled = seen_by_broker;
        requeued.into_iter().map(|settled| settled.delivery)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dampers_acks_never_commit_the_apps_work() {
        let mut transaction = Transaction::<()>::default();
        transaction.set_dirty(true);
        transaction.record_own([OwnSettle::one(1, Outcome::Ack)].into_iter());
        assert!(transaction.withholds() && !transaction.may_commit_own());
        transaction.set_dirty(false);
        assert!(transaction.may_commit_own());
    }

    #[test]
    fn a_recover_takes_only_what_the_broker_has_not_seen_settled() {
        let mut transaction = Transaction::default();
        for (tag, is_taken_over) in [(1, true), (2, false)] {
            transaction.record(Settled { tag, delivery: tag, outcome: Outcome::Requeue, is_taken_over });
        }
        assert!(transaction.recover().eq([1]));
        assert!(transaction.deliveries().eq([&2]) && !transaction.withholds());
    }
}
