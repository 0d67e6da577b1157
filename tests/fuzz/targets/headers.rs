//! Headers, tables, envelopes and `x-death` histories read back as they were written.
#![no_main]

use arbitrary::Arbitrary;
use damper_broker::stored::{Envelope, Names, Route, deaths, is_ours, is_queue_count};
use damper_codec::{Field, Frame, Header, Table, TableBuilder, Value};
use damper_policy::Time;

const NOW: Time = Time::from_millis(1_800_000_000_000);
const LOGIN: &[u8] = b"app";
const MAX_DEPTH: usize = 32;
/// Keys and texts that take too long to find by chance.
const KEYS: [&str; 28] = [
    "queue",
    "reason",
    "count",
    "time",
    "exchange",
    "routing-keys",
    "x-damper-version",
    "x-damper-queue",
    "x-damper-exchange",
    "x-damper-routing-key",
    "x-damper-attempts",
    "x-damper-reason",
    "x-damper-first-failed-at",
    "x-damper-last-failed-at",
    "x-damper-consumer",
    "x-damper-handling-ms",
    "x-damper-error",
    "x-damper-diagnosis",
    "x-damper-due-at",
    "x-damper-expiration",
    "x-damper-expires-at",
    "x-damper-user-id",
    "x-damper-delivery-count",
    "x-damper-deaths",
    "x-damper-auto-replayed",
    "x-delivery-count",
    "x-acquired-count",
    deaths::HEADER,
];

const WORDS: [&str; 10] = [
    "q",
    "rejected",
    "w",
    "p",
    "app",
    "outage",
    "poison",
    "crash-loop",
    "2027-01-15T08:00:00.123Z",
    "9999-12-31T23:59:60.9999Z",
];

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    /// Added to the headers in `payload`.
    fields: Vec<(u8, Node<'a>)>,
    is_copy: bool,
    payload: &'a [u8],
}

#[derive(Arbitrary, Debug)]
enum Node<'a> {
    Integer(u64),
    Word(u8),
    Text(&'a [u8]),
    Flag(bool),
    Table(Vec<(u8, Node<'a>)>),
    Array(Vec<Node<'a>>),
}

impl Node<'_> {
    fn encode(&self) -> (u8, Vec<u8>) {
        match self {
            Self::Integer(number) => (b'l', number.to_be_bytes().to_vec()),
            Self::Word(choice) => (b'S', WORDS[usize::from(*choice) % WORDS.len()].into()),
            Self::Text(text) => (b'S', text.to_vec()),
            Self::Flag(flag) => (b't', vec![u8::from(*flag)]),
            Self::Table(fields) => (b'F', extended(Table::default(), fields).table().bytes().to_vec()),
            Self::Array(nodes) => {
                let mut array = Vec::new();
                nodes.iter().map(Self::encode).for_each(|(kind, data)| Value { kind, data: &data }.write(&mut array));
                (b'A', array)
            }
        }
    }
}

fn extended(table: Table<'_>, fields: &[(u8, Node<'_>)]) -> TableBuilder {
    let mut table = TableBuilder::keeping(table, |_| true);
    for (key, node) in fields {
        let (kind, data) = node.encode();
        table.value(KEYS[usize::from(*key) % KEYS.len()], Value { kind, data: &data });
    }
    table
}

fn check_header(header: Header<'_>) {
    let mut bytes = Vec::new();
    header.write(&mut bytes, 1);
    assert_eq!(bytes.len(), header.frame_size());
    assert_eq!(Header::parse(Frame::all(&bytes).next().unwrap().payload), Ok(header));
}

fn check_table(table: Table<'_>, depth: usize) {
    assert_eq!(TableBuilder::keeping(table, |_| true).table(), table);
    table.fields().for_each(|field| check_value(field.value, depth));
}

fn check_value(value: Value<'_>, depth: usize) {
    assert!(value.unsigned().is_none_or(|number| value.integer() == i64::try_from(number).ok()));
    if depth < MAX_DEPTH {
        value.table().inspect(|table| check_table(*table, depth + 1));
        value.array().inspect(|array| array.values().for_each(|value| check_value(value, depth + 1)));
    }
}

fn apps_fields<'a>(header: &Header<'a>) -> Vec<Field<'a>> {
    let is_apps = |key: &[u8]| !is_ours(key) && !is_queue_count(key) && key != deaths::HEADER.as_bytes();
    header.headers().fields().filter(|field| is_apps(field.key)).collect()
}

fn check_envelope(envelope: &Envelope, original: Header<'_>) {
    for route in [Route::Wait, Route::Back, Route::Failed] {
        envelope.seal(original, route, &Names::shared(), LOGIN, NOW, |copy| {
            check_header(copy);
            assert_eq!(apps_fields(&copy), apps_fields(&original));
            let read = Envelope::read(&copy, LOGIN).expect("a copy has no envelope");
            assert_eq!((&read.queue, &read.exchange), (&envelope.queue, &envelope.exchange));
            assert_eq!((&read.routing_key, read.attempts), (&envelope.routing_key, envelope.attempts));
            assert_eq!(
                (read.reason, read.diagnosis, &read.user),
                (envelope.reason, envelope.diagnosis, &envelope.user)
            );
            // Numbers that are out of range are cut on the first trip, so the second must change nothing.
            assert_eq!(
                read.seal(copy, route, &Names::shared(), LOGIN, NOW, |again| Envelope::read(&again, LOGIN)),
                Some(read)
            );
        });
    }
}

fn check_histories(table: Table<'_>) {
    let mut arrays = table.fields().map(|field| field.value).filter(|value| value.kind == b'A');
    let newer = arrays.next();
    let older = arrays.next();
    let merged = deaths::merge(newer, older, "w", "p", b"events");
    let merged = deaths::as_value(&merged);
    assert!(merged.is_none_or(|merged| merged.array().unwrap().values().all(|entry| entry.table().is_some())));
    assert!(deaths::rejections(newer, "q").is_none() || deaths::rejections(merged, "q").is_some());
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    let parsed = Header::parse(input.payload);
    assert!(parsed.iter().all(|header| Header::body_size(input.payload) == Ok(header.body_size)));
    let header = parsed.unwrap_or_default();
    check_header(header);

    let mut fields = extended(header.headers(), &input.fields);
    if input.is_copy {
        fields.integer("x-damper-version", 1).text("x-damper-queue", "q");
        fields.text("x-damper-exchange", "events").text("x-damper-routing-key", "key");
    }
    let header = header.with_headers(fields.table());
    check_table(header.headers(), 0);
    check_histories(header.headers());
    let envelope = Envelope::read(&header, LOGIN);
    check_envelope(&envelope.unwrap_or_else(|| Envelope::new("q", b"events", b"key", &header, NOW)), header);
});
