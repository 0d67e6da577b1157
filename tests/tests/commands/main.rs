//! The operator's commands against a real broker.

mod incident;
mod looking;
mod preflight;
mod replay;
mod rollout;
mod scene;
mod transfer;
