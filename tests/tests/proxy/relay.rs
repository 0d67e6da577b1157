//! Traffic that needs no intervention reaches each side as the other sent it.

mod faults;

use std::time::{Duration, Instant};

use damper_codec::put::Publish;
use damper_codec::{Frame, Header, Method, Outcome, Property, TableBuilder, Via};
use damper_tests::{
    Args, Client, Damper, Endpoint, QUICK, Raw, Recording, Relay, Vhost, block_on, bodies, eventually, eventually_eq,
};
use lapin::options::BasicPublishOptions;
use serde_json::json;

/// Damper with a tap on each side.
struct Tapped {
    front: Relay,
    _damper: Damper,
    back: Relay,
}

impl Tapped {
    fn start(vhost: &Vhost) -> Self {
        let back = Relay::tap(&vhost.direct);
        let damper = Damper::start(&back.endpoint, "");
        Self { front: Relay::tap(&damper.endpoint), _damper: damper, back }
    }

    /// Of the first connection, once it is closed. Later ones behind damper are its own.
    #[track_caller]
    fn assert_same_bytes(&self, at_least: usize) {
        let [front, back] = [&self.front, &self.back].map(|tap| tap.recordings().swap_remove(0));
        let Recording { from_client, from_server } = &front;
        for (front, back) in [(from_client, &back.from_client), (from_server, &back.from_server)] {
            let differs_at = front.iter().zip(back).position(|(a, b)| a != b);
            assert_eq!((differs_at, front.len()), (None, back.len()));
            assert!(front.len() >= at_least, "only {} bytes passed", front.len());
        }
    }
}

