//! Whether the broker confirms the copies on one route.
//!
//! ```text
//!             a copy is overdue           the trial is overdue too
//! Answering ────────────────────▶ Silent ──────────────────────────▶ Dead
//!                                   ▲                                  │
//!                                   └────────────── 10 s ──────────────┘
//! ```
//!
//! Any confirm on the route makes it `Answering` again. A silent route takes one copy at a time, the trial. A dead route
//! takes none.

use std::time::Duration;

use damper_policy::Time;

use crate::mover::request::LONGEST_COPY;

/// Long enough for a quorum queue to elect a leader, before another message risks a duplicate.
const DEAD_FOR: Duration = Duration::from_secs(10);
/// By then every copy of that silence has been given up, and its channel replaced.
const SILENCE_IS_FORGOTTEN_AFTER: Duration = LONGEST_COPY.saturating_add(Duration::from_secs(60));

#[derive(Clone, Copy, Default)]
pub enum RouteHealth {
    #[default]
    Answering,
    /// `since` is when a copy last became overdue.
    Silent {
        since: Time,
    },
    Dead {
        since: Time,
        until: Time,
    },
}

impl RouteHealth {
    pub fn is_answering(self) -> bool {
        matches!(self, Self::Answering)
    }

    pub fn is_dead(self) -> bool {
        matches!(self, Self::Dead { .. })
    }

    #[must_use]
    pub fn after_overdue_copy(self, is_trial: bool, now: Time) -> Self {
        match self {
            _ if is_trial => Self::Dead { since: now, until: now + DEAD_FOR },
            Self::Dead { until, .. } => Self::Dead { since: now, until },
            Self::Answering | Self::Silent { .. } => Self::Silent { since: now },
        }
    }

    /// What the passing of time has made of it.
    #[must_use]
    pub fn at(self, now: Time) -> Self {
        match self {
            Self::Silent { since } | Self::Dead { since, .. } if now - since >= SILENCE_IS_FORGOTTEN_AFTER => {
                Self::Answering
            }
            Self::Dead { since, until } if now >= until => Self::Silent { since },
            unchanged => unchanged,
        }
    }

    /// The fault may have been the old channel's, so the new one gets a trial at once.
    #[must_use]
    pub fn on_new_channel(self) -> Self {
        match self {
            Self::Dead { since, .. } => Self::Silent { since },
            unchanged => unchanged,
        }
    }
}
