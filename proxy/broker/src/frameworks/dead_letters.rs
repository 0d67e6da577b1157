//! Where a message came from, and why, if the broker or a framework gave up on it.

use damper_codec::{Table, Value};
use damper_policy::Time;
use percent_encoding::percent_decode_str;

use super::facts::wall_time;
use super::table::{ErrorQueue, FRAMEWORKS, Source};
use crate::stored::deaths;

const BROKERS_REASONS: [&str; 4] = ["rejected", "expired", "maxlen", "delivery_limit"];
const BROKERS_HEADERS: [&str; 2] = ["x-first-death-", "x-last-death-"];
/// Where MassTransit and Dramatiq put a queue's failures.
pub const ERROR_QUEUE_ENDINGS: [&str; 2] = ["_error", ".XQ"];
/// Where NServiceBus and Rebus put those of all queues.
pub const SHARED_ERROR_QUEUE: &str = "error";
const USUAL_WORDS: [&str; 8] = ["error", "errors", "xq", "dlq", "dead", "deadletter", "deadletters", "parkinglot"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct DeadLetter {
    /// The broker's reason, or the framework's name.
    pub reason: &'static str,
    /// Spring names none.
    pub queue: Option<String>,
    /// The exchange and routing key with which it reached that queue.
    pub address: Option<[Vec<u8>; 2]>,
    pub exception: Option<String>,
    pub at: Option<Time>,
    pub count: Option<u64>,
}

impl DeadLetter {
    /// `holder` is the queue that it is in.
    pub fn read(headers: Table<'_>, holder: &str) -> Option<Self> {
        let by_framework = FRAMEWORKS.iter().find_map(|row| row.error_queue.as_ref()?.read(row.name, headers));
        by_framework.or_else(|| Self::by_broker(headers, holder))
    }

    /// An expiry may be only the delay between two tries, so any other death names the source better.
    fn by_broker(headers: Table<'_>, holder: &str) -> Option<Self> {
        let entries = deaths::entries(headers.get(deaths::HEADER));
        let elsewhere = entries.filter(|entry| entry.text("queue").is_some_and(|queue| queue != holder.as_bytes()));
        let entry = elsewhere.min_by_key(|entry| entry.text("reason") == Some(b"expired"))?;
        let key = entry.get("routing-keys").and_then(Value::array).and_then(|keys| keys.values().next()?.text());
        Some(Self {
            reason: BROKERS_REASONS.into_iter().find(|it| entry.text("reason") == Some(it.as_bytes())).unwrap_or("-"),
            queue: text(entry, "queue"),
            address: address(entry.text("exchange"), key),
            exception: None,
            at: entry.unsigned("time").map(|seconds| Time::from_millis(seconds.saturating_mul(1000))),
            count: entry.unsigned("count"),
        })
    }

    pub fn reasons() -> impl Iterator<Item = &'static str> {
        BROKERS_REASONS.into_iter().chain(FRAMEWORKS.iter().filter(|row| row.error_queue.is_some()).map(|row| row.name))
    }
}

impl ErrorQueue {
    fn read(&self, reason: &'static str, headers: Table<'_>) -> Option<DeadLetter> {
        let (queue, address) = match self.source {
            Source::Name(key) => (text(headers, key)?.split('@').next().map(str::to_owned), None),
            Source::Uri(key) => {
                let uri = text(headers, key)?;
                let name = uri.split('?').next()?.trim_start_matches("queue:").rsplit('/').next()?;
                (Some(percent_decode_str(name).decode_utf8_lossy().into_owned()), None)
            }
            Source::Address([exchange, key]) => (None, Some(address(headers.text(exchange), headers.text(key))?)),
        };
        let exception: Vec<_> = self.exception.iter().filter_map(|key| text(headers, key)).collect();
        let at = self.failed_at.and_then(|key| time_of_failure(&text(headers, key)?));
        let exception = (!exception.is_empty()).then(|| exception.join(": "));
        Some(DeadLetter { reason, queue, address, exception, at, count: None })
    }
}