fn patterned(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_lapin_session_passes_byte_for_byte() {
    let vhost = Vhost::fresh();
    let tapped = Tapped::start(&vhost);
    vhost.declare("q");
    let sent = [0, 1, 4096, 131_064, 131_065, 1 << 20].map(patterned);

    let connection = tapped.front.endpoint.connect().unwrap();
    block_on(async {
        let publisher = connection.create_channel().await?;
        let worker = connection.create_channel().await?;
        publisher.confirm_select(<_>::default()).await?;
        let mut consumer = worker.basic_consume("q".into(), "".into(), <_>::default(), <_>::default()).await?;
        let headers = damper_tests::table(&json!({ "z": [1, { "deep": true }], "a": "é" }));
        let properties = lapin::BasicProperties::default().with_headers(headers).with_priority(3);
        for body in &sent {
            let confirm = publisher.basic_publish("".into(), "q".into(), <_>::default(), body, properties.clone());
            assert!(confirm.await?.await?.is_ack());
            let delivery = futures_lite::StreamExt::next(&mut consumer).await.unwrap()?;
            assert!(delivery.data == *body);
            delivery.ack(<_>::default()).await?;
        }
        connection.close(200, "done".into()).await
    })
    .unwrap();

    tapped.assert_same_bytes(1 << 20);
}

#[test]
fn odd_traffic_passes_byte_for_byte() {
    let vhost = Vhost::fresh();
    let tapped = Tapped::start(&vhost);
    vhost.declare("q");
    let mut headers = TableBuilder::default();
    headers
        .text("z", b"\xff\xfe")
        .value(b"\xc3\x28", damper_codec::Value { kind: b's', data: &[0, 7] })
        .flag("a", true);
    let header = Header::default().with_headers(headers.table()).with(Property::MessageId, Some(b"\x80id"));

    let mut raw = Raw::connect(&tapped.front.endpoint);
    for body in bodies("job", 5) {
        raw.publish_with(Publish { exchange: b"", routing_key: b"q", mandatory: true, header }, body.as_bytes());
    }
    eventually_eq("published", 5, || vhost.depth("q"));
    let first = raw.get("q").unwrap();
    assert_eq!(first.headers().text("z"), Some(&b"\xff\xfe"[..]));
    raw.send(Args::reject(first.tag(), false));
    raw.send(Args::consume("q", "", true));
    let tags = [(); 4].map(|()| raw.delivery().tag());
    raw.settle(tags[1], true, Outcome::Ack);
    raw.settle(0, true, Outcome::Ack);
    // One byte at a time, so that damper's reads end in the middle of a frame.
    for byte in Args::method(60, 10).u32(0).u16(7).u8(0).frame(1) {
        raw.send_bytes(&[byte]);
        std::thread::sleep(Duration::from_millis(2));
    }
    assert_eq!(raw.receive().method(), Method::Other { class: 60, method: 11 });
    raw.close_channel();
    raw.close();

    tapped.assert_same_bytes(400);
    assert_eq!(vhost.depth("q"), 0);
}

/// Provokes the same close straight at the broker and through damper.
#[track_caller]
fn assert_same_close(code: u16, provoke: impl Fn(&Endpoint) -> damper_tests::Incoming) {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("q");
    let [direct, proxied] = [&vhost.direct, &damper.endpoint].map(provoke);
    assert_eq!(direct.close().map(|close| close.0), Some(code));
    assert_eq!((proxied.channel, &proxied.payload), (direct.channel, &direct.payload), "{proxied:?}, not {direct:?}");
}

#[test]
fn a_wrong_password_gets_the_brokers_refusal() {
    assert_same_close(403, |endpoint| {
        let login = Endpoint { password: "wrong".to_owned(), ..endpoint.clone() };
        Raw::dial(endpoint).log_in(&login, &["authentication_failure_close"])
    });
}

#[test]
fn a_missing_vhost_gets_the_brokers_refusal() {
    assert_same_close(530, |endpoint| {
        let mut raw = Raw::dial(endpoint);
        raw.log_in(endpoint, &[]);
        raw.open_vhost("damper-test-missing", 0)
    });
}

#[test]
fn a_missing_queue_gets_the_brokers_channel_error() {
    assert_same_close(404, |endpoint| Raw::connect(endpoint).call(Args::consume("missing", "tag", false)));
}

#[test]
fn settling_an_unknown_tag_gets_the_brokers_channel_error() {
    for outcome in [Outcome::Ack, Outcome::Requeue, Outcome::Discard] {
        assert_same_close(406, |endpoint| {
            let mut raw = Raw::connect(endpoint);
            raw.consume("q");
            raw.settle(99, false, outcome);
            raw.receive()
        });
    }
}

#[test]
fn an_unopened_channel_gets_the_brokers_connection_error() {
    assert_same_close(504, |endpoint| {
        let mut raw = Raw::connect(endpoint);
        raw.channel = 9;
        raw.call(Args::consume("q", "tag", false))
    });
}

#[test]
fn a_channel_number_is_reusable_after_an_error() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("q");
    vhost.publish("q", ["job"]);

    let mut raw = Raw::connect(&damper.endpoint);
    assert_eq!(raw.call(Args::consume("missing", "q", false)).close().unwrap().0, 404);
    raw.send(Args::method(20, 41));
    raw.open_channel(1);
    raw.consume("q");
    assert_eq!(raw.delivery().tag(), 1);
    raw.requeue(1);
    assert_eq!(raw.delivery().headers().unsigned("x-damper-attempts"), Some(1));
}

#[test]
fn the_brokers_own_cancel_and_close_reach_the_client() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("q");
    let login = vhost.user(".*", ".*", ".*");
    let mut raw = Raw::connect(&damper.endpoint_for(&login));
    raw.consume("q");

    vhost.delete("q");
    assert_eq!(raw.receive().method(), Method::Cancel { tag: b"q" });

    vhost.broker.api("DELETE", &format!("users/{}", login.user), json!(null));
    let (code, text) = raw.receive().close().unwrap();
    assert!(code == 320 && text.contains("is deleted"), "{code} {text}");
}

