//! Drives a `Session` or a `Mover` over a transport. The server, the simulation and the fuzzer differ only in the
//! transport that they lend, and in how they wait.
//!
//! # The contract
//!
//! A driver's `step` does one round, in this order, and never blocks or reads the clock:
//!
//! | A session | A mover |
//! | --- | --- |
//! | The mover's replies, its timer if that is due, the order to shut down | Its timer if that is due |
//! | One read from each peer that it listens to | A dial if it wants one, or else one read |
//! | Its requests, to the mover | One write, and `sent` even for no bytes |
//! | One write to each peer, and `sent` even for no bytes | Its replies, to the sessions |
//!
//! If `step` returns true, the caller steps again without waiting. Otherwise it waits for the first of these:
//!
//! - a read or a dial that was `Pending` can go on, or a socket that took less than it was given has room;
//! - `wake_at`. News from another connection brings a session's forward, and wakes the waker given to `set_waker`;
//! - something from outside: a reply for the session, a request for the mover, or the order to shut down.
//!
//! A step too many does no harm. Once a session `is_finished`, the caller writes what is left for each peer, and closes.

mod mover;
mod session;

pub use self::mover::{MoverDriver, MoverTransport};
pub use self::session::{Peer, SessionDriver, SessionTransport, Trace};
