//! Shows how an action is getting on.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use damper_host::terminal::{CLEAR_LINE, note};
use parking_lot::Mutex;

use crate::actions::caller::Update;

/// An action that ends sooner draws nothing, and a longer one does not flicker.
const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

/// Shows an action's notes. On a terminal, its progress is a line that is redrawn, and erased at the end.
pub fn listener() -> impl Fn(Update) + Send + Sync {
    let line = Mutex::new(ProgressLine::default());
    let is_terminal = io::stderr().is_terminal();
    move |update| {
        let mut line = line.lock();
        match update {
            Update::Note(text) => note(text),
            Update::Unrecorded { why, receipt } => {
                note(format!("warning: {why}"));
                note(receipt);
            }
            Update::Liftable(_) | Update::Removed(_) | Update::Watching(_) => {}
            _ if !is_terminal => {}
            Update::Scanned(read, total) => line.show(&format!("{read} of {total} messages")),
            Update::Line(number) => line.show(&format!("line {number}")),
            Update::Finished => line.erase(),
        }
    }
}

#[derive(Default)]
struct ProgressLine {
    /// `None` until the action first reports progress.
    next_draw: Option<Instant>,
    is_drawn: bool,
}

impl ProgressLine {
    fn show(&mut self, text: &str) {
        let now = Instant::now();
        let next_draw = *self.next_draw.get_or_insert(now + PROGRESS_PERIOD);
        if now < next_draw {
            return;
        }
        self.next_draw = Some(now + PROGRESS_PERIOD);
        self.is_drawn = true;
        // The cursor ends at the margin, so that other output overwrites the line.
        let _ = write!(io::stderr(), "{CLEAR_LINE}{text}\r");
    }

    fn erase(&mut self) {
        if self.is_drawn {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
        *self = Self::default();
    }
}