fn time_of_failure(text: &str) -> Option<Time> {
    if let Some(time) = wall_time(text.as_bytes()) {
        return Some(time);
    }
    // NServiceBus writes `2026-01-15 08:00:00:123456 Z`.
    let to_the_second = text.get(.."YYYY-MM-DD hh:mm:ss".len())?;
    wall_time(to_the_second.replace(' ', "T").as_bytes())
}

/// Whether a header would make the broker or a framework take a replayed message for one that has failed.
pub fn tells_of_a_failure(key: &[u8]) -> bool {
    let frameworks = FRAMEWORKS.iter().flat_map(|row| &row.error_queue).flat_map(|it| it.of_the_failure);
    key == deaths::HEADER.as_bytes()
        || frameworks.chain(&BROKERS_HEADERS).any(|start| key.starts_with(start.as_bytes()))
}

/// Such as `orders.dlq` or `error`.
pub fn is_named_like_an_error_queue(queue: &str) -> bool {
    let name = queue.to_ascii_lowercase().replace("parking-lot", "parkinglot");
    name.split(|it: char| !it.is_ascii_alphanumeric()).any(|word| USUAL_WORDS.contains(&word))
}

fn text(table: Table<'_>, key: &str) -> Option<String> {
    table.text(key).map(|text| String::from_utf8_lossy(text).into_owned())
}

/// One that AMQP could not carry is a forgery.
fn address(exchange: Option<&[u8]>, key: Option<&[u8]>) -> Option<[Vec<u8>; 2]> {
    Some([exchange?, key?].map(Vec::from)).filter(|parts| parts.iter().all(|part| part.len() <= u8::MAX.into()))
}

#[cfg(test)]
mod tests {
    use damper_codec::TableBuilder;

    use super::*;

    #[test]
    fn each_framework_names_its_source_and_exception_in_headers_that_a_replay_removes() {
        let read = |fields: &[(&str, &str)]| {
            let mut headers = TableBuilder::default();
            fields.iter().for_each(|(key, text)| _ = headers.text(key, text));
            assert!(fields.iter().all(|(key, _)| tells_of_a_failure(key.as_bytes())), "{fields:?}");
            let letter = DeadLetter::read(headers.table(), "error").unwrap();
            (letter.queue, letter.exception.unwrap(), letter.at.map(Time::as_millis))
        };
        let source = || Some("a b".to_owned());
        let at = Some(1_800_000_000_000);
        let masstransit = [
            ("MT-Fault-InputAddress", "rabbitmq://host/shop/a%20b?bind=true"),
            ("MT-Fault-ExceptionType", "Timeout"),
            ("MT-Fault-Message", "late"),
            ("MT-Fault-Timestamp", "2027-01-15T08:00:00.1234567Z"),
        ];
        assert_eq!(read(&masstransit), (source(), "Timeout: late".into(), at));
        let nservicebus = [
            ("NServiceBus.FailedQ", "a b"),
            ("NServiceBus.ExceptionInfo.Message", "late"),
            ("NServiceBus.TimeOfFailure", "2027-01-15 08:00:00:123456 Z"),
        ];
        assert_eq!(read(&nservicebus), (source(), "late".into(), at));
        let rebus = [("rbs2-source-queue", "a b@direct"), ("rbs2-error-details", "late")];
        assert_eq!(read(&rebus), (source(), "late".into(), None));
        let spring = [("x-original-exchange", "shop"), ("x-original-routingKey", "k"), ("x-exception-message", "late")];
        assert_eq!(read(&spring), (None, "late".into(), None));
    }

    #[test]
    fn the_source_is_the_queue_that_rejected_it_and_not_its_delay_queue() {
        let mut history = Vec::new();
        let mut headers = TableBuilder::default();
        for (queue, reason) in [("dlq", "rejected"), ("delay", "expired"), ("q", "rejected"), ("older", "rejected")] {
            let mut entry = TableBuilder::default();
            Value { kind: b'F', data: entry.text("queue", queue).text("reason", reason).table().bytes() }
                .write(&mut history);
        }
        headers.value(deaths::HEADER, Value { kind: b'A', data: &history });
        assert_eq!(DeadLetter::read(headers.table(), "dlq").unwrap().queue.unwrap(), "q");
    }
}
