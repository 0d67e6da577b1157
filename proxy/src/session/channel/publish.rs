//! Publishes on their way to the broker: forwarded as they stream in, made to wait, or refused.

use std::time::Duration;

use damper_codec::{Flow, Frame, Header, Kind, Outcome, Settle, put};
use damper_policy::Unconfirmed;

use super::closing::{BUFFER_FULL, TRANSACTION_IN_ALARM};
use super::confirms::Admitted;
use super::{Channel, Removal, State};
use crate::session::fault::Fault;
use crate::session::link::Link;
use crate::session::uplink::Fence;
use crate::shared::ShedReason;

/// What is known of an alarm goes stale this soon, since the broker announces one only after a publish.
const NEWS_LASTS: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outgoing {
    Idle,
    Header(Fate),
    Body { fate: Fate, size: u64, missing: u64 },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Forward,
    /// Nacked under this number once it has all been read.
    Nack(u64),
    /// The client has been told that the channel is closed, and there is no channel that could deliver it.
    Drop,
}

impl Outgoing {
    pub fn is_half_forwarded(self) -> bool {
        matches!(self, Self::Header(Fate::Forward) | Self::Body { fate: Fate::Forward, .. })
    }
}

impl Channel {
    #[inline]
    pub(super) fn on_publish(
        &mut self,
        frame: Frame<'_>,
        exchange: &[u8],
        key: &[u8],
        link: &mut Link,
    ) -> Result<Flow, Fault> {
        if must_look_first(link) {
            return Ok(Flow::Pause);
        }
        let fate = match (link.shared.shed.after, &mut self.confirms) {
            _ if self.state == State::Refusing(Removal::Nothing) => Fate::Drop,
            (None, _) => Fate::Forward,
            (Some(after), Some(confirms)) if self.state == State::Open => {
                match confirms.admit(exchange, key, after, link)? {
                    Admitted::Now => Fate::Forward,
                    Admitted::Later => return Ok(Flow::Pause),
                    Admitted::Never(number) => Fate::Nack(number),
                }
            }
            (Some(_), _) => self.admit_unconfirmed(link),
        };
        if let Some(transaction) = &mut self.transaction {
            transaction.is_dirty = true;
        }
        link.count_message();
        link.publishing.last_at = Some(link.now);
        if self.confirms.is_none() {
            link.publishing.unconfirmed_at = Some(link.now);
        }
        if fate == Fate::Forward {
            link.to_broker.tail().extend_from_slice(frame.bytes);
        }
        self.outgoing = Outgoing::Header(fate);
        Ok(Flow::Continue)
    }

    #[inline]
    fn admit_unconfirmed(&mut self, link: &mut Link) -> Fate {
        let may_close = self.state == State::Open && link.shared.shed.unconfirmed == Unconfirmed::Close;
        let (in_alarm, ghost) = (link.node.in_alarm(), Removal::Ghost { owed_close_ok: false });
        if link.shared.observe {
            if may_close && link.publishing.pressure.is_stuck(link.now) {
                link.refuse(ShedReason::BufferFull);
            }
            return Fate::Forward;
        }
        // Its commit would wait out the whole alarm.
        if self.transaction.is_some() && in_alarm && may_close && link.refuse(ShedReason::Alarm) {
            self.refuse(ghost, TRANSACTION_IN_ALARM, link);
        }
        if self.transaction.is_some() && matches!(self.state, State::Refusing(_)) {
            return Fate::Drop;
        }
        if in_alarm {
            link.to_broker.fence(Fence::Alarm);
        }
        if may_close
            && link.shared.backlog.is_spent()
            && (in_alarm || link.is_stuck())
            && link.refuse(ShedReason::BufferFull)
        {
            link.publishing.refusing = true;
            self.refuse(ghost, BUFFER_FULL, link);
        }
        Fate::Forward
    }

    #[inline]
    pub(super) fn on_published_content(&mut self, frame: Frame<'_>, link: &mut Link) -> Result<(), Fault> {
        let (fate, size, missing) = match (self.outgoing, frame.kind) {
            (Outgoing::Header(fate), Kind::Header) => {
                let size = Header::body_size(frame.payload)?;
                link.publishing.pressure.published(size.saturating_add(frame.bytes.len() as u64), link.now);
                (fate, size, size)
            }
            (Outgoing::Body { fate, size, missing }, Kind::Body) => {
                (fate, size, missing.checked_sub(frame.payload.len() as u64).ok_or(Fault::CONTENT_ORDER)?)
            }
            _ => return Err(Fault::CONTENT_ORDER),
        };
        if fate == Fate::Forward {
            link.to_broker.tail().extend_from_slice(frame.bytes);
        }
        if missing > 0 {
            self.outgoing = Outgoing::Body { fate, size, missing };
            return Ok(());
        }
        self.outgoing = Outgoing::Idle;
        if !self.deferred_to_broker.is_empty() {
            link.to_broker.tail().append(&mut std::mem::take(&mut self.deferred_to_broker));
        }
        match (fate, &mut self.confirms, self.number) {
            (Fate::Forward, Some(confirms), _) => confirms.forwarded(size, link),
            (Fate::Nack(tag), _, number) if self.state == State::Open => {
                put::settle(self.client_out(link), number, Settle::one(tag, Outcome::Discard));
            }
            _ => {}
        }
        Ok(())
    }
}

/// One publish in an alarm would get a consuming connection blocked, and its acks with it. So after a lull,
/// the side connection tries first.
#[inline]
fn must_look_first(link: &mut Link) -> bool {
    if !link.consumes || link.publishing.last_at.is_some_and(|at| link.now - at < NEWS_LASTS) {
        return false;
    }
    let Some(after) = link.sheds_after() else { return false };
    if link.node.in_alarm() || link.now - link.node.state().clear_at.max(link.publishing.probe_answered_at) < NEWS_LASTS
    {
        return false;
    }
    link.probe();
    link.pause_within(after / 4)
}