#[test]
fn confirms_returns_and_nacks_are_the_brokers() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("[shed]\nafter = \"50s\"");
    vhost.declare_with("short", json!({ "x-max-length": 1, "x-overflow": "reject-publish" }));

    let client = Client::new(&damper.endpoint);
    let channel = client.channel();
    block_on(channel.confirm_select(<_>::default())).unwrap();
    let publish = |queue: &str| {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let sent = block_on(channel.basic_publish("".into(), queue.into(), options, b"body", <_>::default()));
        block_on(sent.unwrap()).unwrap()
    };
    assert!(publish("short").is_ack());
    assert!(publish("short").is_nack());
    let returned = publish("nowhere").take_message().unwrap();
    assert_eq!((returned.reply_code, returned.delivery.data.as_slice()), (312, &b"body"[..]));

    vhost.declare("q");
    client.publish("q", bodies("job", 500));
    assert_eq!(Vec::from_iter(vhost.drain("q").into_iter().map(|message| message.body)), bodies("job", 500));
}

#[test]
fn heartbeats_keep_a_connection_alive_and_their_absence_ends_it() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper("");
    let mut raw = Raw::connect_with(&damper.endpoint, 2, &[]);

    // The broker gives up on a silent client after three intervals at most.
    let until = Instant::now() + Duration::from_secs(7);
    let mut heartbeat = Vec::new();
    damper_codec::put::heartbeat(&mut heartbeat);
    while Instant::now() < until {
        raw.send_bytes(&heartbeat);
        assert!(raw.try_receive(Duration::from_millis(300)).is_none());
    }
    raw.qos(1);
    assert!(raw.heartbeats >= 2, "{} heartbeats", raw.heartbeats);

    raw.until_end();
}

#[test]
fn direct_reply_to_works_beside_a_protected_consumer() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    vhost.declare("requests");
    vhost.declare("jobs");
    let mut caller = Raw::connect(&damper.endpoint);
    let mut server = Raw::connect(&damper.endpoint);
    server.consume("requests");
    caller.expect(Args::method(60, 20).u16(0).short("amq.rabbitmq.reply-to").short("replies").u8(0b10).long([]));
    caller.consume("jobs");

    // RabbitMQ 3 gives a reply the tag that the next real delivery gets too.
    for call in bodies("call", 3) {
        let header = Header::default().with(Property::ReplyTo, Some(b"amq.rabbitmq.reply-to"));
        caller.publish_with(Publish { exchange: b"", routing_key: b"requests", mandatory: false, header }, b"");
        let request = server.delivery();
        server.publish(str::from_utf8(request.message.header().get(Property::ReplyTo).unwrap()).unwrap(), &call);
        server.ack(request.tag());
        let reply = caller.delivery();
        assert_eq!((reply.message.delivery().via, reply.body()), (Via::Consumer(b"replies"), call.clone()));

        vhost.publish("jobs", [&call]);
        let job = caller.delivery();
        caller.requeue(job.tag());
        let retry = caller.delivery();
        assert_eq!((retry.body(), retry.headers().unsigned("x-damper-attempts")), (call, Some(1)));
        caller.ack(retry.tag());
    }
    caller.qos(1);
}

#[test]
fn a_client_that_vanishes_frees_its_messages() {
    let vhost = Vhost::fresh();
    let tapped = Tapped::start(&vhost);
    vhost.declare("q");
    vhost.publish("q", bodies("job", 3));

    let mut raw = Raw::connect(&tapped.front.endpoint);
    raw.consume("q");
    raw.delivery();
    drop(raw);

    eventually("the broker has the messages back", || (vhost.depth("q"), vhost.consumers("q")) == (3, 0));
    let sent = tapped.back.recordings().swap_remove(0).from_client;
    let settled = Frame::all(&sent[8..]).any(|frame| matches!(Method::parse(frame.payload), Ok(Method::Settle(_))));
    assert!(!settled, "damper settled a message that the app had not");
}
