//! What the operator sees. Every line goes through here, so no control character gets out.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use damper_codec::text::escape_controls;
use parking_lot::Mutex;

use crate::actions::caller::Update;

const MAX_COLUMN_WIDTH: usize = 255;
const PROGRESS_PERIOD: Duration = Duration::from_millis(250);
const CLEAR_LINE: &str = "\r\x1b[K";

/// One line of the result. A reader that has left, such as `head`, is no failure.
pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(io::stdout(), "{}", escape_controls(line.as_ref()));
}

/// One line beside the result.
pub fn note(line: impl AsRef<str>) {
    let clear = if io::stderr().is_terminal() { CLEAR_LINE } else { "" };
    let _ = writeln!(io::stderr(), "{clear}{}", escape_controls(line.as_ref()));
}

/// In at most two units.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Columns are as wide as their widest cell, within reason.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape_controls(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_COLUMN_WIDTH);
    let widths: [usize; N] = std::array::from_fn(|column| if column + 1 == N { 0 } else { width(column) });
    for row in &rows {
        say(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end());
    }
}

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
