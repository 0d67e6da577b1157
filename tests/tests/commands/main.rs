//! The operator's commands against a real broker.

mod actions;
mod delayed_retry;
mod editing;
mod foreign;
mod full_queues;
mod incident;
mod limits;
mod looking;
mod many_queues;
mod other_brokers;
mod out_of_reach;
mod owners;
mod passive_declares;
mod policies;
mod preflight;
mod queues;
mod receipts;
mod released;
mod replay;
mod retry_now;
mod rollout;
mod scene;
mod searching;
mod stand_in;
mod transfer;
mod without_metrics;
