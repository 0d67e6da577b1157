//! `pause` and `resume`. A queue is paused while its pause exchange exists and is bound to itself.

use amq_protocol::protocol::{AMQPClass, exchange};
use amq_protocol::types::FieldTable;
use damper_broker::amqp::calls;
use damper_broker::amqp::refusal::NOT_FOUND;
use damper_broker::stored::Names;
use damper_codec::put::short_string;

use super::client::Client;
use super::error::Result;
use super::job::Job;
use super::receipts::Recorder;

/// Sidecars delete the exchange whenever it is unbound, which can happen between the declare and the bind.
const MAX_TRIES: u32 = 50;

/// Returns whether it was paused already.
pub fn pause(job: &Job) -> Result<bool> {
    let names = job.names()?;
    let mut client = Client::connect(&job.broker)?;
    job.require_queue(&mut client)?;
    let already = client.has_exchange(&names.pause)?;
    declare_pause(&mut client, &names.pause)?;
    client.send_news(&job.queue);
    Recorder::new(job, "pause", "").finish(0, &Ok(()));
    Ok(already)
}

fn declare_pause(client: &mut Client, name: &str) -> Result {
    let bind = exchange::Bind { destination: short_string(name), source: short_string(name), ..Default::default() };
    let bind = AMQPClass::Exchange(exchange::AMQPMethod::Bind(bind));
    // A sidecar polls by deleting the exchange if it is unused, which may strike between the declare and the binding.
    for _ in 0..MAX_TRIES {
        client.call(&calls::declare_exchange(name, "fanout", FieldTable::default()))?;
        match client.attempt(&bind)? {
            Ok(_) => return Ok(()),
            Err(refusal) if refusal.code == NOT_FOUND => {}
            Err(refusal) => {
                let _ = client.attempt(&calls::delete_exchange(name, true));
                return Err(refusal.into());
            }
        }
    }
    Err(format!("'{name}' was deleted {MAX_TRIES} times before it could be bound; run this again"))
}

/// Returns whether there was a pause.
pub fn resume(job: &Job) -> Result<bool> {
    let mut client = Client::connect(&job.broker)?;
    let was_paused = lift(&mut client, &job.names()?)?;
    if !was_paused {
        job.require_queue(&mut client)?;
    }
    Recorder::new(job, "resume", "").finish(0, &Ok(()));
    Ok(was_paused)
}

pub(super) fn lift(client: &mut Client, names: &Names) -> Result<bool> {
    let paused = client.has_exchange(&names.pause)?;
    if paused {
        client.call(&calls::delete_exchange(&names.pause, false))?;
    }
    Ok(paused)
}
