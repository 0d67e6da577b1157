//! A message as the actions read, copy and export it.

pub mod body;
pub mod exception;
pub(super) mod json;
pub mod parked;
pub(super) mod renewed;
pub mod shown;
pub(super) mod stamp;
