//! Shows how an action is getting on.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use damper_host::terminal::{CLEAR_LINE, note};
use parking_lot::Mutex;

use crate::actions::caller::Update;

const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

/// Shows an action's notes. On a terminal, its progress is a line that is redrawn, and erased at the end.
pub fn listener() -> impl Fn(Update) + Send + Sync {
    // When to draw next, and whether there is a line to erase.
    let (state, is_terminal) = (Mutex::new(None), io::stderr().is_terminal());
    move |update| {
        let mut state = state.lock();
        let line = match update {
            Update::Note(text) => return note(text),
            Update::Unrecorded { why, receipt } => {
                return [format!("warning: {why}"), receipt].into_iter().for_each(note);
            }
            Update::Liftable(_) | Update::Removed(_) | Update::Watching(_) => return,
            _ if !is_terminal => return,
            Update::Scanned(read, total) => format!("{read} of {total} messages"),
            Update::Line(number) => format!("line {number}"),
            Update::Finished => {
                return drop(state.take().filter(|(_, drawn)| *drawn).map(|_| write!(io::stderr(), "{CLEAR_LINE}")));
            }
        };
        if state.get_or_insert((Instant::now() + PROGRESS_PERIOD, false)).0 <= Instant::now() {
            *state = Some((Instant::now() + PROGRESS_PERIOD, true));
            // Ends at the margin, so that other output overwrites it.
            let _ = write!(io::stderr(), "{CLEAR_LINE}{line}\r");
        }
    }
}
