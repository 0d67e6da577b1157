//! A body as its app reads it, out of gzip or deflate.

use std::io::{self, Read};

use damper_codec::{Header, Property};
use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder, GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use serde::Serialize;

/// A small body can unpack to gigabytes.
pub const MAX_UNPACKED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Packing {
    Gzip,
    Zlib,
    Deflate,
}

pub struct Body {
    pub bytes: Vec<u8>,
    pub packing: Option<Packing>,
    /// It unpacks to more than `bytes`.
    pub is_cut: bool,
}

impl Packing {
    /// By its first bytes, since Celery labels zlib as gzip, and many apps label nothing.
    fn of(header: &Header<'_>, stored: &[u8]) -> Option<Self> {
        match stored {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The two bytes of a zlib header are a multiple of 31.
            [0x78, flags, ..] if (0x7800 + u16::from(*flags)) % 31 == 0 => Some(Self::Zlib),
            _ => header.get(Property::ContentEncoding)?.starts_with(b"deflate").then_some(Self::Deflate),
        }
    }

    fn unpack(self, stored: &[u8]) -> io::Result<Vec<u8>> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(stored)),
            Self::Zlib => Box::new(ZlibDecoder::new(stored)),
            Self::Deflate => Box::new(DeflateDecoder::new(stored)),
        };
        read_all(decoder.take(MAX_UNPACKED_BYTES as u64 + 1))
    }

    pub fn pack(self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip => read_all(GzEncoder::new(bytes, Compression::default())),
            Self::Zlib => read_all(ZlibEncoder::new(bytes, Compression::default())),
            Self::Deflate => read_all(DeflateEncoder::new(bytes, Compression::default())),
        }
    }
}

impl Body {
    /// One that cannot be unpacked is taken as it is.
    pub fn read(header: &Header<'_>, stored: Vec<u8>) -> Self {
        let packing = Packing::of(header, &stored);
        let Some(mut bytes) = packing.and_then(|it| it.unpack(&stored).ok()).filter(|it| !it.is_empty()) else {
            return Self { bytes: stored, packing: None, is_cut: false };
        };
        let is_cut = bytes.len() > MAX_UNPACKED_BYTES;
        bytes.truncate(MAX_UNPACKED_BYTES);
        Self { bytes, packing, is_cut }
    }
}

fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_packing_is_seen_through_and_a_lookalike_is_left_alone() {
        let header = Header::default().with(Property::ContentEncoding, Some(b"deflate"));
        for packing in [Packing::Gzip, Packing::Zlib, Packing::Deflate] {
            let body = Body::read(&header, packing.pack(b"order 7").unwrap());
            assert_eq!((&body.bytes[..], body.packing), (&b"order 7"[..], Some(packing)));
        }
        assert_eq!(Body::read(&Header::default(), b"x^2 + y^2".to_vec()).bytes, b"x^2 + y^2");
    }

    #[test]
    fn a_bomb_is_cut() {
        let bomb = Packing::Gzip.pack(&[0; 1 << 20]).unwrap().repeat(1000);
        let body = Body::read(&Header::default(), bomb);
        assert_eq!((body.bytes.len(), body.is_cut), (MAX_UNPACKED_BYTES, true));
    }
}
