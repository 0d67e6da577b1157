//! Bytes that wait for a socket.

use std::cell::RefCell;

const MAX_SPARES: usize = 4;
const MAX_SPARE_BYTES: usize = 1 << 20;

thread_local! {
    /// Buffers pass from one connection to the next, so that an idle one owns none and a busy one allocates none.
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    /// For appending whole frames.
    #[inline]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        &mut self.bytes
    }

    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn advance(&mut self, count: usize) {
        self.sent += count;
        // A stuck connection must not pin a large buffer for a few bytes.
        if self.unsent().len() >= self.bytes.capacity().div_ceil(4) {
            return;
        }
        let unsent = self.unsent().to_vec();
        let mut spare = std::mem::replace(&mut self.bytes, unsent);
        self.sent = 0;
        spare.clear();
        SPARES.with_borrow_mut(|spares| {
            if spares.len() < MAX_SPARES && spare.capacity() <= MAX_SPARE_BYTES {
                spares.push(spare);
            }
        });
    }
}
