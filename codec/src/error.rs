//! The ways in which a peer's bytes can be wrong.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    FrameType(u8),
    FrameTooLarge {
        size: usize,
        limit: usize,
    },
    FrameEnd,
    Truncated,
    FieldType(u8),
    TooDeep,
    Undecodable,
    /// A frame arrived out of the order method, header, body.
    ContentOrder,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FrameType(kind) => write!(f, "unknown frame type {kind}"),
            Self::FrameTooLarge { size, limit } => write!(f, "a frame of {size} bytes is over the limit of {limit}"),
            Self::FrameEnd => f.write_str("a frame does not end where its length says"),
            Self::Truncated => f.write_str("a frame is shorter than its fields"),
            Self::FieldType(kind) => write!(f, "unknown field type 0x{kind:02x}"),
            Self::TooDeep => f.write_str("tables are nested too deeply"),
            Self::Undecodable => f.write_str("a method cannot be decoded"),
            Self::ContentOrder => f.write_str("a message's frames are out of order, or longer than its header says"),
        }
    }
}

impl std::error::Error for Error {}
