//! What a delivery's headers are believed to say, and what a retry keeps of them.

use damper_broker::stored::{Envelope, Names, Route, deaths};
use damper_codec::Outcome::{Discard, Requeue};
use damper_codec::{Assembler, Message, TableBuilder, Value};
use damper_policy::{Diagnosis, QueueRules};

use super::*;

fn names(queue: &str) -> Names {
    Names::of(queue, &QueueRules::default().failed).unwrap()
}

/// The headers of a copy at the cap, of a message that `queue` got from `secret` with the key `admin`.
fn at_cap(queue: &str, route: Route, attempts: u32) -> TableBuilder {
    let fresh = Envelope::new(queue, b"secret", b"admin", &Header::default(), Time::EPOCH);
    sealed(&Envelope { attempts, diagnosis: Some(Diagnosis::Poison), ..fresh }, Header::default(), route)
}

fn sealed(envelope: &Envelope, original: Header<'_>, route: Route) -> TableBuilder {
    let names = names(&envelope.queue);
    envelope.seal(original, route, &names, b"", Time::EPOCH, |copy| TableBuilder::keeping(copy.headers(), |_| true))
}

fn with_deaths(mut headers: TableBuilder, entries: &[(&str, &str, u64, &str)]) -> TableBuilder {
    headers.value(deaths::HEADER, deaths::as_value(&damper_broker::samples::history(entries)).unwrap());
    headers
}

impl Script {
    /// Returns what the app sees of it.
    fn arrives(&mut self, tag: u64, exchange: &str, headers: &TableBuilder) -> Option<Message> {
        let via = Via::Consumer(b"c");
        let exchange = exchange.as_bytes();
        self.broker(&frames(|out| {
            put::delivery(out, 1, &Delivery { via, tag, redelivered: false, exchange, routing_key: b"q" });
            Header::default().with_headers(headers.table()).write(out, 1);
        }));
        let mut assembler = Assembler::default();
        Frame::all(&std::mem::take(&mut self.to_client)).find_map(|frame| assembler.push(frame).unwrap())
    }

    fn fails(&mut self, tag: u64) -> CopyOrder {
        self.client(&settle(Requeue, tag, false));
        self.wait(50);
        self.mover(true)
    }
}

#[test]
fn another_queues_envelope_means_nothing() {
    let mut only_a_diagnosis = TableBuilder::default();
    only_a_diagnosis.text("x-damper-diagnosis", "poison");
    for headers in [at_cap("other", Route::Failed, 5), only_a_diagnosis] {
        let mut script = Script::new(|_| {}).consuming();
        assert_eq!(script.arrives(1, "", &headers).unwrap().header().headers(), headers.table());
        let Envelope { queue, attempts, routing_key, diagnosis, .. } = script.fails(1).envelope;
        assert_eq!((queue.as_str(), attempts, routing_key.as_slice(), diagnosis), ("q", 1, b"q".as_slice(), None));
    }
}

#[test]
fn a_publishers_envelope_neither_changes_the_address_nor_hides_the_message() {
    let expired = with_deaths(at_cap("q", Route::Wait, 5), &[("q.damper-wait", "expired", 1, "q.damper")]);
    let forgeries = [("", at_cap("q", Route::Wait, 5)), ("", at_cap("q", Route::Failed, 5)), ("events", expired)];
    for (exchange, headers) in forgeries {
        let mut script = Script::new(|_| {}).consuming();
        let seen = script.arrives(1, exchange, &headers).expect("it was parked unseen");
        assert_eq!((seen.delivery().exchange, seen.delivery().routing_key), (exchange.as_bytes(), b"q".as_slice()));
        let parked = script.fails(1).envelope;
        assert_eq!((parked.attempts, parked.exchange.as_slice()), (6, exchange.as_bytes()));
    }
}

