//! What the operator sees and types. Every line goes through here, so no control character gets out.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{Result, interrupt};
use crate::logging::escape_controls;

/// RabbitMQ's largest message, 512 MiB, fits as base64.
const MAX_LINE_BYTES: u64 = 1 << 30;
const LINES_AHEAD: usize = 2;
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

/// Bytes that are not UTF-8 are shown as `\xNN`.
pub fn text(bytes: &[u8]) -> String {
    bytes.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

pub fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// Columns are as wide as their widest cell.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape_controls(&cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| if column + 1 == N { 0 } else { width(column) });
    for row in &rows {
        say(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end());
    }
}

/// One word for a POSIX shell.
pub fn shell_word(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// A line on a terminal's standard error, redrawn as work goes on and erased after it.
pub struct Progress {
    next_drawing: Option<Instant>,
    drawn: bool,
}

impl Progress {
    const PERIOD: Duration = Duration::from_millis(250);

    pub fn start() -> Self {
        Self { next_drawing: io::stderr().is_terminal().then(|| Instant::now() + Self::PERIOD), drawn: false }
    }

    pub fn show(&mut self, line: std::fmt::Arguments<'_>) {
        if self.next_drawing.is_some_and(|due| due <= Instant::now()) {
            (self.next_drawing, self.drawn) = (Some(Instant::now() + Self::PERIOD), true);
            // Ends at the margin, so that other output overwrites it.
            let _ = write!(io::stderr(), "{CLEAR_LINE}{line}\r");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}

pub enum Input {
    Line(Vec<u8>),
    /// Nothing has come for a moment.
    Idle,
    End,
}

/// Standard input, read on a thread of its own so that a command can be interrupted while it waits.
pub struct Lines(Receiver<io::Result<Vec<u8>>>);

impl Lines {
    pub fn start() -> Self {
        let (sender, receiver) = mpsc::sync_channel(LINES_AHEAD);
        std::thread::spawn(move || {
            let mut input = io::stdin().lock();
            loop {
                let mut line = Vec::new();
                let line = match input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                    Ok(0) => return,
                    read => read.map(|_| line),
                };
                if sender.send(line).is_err() {
                    return;
                }
            }
        });
        Self(receiver)
    }

    pub fn next(&self) -> Result<Input> {
        interrupt::check()?;
        match self.0.recv_timeout(interrupt::TICK) {
            Ok(line) => line.map(Input::Line).map_err(|error| format!("cannot read standard input: {error}")),
            Err(RecvTimeoutError::Timeout) => Ok(Input::Idle),
            Err(RecvTimeoutError::Disconnected) => Ok(Input::End),
        }
    }
}

/// Whether the answer is yes.
pub fn ask(question: &str) -> Result<bool> {
    let _ = write!(io::stderr(), "{} [y/N] ", escape_controls(question));
    let lines = Lines::start();
    let answer = loop {
        match lines.next()? {
            Input::Line(line) => break line,
            Input::End => break Vec::new(),
            Input::Idle => {}
        }
    };
    if !io::stdin().is_terminal() {
        note("");
    }
    Ok(matches!(answer.trim_ascii().to_ascii_lowercase().as_slice(), b"y" | b"yes"))
}
