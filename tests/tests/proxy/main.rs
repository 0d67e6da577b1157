//! The `damper` binary between real clients and a real broker. One test binary, so that it is linked once.

mod harness;
