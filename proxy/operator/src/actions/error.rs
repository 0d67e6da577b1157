//! How an action fails.

/// The error is a sentence for the operator.
pub type Result<T = (), E = String> = std::result::Result<T, E>;
