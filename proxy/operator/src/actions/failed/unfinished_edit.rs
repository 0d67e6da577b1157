//! Finishes an edit that was cut off, which can leave both the original and the mended message in the queue.
//!
//! ```text
//! set_editing_flag -> publish the mended message -> ack the original -> clear_editing_flag
//!                                                ^ a kill here leaves both
//! ```
//!
//! The flag is two exchanges with no bindings. One says that the queue is being edited, and the other which message.
//! The mended message names its original in a header. While the flag is set, a look leaves the original out, and no
//! sidecar replays from the queue. The next action that changes the queue removes the original.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::types::FieldTable;
use damper_broker::amqp::calls::{declare_exchange, delete_exchange};
use damper_broker::queue::QueueKind;
use damper_broker::stored::{Names, REPLACES, edit_mark_of, lock_of};

use crate::actions::caller::Update;
use crate::actions::client::Client;
use crate::actions::error::Result;
use crate::actions::job::Job;
use crate::actions::message::parked::Parked;
use crate::actions::receipts::Recorder;
use crate::actions::scan::{Purpose, Scan, Source, Unacked, may_hide};
use crate::actions::text::messages;

/// A classic queue reports its unacked messages every 5 s.
const STATISTICS_DELAY: Duration = Duration::from_secs(6);

/// The identities of the originals.
pub type Originals = BTreeSet<u64>;

/// Whether the queue may hold both an original and its mended message. Where the login may not ask, only a look goes on.
pub fn has_editing_flag(client: &mut Client, Source { job, queue, purpose, .. }: Source<'_>) -> Result<bool> {
    match client.has_exchange(&edit_mark_of(queue)) {
        Err(problem) if !client.has_failed() && (purpose == Purpose::Look || job.force) => {
            job.note(format!("warning: an edit that was cut off would go unnoticed: {problem}"));
            Ok(false)
        }
        answer => answer,
    }
}

/// Returns false if the login may not declare the exchanges.
pub fn set_editing_flag(client: &mut Client, queue: &str, original: u64) -> Result<bool> {
    for name in [flag_of_original(queue, original), edit_mark_of(queue)] {
        if client.attempt(&declare_exchange(&name, "fanout", FieldTable::default()))?.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A login that may not delete the exchanges leaves that to the next action.
pub fn clear_editing_flag(client: &mut Client, queue: &str, originals: impl IntoIterator<Item = u64>) -> Result {
    let flags = originals.into_iter().map(|original| flag_of_original(queue, original));
    for name in flags.chain([edit_mark_of(queue)]) {
        let _refused = client.attempt(&delete_exchange(&name, false))?;
    }
    Ok(())
}

/// The originals whose edit was cut off after the mended message had reached the failed queue.
pub fn find_originals(job: &Job, names: &Names) -> Result<Originals> {
    search(job, names).map(|found| found.originals)
}

struct Search {
    originals: Originals,
    /// How many messages the queue showed.
    seen: u64,
}

fn search(job: &Job, names: &Names) -> Result<Search> {
    Scan::run(Source { job, names, queue: &names.failed, purpose: Purpose::Look }, |scan| {
        let mut originals = Originals::new();
        while let Some(unacked) = scan.next(u64::MAX)? {
            originals.extend(original_of(&unacked));
            scan.keep(unacked);
        }
        // The original of an edit that did finish may have been imported again on purpose.
        let mut unfinished = Originals::new();
        for original in originals {
            if scan.client().has_exchange(&flag_of_original(&names.failed, original))? {
                unfinished.insert(original);
            }
        }
        Ok(Search { originals: unfinished, seen: scan.count().seen })
    })
}

/// Removes the original of any edit that was cut off, and then the flag. It is an error if either of its messages
/// may be hidden, because whichever an action moved now, the other would follow later.
pub fn finish_any_edit(job: &Job, names: &Names) -> Result {
    let mut client = Client::connect(&job.broker)?;
    if !has_editing_flag(&mut client, Source { job, names, queue: &names.failed, purpose: Purpose::Remove })? {
        return Ok(());
    }
    let Search { originals, seen } = search(job, names)?;
    let removed = if originals.is_empty() { 0 } else { remove(job, names, &originals)? };
    // One edit at most is unfinished. If both its messages were found, nothing else can matter.
    if removed == 0
        && let Some(why) = why_some_may_be_hidden(&mut client, job, &names.failed, seen)?
    {
        return Err(format!(
            "an edit in '{}' was cut off, and its original or its mended message may be hidden, so the queue stays as \
             it is: {why}",
            names.failed
        ));
    }
    clear_editing_flag(&mut client, &names.failed, originals)
}

/// `None` if the queue has no more than the `seen` messages that a scan has just handed back.
fn why_some_may_be_hidden(client: &mut Client, job: &Job, queue: &str, seen: u64) -> Result<Option<String>> {
    if client.queue_kind(&job.broker, queue)? != Ok(QueueKind::Quorum)
        && let Some(why) = why_some_may_be_unacked(client, job, queue)?
    {
        return Ok(Some(why));
    }
    let depth = client.depth(queue)?.unwrap_or_default();
    if depth.consumers > 0 {
        return Ok(Some("another client is reading it; run this again once that has finished".to_owned()));
    }
    if depth.ready != seen {
        return Ok(Some("messages came or went meanwhile; run this again".to_owned()));
    }
    if job.force {
        return Ok(None);
    }
    Ok(may_hide(client, &job.broker, queue)?.map(|why| format!("{why}. If it hides nothing now, add --force")))
}

/// A classic queue does not count a client that holds messages from `basic.get` as a consumer.
fn why_some_may_be_unacked(client: &Client, job: &Job, queue: &str) -> Result<Option<String>> {
    let management = &job.broker.management;
    if management.reach(&client.cluster_name).is_ok() {
        job.note(format!("An edit was cut off. Waiting for '{queue}' to report whether a client holds any message."));
        job.caller.sleep(STATISTICS_DELAY)?;
    }
    Ok(match management.unacked(&client.cluster_name, queue) {
        Ok(Some(0)) => None,
        Ok(Some(count)) => Some(format!("a client holds {} unacked; run this again after it", messages(count))),
        Ok(None) | Err(_) if job.force => None,
        Ok(None) | Err(_) => Some(
            "the management API does not say whether a client holds any unacked. If none does, add --force".to_owned(),
        ),
    })
}

/// Returns how many it found.
fn remove(job: &Job, names: &Names, originals: &Originals) -> Result<u64> {
    let mut recorder = Recorder::new(job, "edit", "the original of an edit that was cut off");
    let mut count = 0;
    let outcome = Scan::run(Source { job, names, queue: &names.failed, purpose: Purpose::Remove }, |scan| {
        while let Some(unacked) = scan.next(u64::MAX)? {
            let parked = Parked::read(&unacked.message, b"");
            if !originals.contains(&parked.identity()) {
                scan.keep(unacked);
                continue;
            }
            job.note(
                "warning: an earlier edit was cut off. The original is now removed, and the mended message stays.",
            );
            scan.remove(&unacked);
            recorder.add(parked.id());
            job.caller.tell(Update::Removed(parked.identity()));
            count += 1;
        }
        Ok(())
    });
    recorder.finish(count, &outcome);
    outcome.map(|()| count)
}

fn flag_of_original(queue: &str, identity: u64) -> String {
    format!("{}-{identity:016x}", lock_of(queue))
}

fn original_of(unacked: &Unacked) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(unacked.message.header().headers().text(REPLACES)?).ok()?, 16).ok()
}
