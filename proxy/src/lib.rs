//! The `damper` binary's code. This library carries no compatibility promise.
#![doc(hidden)]

pub mod calls;
pub mod clock;
pub mod login;
pub mod stored;
