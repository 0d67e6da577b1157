//! Settings small enough for a short script to reach their limits.

use std::time::Duration;

use arbitrary::Arbitrary;
use damper_policy::{Mode, Unconfirmed};

use crate::pick;

#[derive(Arbitrary, Debug)]
pub struct Settings {
    mode: u8,
    max_attempts: u8,
    backoff: u8,
    body_memory: u8,
    buffer: u8,
    never_sheds: bool,
    blocks: bool,
    auto_replay: bool,
    pub heartbeats: bool,
    pub hangs_when_blocked: bool,
    /// How much of the handshake, the channels and the first consumer the client does before the script starts.
    pub head_start: u8,
}

impl Settings {
    pub fn config(&self) -> damper_engine::Settings {
        let mut config = damper_engine::Settings::default();
        let rules = &mut config.rules.defaults;
        rules.retry.mode = pick(&[Mode::Wait, Mode::Hold, Mode::Wait, Mode::Observe, Mode::Off], self.mode);
        rules.retry.max_attempts = pick(&[2, 1, 3, u32::MAX], self.max_attempts);
        rules.retry.backoff = Duration::from_millis(pick(&[10, 0, 1_000, 200_000], self.backoff));
        rules.failed.auto_replay = self.auto_replay;
        config.observe = rules.retry.mode == Mode::Observe && self.auto_replay;
        config.body_memory_bytes = pick(&[32 << 20, 20_000, 1_000, 1], self.body_memory);
        config.shed.buffer_bytes = pick(&[16 << 20, 20_000, 100], self.buffer);
        config.shed.after = config.shed.after.filter(|_| !self.never_sheds);
        config.shed.unconfirmed = if self.blocks { Unconfirmed::Block } else { Unconfirmed::Close };
        config
    }
}