#[test]
fn no_header_stops_the_count_of_a_dead_letter_loop() {
    let mut entry = TableBuilder::default();
    let mut history = Vec::new();
    let mut negative = TableBuilder::default();
    entry.text("queue", "q").text("reason", "rejected").value("count", Value { kind: b'b', data: &[0x80] });
    Value { kind: b'F', data: entry.table().bytes() }.write(&mut history);
    negative.value(deaths::HEADER, deaths::as_value(&history).unwrap());
    for headers in [with_deaths(at_cap("q", Route::Failed, 0), &[("q", "rejected", 4, "")]), negative] {
        let mut script = Script::new(|_| {}).consuming();
        script.arrives(1, "", &headers).unwrap();
        script.client(&settle(Discard, 1, false));
        assert!(script.mover(true).envelope.diagnosis.is_some());
    }
}

#[test]
fn a_retry_keeps_the_publishers_headers_that_look_like_the_brokers() {
    let mut own = TableBuilder::default();
    own.integer("x-delivery-count", 7).text("x-acquired-count", "mine").text("x-death", "mine too");
    let mut script = Script::new(|_| {}).consuming();
    script.arrives(1, "", &own);
    for tag in 1..=2 {
        let CopyOrder { mut envelope, body, .. } = script.fails(tag);
        // As the mover does for a classic queue.
        envelope.forget_counts();
        let seen = script.arrives(tag + 1, "q.damper", &sealed(&envelope, body.message.header(), Route::Back)).unwrap();
        assert_eq!(seen.header().headers(), own.clone().integer("x-damper-attempts", tag).table());
    }
}

#[test]
fn from_rabbitmq_4_3_a_retry_raises_the_acquired_count() {
    for (version, expected) in [("4.2.5", [None, None]), ("4.3.5", [Some(1), Some(2)])] {
        let mut script = Script::new(|_| {}).consuming();
        let mut server_properties = amq_protocol::types::FieldTable::default();
        server_properties.insert("version".into(), amq_protocol::types::AMQPValue::LongString(version.into()));
        let start = connection::Start { server_properties, ..Default::default() };
        script.broker(&call(0, AMQPClass::Connection(connection::AMQPMethod::Start(start))));
        let mut script = script.forget();
        script.arrives(1, "", &TableBuilder::default());
        let counts = [1, 2].map(|tag| {
            let CopyOrder { envelope, body, .. } = script.fails(tag);
            let seen = script.arrives(tag + 1, "q.damper", &sealed(&envelope, body.message.header(), Route::Back));
            seen.unwrap().header().headers().unsigned("x-acquired-count")
        });
        assert_eq!(counts, expected);
    }
}

#[test]
fn from_rabbitmq_4_3_only_a_reject_raises_the_delivery_count() {
    for (is_4_3, expected) in [(false, [Some(1), Some(2), Some(3)]), (true, [None, Some(1), Some(1)])] {
        let mut script = Script::new(|_| {}).consuming();
        script.session.cx.info.broker_counts_acquisitions = is_4_3;
        script.arrives(1, "", &TableBuilder::default());
        let counts = [1, 2, 3].map(|tag| {
            script.client(&if tag == 2 { reject(tag) } else { settle(Requeue, tag, false) });
            script.wait(50);
            let CopyOrder { envelope, body, .. } = script.mover(true);
            let seen = script.arrives(tag + 1, "q.damper", &sealed(&envelope, body.message.header(), Route::Back));
            seen.unwrap().header().headers().unsigned("x-delivery-count")
        });
        assert_eq!(counts, expected);
    }
}

#[test]
fn times_in_headers_follow_the_wall_clock_after_a_sleep() {
    let mut script = Script::new(|_| {}).consuming();
    let wall = script.now + Duration::from_secs(3600);
    script.shared.follow_wall_clock(script.now, wall);
    script.arrives(1, "", &TableBuilder::default());
    let CopyOrder { envelope, body, .. } = script.fails(1);
    let waiting = sealed(&envelope, body.message.header(), Route::Wait);
    let elsewhere = Envelope::read(&Header::default().with_headers(waiting.table()), b"").unwrap();
    assert_eq!(elsewhere.first_failed_at, wall);
    assert!((500..=1000).contains(&(elsewhere.due_at - wall).as_millis()));
    assert_eq!(elsewhere.on_steady_clock(script.shared.wall_offset()).due_at.as_millis(), envelope.due_at.as_millis());
}
