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
        self.append(message.frames())
            .map_err(|error| format!("cannot keep the messages in a temporary file ({error}); set TMPDIR"))
    }

    pub fn read(&self, offset: u64) -> Result<Message> {
        self.read_record(offset).map_err(|error| format!("cannot read a temporary file back: {error}"))
    }

    /// A record is the length of the frames, in eight bytes, and then the frames.
    fn append(&mut self, frames: &[u8]) -> io::Result<u64> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let offset = self.len;
        let record = [&(frames.len() as u64).to_be_bytes(), frames].concat();
        file.write_all_at(&record, offset)?;
        self.len += record.len() as u64;
        Ok(offset)
    }

    fn read_record(&self, offset: u64) -> io::Result<Message> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let mut length = [0; 8];
        file.read_exact_at(&mut length, offset)?;
        let mut frames = vec![0; u64::from_be_bytes(length) as usize];
        file.read_exact_at(&mut frames, offset + length.len() as u64)?;
        let mut assembler = Assembler::default();
        for frame in Frame::all(&frames) {
            if let Ok(Some(message)) = assembler.push(frame) {
                return Ok(message);
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }
}
