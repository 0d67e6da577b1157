//! AMQP 0-9-1 on the wire: frames, borrowed views of methods and headers, and edits that keep every
//! other byte. No I/O. Strings stay bytes, because keys and ids need not be UTF-8.
//!
//! This crate is internal to the `damper` binary. Its items carry no compatibility promise.
#![doc(hidden)]
#![deny(clippy::disallowed_methods)]

mod deframer;
mod error;
mod frame;
mod header;
mod message;
mod method;
pub mod method_names;
pub mod put;
mod reader;
mod table;
pub mod text;

pub use deframer::{Deframer, Flow};
pub use error::Error;
pub use frame::{FRAME_OVERHEAD, Frame, Kind, PROTOCOL_HEADER};
pub use header::{Header, Property};
pub use message::{Assembler, Message};
pub use method::{Close, Consume, Declare, Delivery, Method, NackMethod, Outcome, Settle, Tune, Via, decode_method};
pub use table::{Array, Field, Table, TableBuilder, Value};
