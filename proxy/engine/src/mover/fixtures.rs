//! What the tests of the mover's parts have in common.

use std::rc::Rc;

use damper_broker::amqp::client::{ChannelEvent, Client};
use damper_broker::amqp::login::Login;
use damper_broker::amqp::refusal::Refusal;
use damper_broker::samples::welcome;
use damper_codec::{Frame, Kind, Method, method_names};
use damper_policy::Time;

use super::connection::{SideConnection, State};
use crate::settings::Settings;
use crate::shared::Shared;

pub fn at(seconds: u64) -> Time {
    at_millis(seconds * 1000)
}

pub fn at_millis(millis: u64) -> Time {
    Time::from_millis(1_000_000 + millis)
}

pub fn shared() -> Rc<Shared> {
    Rc::new(Shared::new(&Settings::default()))
}

/// With 8 channels, and frames of 4 KiB.
pub fn open_connection() -> SideConnection {
    let mut client = Client::connect("/", Login::default(), String::new(), 1 << 20);
    client.receive(&welcome(8, 4096));
    client.out().clear();
    let mut connection = SideConnection::new(shared(), 0, b"guest");
    connection.on_connected(0, client);
    connection.set_state(State::Open);
    connection
}

/// Takes the methods that wait for the socket. A settlement shows its tag.
pub fn sent(connection: &mut SideConnection) -> Vec<String> {
    let describe = |frame: Frame<'_>| match (frame.kind, Method::parse(frame.payload), frame.payload) {
        (Kind::Heartbeat, ..) => Some("heartbeat".to_owned()),
        (Kind::Method, Ok(Method::Settle(settle)), _) => Some(format!("{:?} {}", settle.outcome, settle.tag)),
        (Kind::Method, _, [_, class, _, method, ..]) => {
            Some(method_names::name((*class).into(), (*method).into()).into())
        }
        _ => None,
    };
    Frame::all(&std::mem::take(connection.client().out())).filter_map(describe).collect()
}

/// A method with no arguments.
pub fn answer(class: u8, method: u8) -> ChannelEvent {
    ChannelEvent::Answer(vec![0, class, 0, method])
}

pub fn refusal(code: u16, text: &str) -> Refusal {
    Refusal { code, text: text.to_owned() }
}
