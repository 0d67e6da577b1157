//! Standard output, written by a thread of its own. Lines that a slow reader has no room for are dropped and counted.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use damper_host::clock;
use tokio::sync::Notify;

use super::line::Line;

const BACKLOG_BYTES: usize = 4 << 20;
const BATCH_LINES: usize = 512;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Output {
    json: bool,
    lines: mpsc::Sender<String>,
    backlog: Arc<Backlog>,
}

/// What the relay's thread and the writer's both count.
#[derive(Default)]
struct Backlog {
    /// Of the lines that are not written yet.
    bytes: AtomicUsize,
    /// The lines that were dropped since the last note about it.
    dropped: AtomicU64,
    /// Told when lines have been written.
    written: Notify,
}

impl Output {
    pub fn start(json: bool) -> io::Result<Self> {
        let (lines, queued) = mpsc::channel();
        let backlog = Arc::<Backlog>::default();
        let output = Self { json, lines, backlog: backlog.clone() };
        std::thread::Builder::new().name("trace".to_owned()).spawn(move || {
            if let Err(error) = write(&queued, &backlog, json) {
                tracing::warn!(%error, "the trace has stopped, since standard output cannot be written");
            }
            // Nothing more will be written, so no flush must wait for it.
            drop(queued);
            backlog.bytes.store(0, Relaxed);
        })?;
        Ok(output)
    }

    pub fn print(&self, line: &Line) {
        if !self.enqueue(line) {
            self.backlog.dropped.fetch_add(1, Relaxed);
            metrics::counter!("damper_trace_dropped_lines_total").increment(1);
        }
    }

    /// False if the backlog is full, or the writer has stopped.
    fn enqueue(&self, line: &Line) -> bool {
        if self.backlog.bytes.load(Relaxed) >= BACKLOG_BYTES {
            return false;
        }
        let text = line.render(self.json);
        self.backlog.bytes.fetch_add(text.capacity(), Relaxed);
        let is_queued = self.lines.send(text).is_ok();
        if !is_queued {
            self.backlog.bytes.store(0, Relaxed);
        }
        is_queued
    }

    pub async fn flush(&self) {
        let emptied = async {
            loop {
                // It listens before it looks, since the writer is another thread.
                let written = self.backlog.written.notified();
                if self.backlog.bytes.load(Relaxed) == 0 {
                    return;
                }
                written.await;
            }
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, emptied).await;
    }
}

fn write(queued: &mpsc::Receiver<String>, backlog: &Backlog, json: bool) -> io::Result<()> {
    let mut output = BufWriter::new(io::stdout());
    while let Ok(first) = queued.recv() {
        let batch: Vec<_> = [first].into_iter().chain(queued.try_iter()).take(BATCH_LINES).collect();
        batch.iter().try_for_each(|text| output.write_all(text.as_bytes()))?;
        if let count @ 1.. = backlog.dropped.swap(0, Relaxed) {
            let note = format!("{count} lines were dropped, since the output is read too slowly; narrow the trace");
            output.write_all(Line::note(&note, clock::now()).render(json).as_bytes())?;
        }
        output.flush()?;
        // The lines count until they are out, which `flush` relies on.
        backlog.bytes.fetch_sub(batch.iter().map(String::capacity).sum(), Relaxed);
        backlog.written.notify_waiters();
    }
    Ok(())
}
