//! What a scan reads.

use damper_broker::stored::Names;

use crate::actions::job::Job;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub job: &'a Job,
    pub names: &'a Names,
    /// The one that is read, which need not be the job's.
    pub queue: &'a str,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Every message is kept, and nothing else may change either.
    Look,
    Remove,
    /// As `Remove`, but a count of 0 is not believed until the queue has been asked for a message.
    Empty,
}
