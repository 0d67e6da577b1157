//! Standard output, written by a thread of its own. Lines that a slow reader has no room for are dropped and counted.

use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use damper_engine::shared::{Lease, Pool};
use damper_host::clock;
use tokio::sync::Notify;

use super::line::Line;

const BACKLOG_BYTES: u64 = 4 << 20;
const BATCH_LINES: usize = 512;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Output {
    json: bool,
    lines: mpsc::Sender<(String, Lease)>,
    backlog: Arc<Pool>,
    /// Since the last note about it.
    dropped: Arc<AtomicU64>,
    /// Told when lines have left the backlog.
    written: Arc<Notify>,
}

impl Output {
    pub fn start(json: bool) -> io::Result<Self> {
        let (lines, queued) = mpsc::channel();
        let dropped = Arc::<AtomicU64>::default();
        let written = Arc::<Notify>::default();
        let backlog = Pool::new(BACKLOG_BYTES);
        let output = Self { json, lines, backlog, dropped: dropped.clone(), written: written.clone() };
        std::thread::Builder::new().name("trace".to_owned()).spawn(move || {
            if let Err(error) = write(&queued, &dropped, &written, json) {
                tracing::warn!(%error, "the trace has stopped, since standard output cannot be written");
            }
        })?;
        Ok(output)
    }

    pub fn print(&self, line: &Line) {
        let is_queued = !self.backlog.is_spent() && {
            let text = line.render(self.json);
            let lease = self.backlog.lease(text.capacity() as u64);
            self.lines.send((text, lease)).is_ok()
        };
        if !is_queued {
            self.dropped.fetch_add(1, Relaxed);
            metrics::counter!("damper_trace_dropped_lines_total").increment(1);
        }
    }

    pub async fn flush(&self) {
        let emptied = async {
            // It listens before it looks, since the writer is another thread.
            while let (written, 1..) = (self.written.notified(), self.backlog.used()) {
                written.await;
            }
        };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, emptied).await;
    }
}

fn write(
    queued: &mpsc::Receiver<(String, Lease)>,
    dropped: &AtomicU64,
    written: &Notify,
    json: bool,
) -> io::Result<()> {
    let mut output = BufWriter::new(io::stdout());
    while let Ok(first) = queued.recv() {
        // The leases are held until their lines are out, which `flush` relies on.
        let batch: Vec<_> = [first].into_iter().chain(queued.try_iter()).take(BATCH_LINES).collect();
        batch.iter().try_for_each(|(text, _)| output.write_all(text.as_bytes()))?;
        if let count @ 1.. = dropped.swap(0, Relaxed) {
            let note = format!("{count} lines were dropped, since the output is read too slowly; narrow the trace");
            output.write_all(Line::note(&note, clock::now()).render(json).as_bytes())?;
        }
        output.flush()?;
        drop(batch);
        written.notify_waiters();
    }
    Ok(())
}
