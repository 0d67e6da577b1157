//! What a close says about the way in which a consumer ended.

use std::rc::Rc;
use std::time::Duration;

use amq_protocol::protocol::constants;
use damper_broker::amqp::refusal;
use damper_codec::Close;
use damper_policy::Death;

pub fn closed_by_app(close: Close<'_>) -> Death {
    // Some libraries leave the code of an ordinary close at 0.
    let is_clean = matches!(close.code, 0 | constants::REPLY_SUCCESS);
    if is_clean { Death::CleanClose } else { crash(close) }
}

/// `oldest` is the age of the oldest unacked delivery, for a consumer timeout whose length the broker does not name.
pub fn closed_by_broker(close: Close<'_>, oldest: impl FnOnce() -> Duration) -> Death {
    let text = close.reason();
    if refusal::is_consumer_timeout(&text) {
        Death::ConsumerTimeout { after: refusal::consumer_timeout(&text).unwrap_or_else(oldest), is_certain: true }
    } else if refusal::is_brokers_failure(close.code) {
        Death::BrokerFailure
    } else {
        crash(close)
    }
}

fn crash(close: Close<'_>) -> Death {
    Death::Crash(Some(Rc::new(close.to_string())))
}
