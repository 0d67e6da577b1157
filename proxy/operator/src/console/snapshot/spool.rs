//! Messages in a file that has no name, and so goes with the console, however that ends.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use damper_codec::{Assembler, Frame, Message};

use crate::actions::error::Result;

#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    len: u64,
}

impl Spool {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Returns where it is.
    pub fn push(&mut self, message: &Message) -> Result<u64> {
        let (offset, frames) = (self.len, message.frames());
        let record = [&(frames.len() as u64).to_be_bytes(), frames].concat();
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok);
        let written = file.and_then(|file| self.file.insert(file).write_all_at(&record, offset));
        written.map_err(|error| format!("cannot keep the messages in a temporary file ({error}); set TMPDIR"))?;
        self.len += record.len() as u64;
        Ok(offset)
    }

    pub fn read(&self, offset: u64) -> Result<Message> {
        let read = || {
            let (file, mut length) = (self.file.as_ref().ok_or(io::ErrorKind::NotFound)?, [0; 8]);
            file.read_exact_at(&mut length, offset)?;
            let (mut frames, mut assembler) = (vec![0; u64::from_be_bytes(length) as usize], Assembler::default());
            file.read_exact_at(&mut frames, offset + length.len() as u64)?;
            Frame::all(&frames).find_map(|frame| assembler.push(frame).ok()?).ok_or(io::ErrorKind::InvalidData.into())
        };
        read().map_err(|error: io::Error| format!("cannot read a temporary file back: {error}"))
    }
}
