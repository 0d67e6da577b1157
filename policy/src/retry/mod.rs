//! What becomes of a message that fails.

mod arrival;
mod backoff;
mod batches;
mod budget;
mod charge;
mod death;
mod engine;
mod event;
mod evidence;
mod facts;
mod headroom;
mod health;
mod history;
mod line;
mod outages;
mod pacer;
mod republishes;
mod schedule;
mod separation;
mod stall;

pub use arrival::Arrival;
pub use batches::{Batches, Settlement, Stroke, Strokes};
pub use death::{Consumer, Death, Scene, timed_out};
pub use engine::{RETRY_SIGNAL_LASTS, RetryEngine};
pub use event::{Counted, Decision, Event, Next};
pub use facts::{Facts, Kind};
pub use headroom::{Headroom, LengthLimit};
pub use health::{Condition, Diagnosis, Health};
pub use history::{Attempt, Failure, History, OutageMark, Pending, Reason, Suspicion, WaitingRetry};
pub use line::RetryLine;
pub use outages::{Outage, OutageNews, Outages};
pub use pacer::Pacer;
pub(crate) use separation::Separation;
pub use stall::Stall;
