//! Cuts a byte stream into frames, copying only a frame that straddles two reads.

use crate::frame::PREFIX;
use crate::{Error, Frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// This frame was not taken. It and all after it are kept, and offered again by the next `feed`.
    Pause,
}

/// Owns no memory between whole frames.
#[derive(Debug, Default)]
pub struct Deframer {
    kept: Vec<u8>,
    /// How much of `kept` has been taken. Skipping it spares a copy at each pause.
    taken: usize,
    paused: bool,
}

impl Deframer {
    /// While paused, the caller bounds memory by feeding only empty chunks.
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn feed<E: From<Error>>(
        &mut self,
        mut chunk: &[u8],
        size_limit: usize,
        mut on_frame: impl FnMut(Frame<'_>) -> Result<Flow, E>,
    ) -> Result<(), E> {
        self.paused = false;
        while self.taken < self.kept.len() {
            let rest = &self.kept[self.taken..];
            if let Some(frame) = Frame::parse(rest, size_limit)? {
                if on_frame(frame)? == Flow::Pause {
                    self.paused = true;
                    self.kept.extend_from_slice(chunk);
                    return Ok(());
                }
                self.taken += frame.bytes.len();
            } else if chunk.is_empty() {
                return Ok(());
            } else {
                let missing = Frame::announced(rest, size_limit)?.map_or(PREFIX, |(_, size)| size) - rest.len();
                let (completion, later) = chunk.split_at(missing.min(chunk.len()));
                self.kept.drain(..std::mem::take(&mut self.taken));
                self.kept.extend_from_slice(completion);
                chunk = later;
            }
        }
        while let Some(frame) = Frame::parse(chunk, size_limit)? {
            if on_frame(frame)? == Flow::Pause {
                self.paused = true;
                break;
            }
            chunk = &chunk[frame.bytes.len()..];
        }
        self.kept = chunk.to_vec();
        self.taken = 0;
        Ok(())
    }
}
