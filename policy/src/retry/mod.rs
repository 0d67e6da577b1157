//! What becomes of a message that fails.

mod backoff;
mod batches;
mod budget;
mod death;
mod engine;
mod evidence;
mod facts;
mod headroom;
mod health;
mod history;
mod line;
mod outages;
mod republishes;
mod stall;

pub use batches::{Batches, Settlement, Stroke, Strokes};
pub use death::{Consumer, Death, Scene, timed_out};
pub use engine::{Arrival, Company, Counted, Decision, Event, Next, RETRY_SIGNAL_LASTS, RetryEngine};
pub use facts::{Facts, Kind};
pub use headroom::{Headroom, LengthLimit};
pub use health::{Condition, Diagnosis, Health};
pub use history::{Attempt, Failure, History, OutageMark, Pending, Reason, Suspicion, WaitingRetry};
pub use line::RetryLine;
pub use outages::{Outage, OutageNews, Outages};
pub use stall::Stall;
