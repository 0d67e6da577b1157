//! Questions to the operator, and the flag that answers one of them in a script.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::sync::mpsc;

use damper_codec::text::escape_controls;
use damper_host::terminal::note;

use crate::actions::caller::Caller;
use crate::actions::error::Result;
use crate::actions::job::{Job, Lifting};

/// No yes is longer.
const MAX_ANSWER_BYTES: u64 = 1024;

#[derive(clap::Args)]
pub struct LiftLimit {
    /// If the queue that is read has a delivery limit, lift it with a policy, without asking
    #[arg(long)]
    lift_limit: bool,
}

impl LiftLimit {
    pub fn applied_to(&self, mut job: Job) -> Job {
        if self.lift_limit {
            job.lifting = Lifting::Agreed;
        } else if io::stdin().is_terminal() && io::stderr().is_terminal() {
            job.lifting = Lifting::Ask(ask);
        }
        job
    }
}

/// Whether the answer is yes. It reads just one line, since another question or an editor may follow.
pub fn ask(question: &str, caller: &Caller) -> Result<bool> {
    let _ = write!(io::stderr(), "{} [y/N] ", escape_controls(question));
    caller.check_cancelled()?;
    let (sender, answers) = mpsc::channel();
    // On a thread of its own, so that Ctrl-C ends the wait.
    std::thread::spawn(move || {
        let mut line = Vec::new();
        let read = io::stdin().lock().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line);
        sender.send(read.map(|_| line).map_err(|error| format!("cannot read standard input: {error}")))
    });
    let answer = caller.receive(&answers, || Ok(()))?.transpose()?.unwrap_or_default();
    if !io::stdin().is_terminal() {
        note("");
    }
    Ok(matches!(answer.trim_ascii().to_ascii_lowercase().as_slice(), b"y" | b"yes"))
}
