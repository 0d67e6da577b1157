//! Sockets: dialling the broker, accepting clients, and TLS on either side.

mod dial;
mod stream;
mod tls;

pub use self::dial::Dialer;
pub use self::stream::{Acceptor, Stream};
