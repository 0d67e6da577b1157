//! Sockets: dialling the broker, accepting clients, and TLS on either side.

mod dial;
pub mod http;
mod stream;
mod tls;

pub use self::dial::Dialer;
pub use self::stream::{Acceptor, Stream};
