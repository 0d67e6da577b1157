//! Finds out whether the broker is in an alarm, which it tells only a connection that publishes.
//!
//! The probe is an empty publish in a transaction that is rolled back, so no queue and no count of
//! unroutable messages ever sees it. The answer is either the rollback's, or `connection.blocked`.

use std::collections::BTreeSet;
use std::time::Duration;

use damper_codec::{Error, Frame, Header, Kind, Method, Property, put};
use damper_policy::Time;

use super::SessionId;
use super::side::{Health, Side};
use crate::calls;
use crate::request::Reply;

pub const CHANNEL: u16 = 1;
/// The connection stays up this long after the last probe.
const LINGER: Duration = Duration::from_secs(60);
/// Each refusal is an error in the broker's log.
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Probe {
    askers: BTreeSet<SessionId>,
    wanted_until: Time,
    is_asked: bool,
    is_open: bool,
    is_out: bool,
    sent_at: Time,
    refused_until: Time,
    /// The login may not write to the default exchange.
    needs_own_exchange: bool,
    has_asked_for_user: bool,
}

impl Probe {
    pub fn ask(&mut self, session: SessionId, side: &mut Side) {
        self.askers.insert(session);
        (self.is_asked, self.wanted_until) = (true, side.now + LINGER);
    }

    pub fn is_wanted(&self, now: Time) -> bool {
        now < self.wanted_until
    }

    pub fn on_disconnected(&mut self, side: &mut Side) {
        (self.is_open, self.is_out) = (false, false);
        self.answer(side);
    }

    pub fn advance<'a>(&mut self, own_exchange: impl FnOnce() -> Option<&'a str>, side: &mut Side) {
        if side.node.in_alarm() {
            self.release_askers(side);
        }
        let asks_for_user = !self.has_asked_for_user && side.health == Health::Open && side.signer.read().is_empty();
        if self.is_out || !(self.is_asked || asks_for_user) || side.health == Health::Connecting {
            return;
        }
        let exchange = if self.needs_own_exchange { own_exchange() } else { Some("") };
        let Some(exchange) = exchange.filter(|_| side.health == Health::Open && side.now >= self.refused_until) else {
            return self.answer(side);
        };
        if !std::mem::replace(&mut self.is_open, true) {
            side.call(CHANNEL, &calls::open_channel());
            side.call(CHANNEL, &calls::select_transactions());
        }
        let header = Header::default().with(Property::UserId, asks_for_user.then_some(b"damper asks who it is"));
        let publish =
            put::Publish { exchange: exchange.as_bytes(), routing_key: b"damper.probe", mandatory: false, header };
        put::publish(side.out.tail(), CHANNEL, &publish, [], side.frame_max);
        side.call(CHANNEL, &calls::roll_back());
        self.sent_at = side.now;
        (self.is_out, self.has_asked_for_user) = (true, self.has_asked_for_user || asks_for_user);
    }

    pub fn on_frame(&mut self, frame: Frame<'_>, side: &mut Side) -> Result<(), Error> {
        if frame.kind != Kind::Method {
            return Ok(());
        }
        match Method::parse(frame.payload)? {
            Method::TxRollbackOk => side.node.took_probe(self.sent_at),
            Method::ChannelClose(close) => {
                put::close_ok(side.out.tail(), CHANNEL);
                self.is_open = false;
                if !side.learn_signer(close) {
                    self.has_asked_for_user = false;
                    if std::mem::replace(&mut self.needs_own_exchange, true) {
                        self.refused_until = side.now + RETRY_REFUSED_AFTER;
                    }
                }
            }
            _ => return Ok(()),
        }
        // Even a refusal shows that the broker still reads publishes.
        self.is_out = false;
        self.answer(side);
        Ok(())
    }

    /// With no alarm found, or no way to look, publishers go ahead.
    fn answer(&mut self, side: &mut Side) {
        if std::mem::take(&mut self.is_asked) {
            side.node.state().clear_at = side.now;
        }
        self.release_askers(side);
    }

    fn release_askers(&mut self, side: &mut Side) {
        side.replies.extend(std::mem::take(&mut self.askers).into_iter().map(|session| (session, Reply::Probed)));
    }
}
