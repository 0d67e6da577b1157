//! The counts that `list`, `replay` and `purge` print.

use damper_host::clock;
use damper_host::terminal::{age, note, say, table};

use crate::actions::failed::queue::FailedQueue;
use crate::actions::failed::summary::{Others, Summary, UNKNOWN};
use crate::actions::text::messages;

pub fn print(lead: &str, failed: &FailedQueue, Summary { count, groups, others }: Summary) {
    say(format!("{lead}{}.", describe(failed, count)));
    let now = clock::now();
    let heading = [
        "COUNT",
        "REASON",
        "DIAGNOSIS",
        "OLDEST",
        "NEWEST",
        "QUEUE",
        "ROUTING KEY",
        if failed.is_foreign() { "EXCEPTION" } else { "CONSUMER" },
    ];
    let rows = groups.into_iter().map(|(key, group)| {
        let [oldest, newest] = [group.oldest, group.newest]
            .map(|time| time.map_or(UNKNOWN.to_owned(), |time| age((now - time).as_secs())));
        let [reason, diagnosis] = [key.reason, key.diagnosis].map(str::to_owned);
        let last = if failed.is_foreign() { key.exception } else { key.consumer };
        [group.count.to_string(), reason, diagnosis, oldest, newest, key.queue, key.routing_key, last]
    });
    let rows = (count > 0).then(|| heading.map(str::to_owned)).into_iter().chain(rows);
    if failed.whole {
        table(rows);
    } else {
        table(rows.map(|[count, reason, diagnosis, oldest, newest, _queue, routing_key, consumer]| {
            [count, reason, diagnosis, oldest, newest, routing_key, consumer]
        }));
    }
    remark(failed, others).into_iter().for_each(say);
}

/// For a command that publishes dead letters again. Nothing on a message shows whether it came over AMQP 1.0.
pub fn note_protocol(failed: &FailedQueue) {
    if failed.is_foreign() {
        note(
            "Messages are published again over AMQP 0-9-1. One that came over AMQP 1.0 loses its subject, to, expiry time \
             and footer, and its ids and numbers may change their type.",
        );
    }
}

/// Such as "3 messages of 'orders' in 'orders.failed'".
pub fn describe(failed: &FailedQueue, count: u64) -> String {
    let owner = if failed.whole { String::new() } else { format!(" of '{}'", failed.job.queue) };
    format!("{}{owner} in '{}'", messages(count), failed.names.failed)
}

pub fn remark(failed: &FailedQueue, Others { count, complete }: Others) -> Option<String> {
    let holds =
        format!("'{}' also holds {}{}", failed.names.failed, if complete { "" } else { "at least " }, messages(count));
    let whose = if failed.is_foreign() { "of no known queue" } else { "not parked by damper" };
    (count > 0).then(|| format!("{holds} of other queues or {whose}; list --all shows them."))
}
