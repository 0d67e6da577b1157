//! Standard input and output, each on a thread of its own so that a command can be interrupted while it waits.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver, Sender};

use bytesize::ByteSize;

use crate::actions::caller::Caller;
use crate::actions::error::Result;
use crate::actions::failed::import::Lines;

/// A line may be very long, so few are read ahead.
const LINES_AHEAD: usize = 2;

/// They end with the input, or after the first error.
pub fn stdin_lines(max_line: ByteSize) -> Lines {
    let (sender, receiver) = mpsc::sync_channel(LINES_AHEAD);
    std::thread::spawn(move || {
        while let Some(line) = read_line(&mut io::stdin().lock(), max_line).transpose() {
            let is_last = line.is_err();
            if sender.send(line).is_err() || is_last {
                return;
            }
        }
    });
    receiver
}

/// `None` at the end of the input. Unlike `read_until`, it does not abort the process when memory runs out.
fn read_line(input: &mut impl BufRead, max_line: ByteSize) -> Result<Option<Vec<u8>>> {
    const ADVICE: &str = "An export has one message on each line; check that this file is one";
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') {
        let chunk = match input.fill_buf() {
            Ok([]) => break,
            Ok(chunk) => chunk,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(format!("cannot read standard input: {error}")),
        };
        let length = memchr::memchr(b'\n', chunk).map_or(chunk.len(), |end| end + 1);
        if (line.len() + length) as u64 > max_line.as_u64() {
            return Err(format!("it is longer than {max_line}. {ADVICE}, and if so raise --max-line"));
        }
        line.try_reserve(length).map_err(|_| format!("it is too long for the memory that there is. {ADVICE}"))?;
        line.extend_from_slice(&chunk[..length]);
        input.consume(length);
    }
    Ok(Some(line).filter(|line| !line.is_empty()))
}

/// A stalled reader must not keep a scan from ending well.
pub struct Stdout {
    caller: Caller,
    chunks: Sender<Vec<u8>>,
    /// An error once a write has been abandoned.
    outcomes: Result<Receiver<io::Result<()>>>,
}

impl Stdout {
    pub fn start(caller: Caller) -> Self {
        let (chunks, to_write) = mpsc::channel::<Vec<u8>>();
        let (written, outcomes) = mpsc::channel();
        let write = |chunk: Vec<u8>| io::stdout().write_all(&chunk).and_then(|()| io::stdout().flush());
        std::thread::spawn(move || to_write.into_iter().try_for_each(|chunk| written.send(write(chunk))));
        Self { caller, chunks, outcomes: Ok(outcomes) }
    }
}

impl Write for Stdout {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        let outcomes = self.outcomes.as_ref().map_err(|problem| io::Error::other(problem.clone()))?;
        self.chunks.send(chunk.to_vec()).map_err(io::Error::other)?;
        match self.caller.receive(outcomes, || Ok(())) {
            Ok(Some(written)) => written.map(|()| chunk.len()),
            Ok(None) => Err(io::Error::other(mpsc::RecvError)),
            Err(cancelled) => {
                // The outcome of this chunk may still come, and must not be taken for that of the next.
                self.outcomes = Err(cancelled.clone());
                Err(io::Error::other(cancelled))
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
