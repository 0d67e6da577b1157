//! `retry`: all that waits is due now.
//!
//! Sidecars hold what waits, so they are told: by the news, and by an exchange that those without news poll for.
//! With no sidecar to tell, the due times in the wait queue are rewritten.

use std::time::Instant;

use amq_protocol::types::FieldTable;
use damper_broker::amqp::calls;
use damper_broker::stored::{Envelope, NEWS_EXCHANGE, NEWS_PREFIX, Names, Notice, Route};
use damper_host::clock;
use damper_policy::RETRY_SIGNAL_LASTS;

use super::caller::TICK;
use super::client::{CONTROL, Client, Event, Publisher};
use super::error::Result;
use super::job::Job;
use super::message::parked::Parked;
use super::pause::put_in_use;
use super::receipts::Recorder;
use super::scan::{Purpose, Scan, Source, Unacked};
use super::text::{messages, shell_word};

#[derive(Default)]
pub struct Hurried {
    /// Without those in sidecars that did not answer.
    count: u64,
    answers: u64,
    /// Consumers of the wait queue that did not answer.
    silent: u64,
    is_paused: bool,
}

impl Hurried {
    pub fn sentences(&self, queue: &str) -> Vec<String> {
        let Self { count, answers, silent, is_paused } = *self;
        let mut sentences = vec![match (count, silent) {
            (0, 0) => format!("No message of '{queue}' is known to wait. For parked ones, use a replay."),
            (_, 0) if answers == 0 => {
                format!("Made {} of '{queue}' due. They go back once a sidecar's app consumes it.", messages(count))
            }
            (_, 0) => format!("Made {} of '{queue}' due now. They go back under the retry rate.", messages(count)),
            _ => format!("Told the sidecars of '{queue}' to retry all that waits. It goes back under the retry rate."),
        }];
        sentences.extend((silent > 0).then(|| {
            format!(
                "{silent} of {} sidecars did not answer. One without the news still retries if its login may configure \
                 '{queue}.damper-retry'. Damper 0.1 does not.",
                silent + answers
            )
        }));
        sentences.extend(
            is_paused.then(|| format!("Retries are paused, so none goes until: damper resume {}", shell_word(queue))),
        );
        sentences
    }
}

pub fn retry(job: &Job) -> Result<Hurried> {
    let (names, mut client) = (job.names()?, Client::connect(&job.broker)?);
    job.require_queue(&mut client)?;
    let mut hurried = Hurried { is_paused: client.has_exchange(&names.pause)?, ..Hurried::default() };
    let wait = client.sure_depth(&job.broker, &names.wait)?.unwrap_or_default();
    let mut recorder = Recorder::new(job, "retry", "");
    let outcome = if wait.consumers == 0 && wait.ready > 0 {
        let source = Source { job, names: &names, queue: &names.wait, purpose: Purpose::Remove };
        Scan::run(source, |scan| rewrite(scan, &mut client, source, &mut recorder, &mut hurried.count))
    } else {
        (hurried.count, hurried.silent) = (wait.ready, wait.consumers);
        tell_sidecars(client, job, &names, &mut hurried)
    };
    recorder.finish(hurried.count, &outcome);
    outcome.map(|()| hurried)
}

fn tell_sidecars(mut client: Client, job: &Job, names: &Names, hurried: &mut Hurried) -> Result {
    let (signalled, sent) = (raise_signal(&mut client, &names.retry_signal()), send_news(job));
    let start = Instant::now();
    let mut listener = match (sent, signalled) {
        (Ok(listener), _) => listener,
        (Err(problem), Ok(())) => {
            job.note(format!("warning: the sidecars that hear the news were not told: {problem}"));
            return job.caller.sleep(RETRY_SIGNAL_LASTS).and(Err("not every sidecar was told".to_owned()));
        }
        (Err(problem), Err(_)) => return Err(problem),
    };
    while start.elapsed() < RETRY_SIGNAL_LASTS && job.caller.check_cancelled().is_ok() {
        if let Some(Event::Delivery(message)) = listener.event(TICK)?
            && let Some((answer @ (Notice::Retrying(count) | Notice::Holding(count)), queue)) = Notice::read(&message)
            && queue == job.queue
        {
            (hurried.count, hurried.answers) = (hurried.count.saturating_add(count), hurried.answers + 1);
            hurried.silent = hurried.silent.saturating_sub((answer == Notice::Retrying(count)).into());
        }
    }
    Ok(())
}

/// It lasts as long as the connection, so a kill leaves nothing behind.
fn raise_signal(client: &mut Client, name: &str) -> Result {
    client.call(&calls::declare_exclusive_queue(name))?;
    put_in_use(client, name, &calls::declare_temporary_fanout(name), &calls::bind(name, name, FieldTable::default()))
}

/// Returns the connection on which the answers come.
fn send_news(job: &Job) -> Result<Client> {
    let mut client = Client::connect(&job.broker)?;
    let name = format!("{NEWS_PREFIX}{:016x}", getrandom::u64().map_err(|error| error.to_string())?);
    client.call(&calls::declare_exclusive_queue(&name))?;
    client.call(&calls::declare_temporary_fanout(NEWS_EXCHANGE))?;
    client.call(&calls::bind(&name, NEWS_EXCHANGE, FieldTable::default()))?;
    // An order that was sent into an alarm would arrive long after this has given up.
    client.probe(NEWS_EXCHANGE, None)?.map_or(Ok(()), Err)?;
    client.call(&calls::consume_without_acks(&name))?;
    Notice::Retry.write(client.out(), CONTROL, &job.queue);
    Ok(client)
}

fn rewrite(
    scan: &mut Scan<'_>,
    client: &mut Client,
    source: Source<'_>,
    recorder: &mut Recorder<'_>,
    count: &mut u64,
) -> Result {
    let Source { job, names, .. } = source;
    client.call(&names.declare_exchange())?;
    client.call(&names.bind(Route::Wait))?;
    let (mut publisher, user) = (Publisher::open(&job.broker, &names.exchange, &names.wait)?, job.broker.login.user());
    let mut confirm = |scan: &mut Scan<'_>, publisher: &mut Publisher<Unacked>| {
        let confirms = publisher.confirm();
        confirms.accepted.iter().for_each(|it| recorder.add(Parked::read(&it.message, user).id()));
        scan.settle(confirms, count)
    };
    let sent = (|| {
        while let Some(unacked) = scan.next(u64::MAX)? {
            let (header, now) = (unacked.message.header(), clock::now());
            let Some(envelope) =
                Envelope::read(&header, user).map(|it| Envelope { due_at: now, is_hurried: true, ..it })
            else {
                scan.keep(unacked);
                continue;
            };
            let write =
                |copy: damper_codec::Header<'_>| publisher.write(&envelope.routing_key, copy, unacked.message.body());
            if let Err(problem) = envelope.seal(header, Route::Wait, names, user, now, write) {
                scan.keep(unacked);
                return Err(problem);
            }
            if publisher.track(unacked) {
                confirm(scan, &mut publisher)?;
            }
        }
        Ok(())
    })();
    confirm(scan, &mut publisher).and(sent)
}
