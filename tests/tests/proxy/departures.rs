//! Clients that leave in a real memory alarm.

use damper_codec::{Header, Method, Property, put};
use damper_tests::{Args, Raw, bodies, eventually, eventually_eq, sorted};

use crate::alarms::{disruptable_broker, make_known, scene, worker};
use crate::incident::texts;

const NO_ACK: u8 = 2;
const EXCLUSIVE: u8 = 4;

fn consume(raw: &mut Raw, queue: &str, flags: u8) {
    raw.expect(Args::method(60, 20).u16(0).short(queue).short("").u8(flags).long([]));
}

#[test]
fn its_consumers_end_at_once_and_its_publishes_and_acks_follow_the_alarm() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    ["feed", "only-one"].iter().for_each(|queue| vhost.declare(queue));
    vhost.publish("jobs", bodies("job", 5));
    vhost.publish("feed", bodies("news", 20));
    // Dead-lettering is the only way to fill a queue in an alarm.
    vhost.declare_with(
        "later",
        serde_json::json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "feed" }),
    );
    vhost.publish("later", ["late news"]);
    broker.alarm(true);
    let _witness = make_known(&damper);

    let mut acking = worker(&damper.endpoint, 0);
    let tags: Vec<_> = (0..5).map(|_| acking.delivery().tag()).collect();
    acking.publish("q", "result");
    acking.ack(tags[0]);
    let mut listening = Raw::connect(&damper.endpoint);
    consume(&mut listening, "only-one", EXCLUSIVE);
    consume(&mut listening, "feed", NO_ACK);
    (0..20).for_each(|_| drop(listening.delivery()));
    listening.publish("q", "event");
    drop((acking, listening));

    eventually_eq("consumers", [0; 3], || ["jobs", "feed", "only-one"].map(|queue| vhost.consumers(queue)));
    let mut replacement = worker(&damper.endpoint, 0);
    consume(&mut replacement, "only-one", EXCLUSIVE);
    let mut finish = |_| {
        let job = replacement.delivery();
        replacement.ack(job.tag());
        job.body()
    };
    assert_eq!(sorted((0..4).map(&mut finish)), bodies("job", 5)[1..]);
    let mut direct = Raw::connect(&vhost.direct);
    let late = direct.get("later").unwrap().tag();
    direct.send(Args::reject(late, false));
    eventually_eq("messages that a no-ack consumer has left", 1, || vhost.depth("feed"));

    broker.alarm(false);
    assert_eq!(texts(&vhost.take("q", 2)), ["event", "result"]);
    replacement.close();
    eventually_eq("connections", 1.0, || damper.metric("damper_connections", &[]));
    assert_eq!(vhost.depth("jobs"), 0);
}

#[test]
fn a_connection_for_each_request_keeps_neither_a_seat_nor_a_connection() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "[limits]\nconnections = 20");
    broker.alarm(true);
    drop(make_known(&damper));
    for body in bodies("event", 100) {
        let mut request = Raw::connect(&damper.endpoint);
        request.publish("q", body);
        request.close_channel();
        request.close();
    }
    let connections = || broker.ctl(&["list_connections", "vhost"]).matches(vhost.name()).count();
    eventually("the broker has few connections", || connections() <= 4);
    assert_eq!(damper.metric("damper_limit_reached_total", &[("limit", "connections")]), 0.0);

    broker.alarm(false);
    assert_eq!(texts(&vhost.take("q", 100)), sorted(bodies("event", 100)));
    assert_eq!(vhost.depth("q"), 0);
}

#[test]
fn its_publishes_keep_its_own_login_and_a_bad_one_costs_no_other_clients() {
    let broker = disruptable_broker();
    let vhost = broker.vhost();
    ["q", "jobs"].iter().for_each(|queue| vhost.declare(queue));
    let app = vhost.user("", "^amq\\.default$", ".*");
    let side = &vhost.direct;
    let damper = vhost.damper(&format!("[login]\nuser = \"{}\"\npassword = \"{}\"", side.user, side.password));
    vhost.bind("jobs", "amq.fanout", "");
    broker.alarm(true);
    let _witness = make_known(&damper);
    let signed = Header::default().with(Property::UserId, Some(app.user.as_bytes()));
    let asking = Header::default().with(Property::ReplyTo, Some(b"amq.rabbitmq.reply-to"));
    for (exchange, header, body) in
        [("amq.fanout", signed, "forbidden"), ("", signed, "signed"), ("", asking, "asking")]
    {
        let mut request = Raw::connect(&damper.endpoint_for(&app));
        consume(&mut request, "amq.rabbitmq.reply-to", NO_ACK);
        let publish = put::Publish { exchange: exchange.as_bytes(), routing_key: b"q", mandatory: false, header };
        request.publish_with(publish, body.as_bytes());
        request.close();
    }
    broker.alarm(false);
    assert_eq!(texts(&vhost.take("q", 2)), ["asking", "signed"]);
    damper.await_log("the broker did not take the publishes of a client that had gone");
    assert_eq!(vhost.depth("jobs"), 0);
}

#[test]
fn a_consumer_that_the_broker_has_blocked_is_cut_off() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    vhost.publish("jobs", ["job"]);
    // The broker notices a closed socket only when it writes to it.
    let mut busy = Raw::connect_with(&damper.endpoint, 4, &["connection.blocked"]);
    busy.consume("jobs");
    busy.delivery();
    let mut sent = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| broker.alarm(true));
        eventually("the connection is blocked", || {
            sent.push(format!("event-{}", sent.len()));
            busy.publish("q", sent.last().unwrap());
            busy.try_receive(std::time::Duration::from_millis(20))
                .is_some_and(|got| matches!(got.method(), Method::Blocked { .. }))
        });
    });
    busy.publish("q", "last");
    drop(busy);
    eventually_eq("jobs for another consumer", 1, || vhost.depth("jobs"));
    broker.alarm(false);
    eventually("the last publish arrives", || vhost.drain("q").iter().any(|message| message.body == "last"));
}
