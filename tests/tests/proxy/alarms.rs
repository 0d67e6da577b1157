//! Publishers and consumers in a real memory alarm.

use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use damper_codec::Method;
use damper_tests::{Args, Damper, Endpoint, PrivateBroker, Raw, Vhost, bodies, eventually_eq, stays};

use crate::publishers::{
    Confirming, OVER_THE_BUFFER, WELL_PAST_SHEDDING, accept_refusal, arrived, assert_all_arrive,
    assert_logs_one_episode, flood_in_background, flood_until_refused, numbered, shed,
};

/// One broker that the disruptive tests take turns with. It ends with this process.
pub fn disruptable_broker() -> MutexGuard<'static, PrivateBroker> {
    static BROKER: LazyLock<Mutex<PrivateBroker>> = LazyLock::new(|| Mutex::new(PrivateBroker::start()));
    BROKER.lock().unwrap_or_else(|after_a_failure| {
        let mut broker = after_a_failure.into_inner();
        *broker = PrivateBroker::start();
        BROKER.clear_poison();
        broker
    })
}

pub fn scene(broker: &PrivateBroker, config: &str) -> (Vhost, Damper) {
    let vhost = broker.vhost();
    for queue in ["q", "jobs"] {
        vhost.declare(queue);
    }
    let damper = vhost.damper(config);
    (vhost, damper)
}

/// The broker announces an alarm only after a publish. Returns the connection that it blocked for it.
pub fn make_known(damper: &Damper) -> Raw {
    let mut witness = Raw::connect(&damper.endpoint);
    witness.publish("nowhere", "");
    assert!(matches!(witness.receive().method(), Method::Blocked { .. }));
    witness
}

pub fn worker(endpoint: &Endpoint, prefetch: u16) -> Raw {
    let mut raw = Raw::connect(endpoint);
    raw.qos(prefetch);
    raw.consume("jobs");
    raw
}

#[test]
fn with_confirms_an_alarm_is_nacked_on_every_connection_until_it_ends() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    let [mut first, mut second] = [(); 2].map(|()| Confirming::connect(&damper.endpoint));
    broker.alarm(true);
    first.send("nowhere");
    damper.await_log("the broker is in an alarm");
    first.await_answers();
    assert!((0..20).all(|_| !first.call("q") && !second.call("q")));
    assert_eq!(shed(&damper, "alarm"), 40);
    // Only the first is blocked, so the second still gets the broker's own answers.
    second.raw.qos(1);

    first.raw.open_channel(2);
    let mut late = Confirming::on(first.raw);
    assert!(!late.call("q"));
    late.raw.close_channel();
    late.raw.close();

    broker.alarm(false);
    second.call_until_acked("q");
    assert_eq!(second.assert_acked_arrived(&vhost, "q").len(), 0);
    assert_logs_one_episode(&damper);
}

/// Each app has a sidecar of its own, since a job behind a sidecar makes all of its publishes wait.
#[test]
fn a_job_and_a_publisher_that_does_not_wait_lose_nothing_in_an_alarm() {
    let broker = disruptable_broker();
    let [(jobs_vhost, jobs), (feed_vhost, feed), (events_vhost, events), (gone_vhost, gone)] =
        [(); 4].map(|()| scene(&broker, ""));
    jobs_vhost.publish("jobs", ["job"]);
    let mut busy = worker(&jobs.endpoint, 1);
    busy.delivery();
    let mut subscriber = Raw::connect(&feed.endpoint);
    let no_ack = 2;
    subscriber.expect(Args::method(60, 20).u16(0).short("jobs").short("").u8(no_ack).long([]));
    let mut publishers = [&jobs, &jobs, &feed, &events].map(|damper| Confirming::connect(&damper.endpoint));
    let [as_it_begins, once_it_is_known, without_acks, emitter] = &mut publishers;

    broker.alarm(true);
    as_it_begins.send("q");
    jobs.await_log("the broker is in an alarm");
    once_it_is_known.send("q");
    let _witnesses = [&feed, &events, &gone].map(make_known);
    without_acks.send("q");
    let mut leaving = Confirming::connect(&gone.endpoint);
    for _ in 0..50 {
        emitter.send("q");
        leaving.send("q");
    }
    drop(leaving);
    emitter.listen(WELL_PAST_SHEDDING);
    assert_eq!(jobs.metric("damper_queue_state", &[("queue", "jobs"), ("state", "blocked")]), 1.0);

    broker.alarm(false);
    for publisher in &mut publishers {
        publisher.await_answers();
        assert_eq!(publisher.nacked.len(), 0);
    }
    assert_eq!([jobs_vhost.depth("q"), feed_vhost.depth("q")], [2, 1]);
    assert_eq!(arrived(&events_vhost, "q"), Vec::from_iter(1..=50));
    eventually_eq("publishes of the client that left", 50, || gone_vhost.depth("q"));
    eventually_eq("healthy", 1.0, || jobs.metric("damper_queue_state", &[("queue", "jobs"), ("state", "healthy")]));
}

#[test]
fn a_caller_is_refused_beside_a_listener_that_drains_its_queue() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    vhost.publish("jobs", bodies("job", 3));
    broker.alarm(true);
    let _witness = make_known(&damper);
    let mut listener = worker(&damper.endpoint, 1);
    let [mut caller, mut other] = [(); 2].map(|()| Confirming::connect(&damper.endpoint));
    let mut job = listener.delivery();
    let mut transacted = Raw::connect(&damper.endpoint);
    transacted.expect(Args::method(90, 10));
    transacted.publish("q", "rolled back");
    transacted.send(Args::method(90, 20));
    for _ in 0..2 {
        caller.send("q");
        caller.listen(Duration::from_millis(1500));
        assert_eq!(caller.unanswered.len(), 1, "the job might be waiting for it");
        listener.ack(job.tag());
        job = listener.delivery();
        caller.await_answers();
    }
    let answer = transacted.receive();
    accept_refusal(&mut transacted, &answer, "rolled back");
    listener.ack(job.tag());
    assert!(!other.call("q"));

    broker.alarm(false);
    caller.call_until_acked("q");
    assert_eq!(caller.nacked.len(), 2);
    eventually_eq("the acked publish, and the three nacked ones that may have been a job's", 4, || vhost.depth("q"));
}

#[test]
fn a_client_that_does_not_ask_for_notices_is_nacked_and_gets_none() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    let mut publisher = Confirming::on(Raw::connect_with(&damper.endpoint, 0, &[]));
    broker.alarm(true);
    damper_tests::eventually("damper finds the alarm", || !publisher.call("q") && shed(&damper, "alarm") > 0);
    publisher.raw.close_channel();
    publisher.raw.open_channel(1);
    assert!(publisher.others.is_empty(), "{:?}", publisher.others);

    let mut publisher = Confirming::on(publisher.raw);
    broker.alarm(false);
    publisher.call_until_acked("jobs");
    publisher.assert_acked_arrived(&vhost, "jobs");
    assert!(publisher.others.is_empty(), "{:?}", publisher.others);
}

#[test]
fn without_confirms_an_alarm_fills_the_buffer_and_nothing_taken_is_lost() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "");
    let mut blocked = Raw::connect_with(&damper.endpoint, 0, &[]);
    broker.alarm(true);
    let sent = flood_until_refused(&mut blocked, "q");
    blocked.close();
    let mut spared = Raw::connect(&damper.endpoint);
    let sent_later = flood_until_refused(&mut spared, "jobs");
    drop(spared);

    broker.alarm(false);
    assert_all_arrive(&vhost, "q", sent);
    assert_all_arrive(&vhost, "jobs", sent_later);
    assert_logs_one_episode(&damper);
}

#[test]
fn under_everyone_a_transaction_in_a_known_alarm_is_rolled_back_unless_it_holds_a_job() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "[shed]\nwho = \"everyone\"");
    vhost.publish("jobs", ["job"]);
    let [mut raw, mut worker] = [(); 2].map(|()| Raw::connect(&damper.endpoint));
    raw.expect(Args::method(90, 10));
    raw.publish("q", "before the alarm");
    raw.qos(1);
    worker.expect(Args::method(90, 10));
    let job = worker.get("jobs").unwrap();
    worker.ack(job.tag());
    worker.qos(1);

    broker.alarm(true);
    let _witness = make_known(&damper);
    worker.publish("jobs", "result");
    raw.publish("q", "in the alarm");
    let answer = raw.call(Args::method(90, 20));
    accept_refusal(&mut raw, &answer, "rolled back");

    broker.alarm(false);
    worker.expect(Args::method(90, 20));
    assert_eq!(vhost.take("jobs", 1)[0].body, "result");
    assert_logs_one_episode(&damper);
    raw.open_channel(1);
    raw.expect(Args::method(90, 10));
    raw.publish("q", numbered(0, 8));
    raw.expect(Args::method(90, 20));
    assert_all_arrive(&vhost, "q", 1);
}

#[test]
fn under_everyone_a_worker_that_also_publishes_drains_its_queue_in_an_alarm() {
    let broker = disruptable_broker();
    // A long `after` gives the side connection time to find the alarm, however busy this machine is.
    let (vhost, damper) = scene(&broker, "[shed]\nafter = \"1m\"\nwho = \"everyone\"");
    vhost.publish("jobs", bodies("job", 200));
    broker.alarm(true);
    let mut raw = worker(&damper.endpoint, 5);
    for _ in 0..200 {
        let job = raw.receive_where(|incoming| matches!(incoming.method(), Method::Delivery(_)));
        raw.open_channel(2);
        raw.confirm_select();
        raw.publish("q", "result");
        let answer = raw.receive_where(|incoming| incoming.channel == 2);
        assert!(matches!(answer.method(), Method::Settle(nack) if nack.outcome != damper_codec::Outcome::Ack));
        raw.close_channel();
        raw.channel = 1;
        raw.ack(job.tag());
    }
    raw.close();
    assert_eq!([vhost.depth("jobs"), vhost.depth("q")], [0, 0]);
    broker.alarm(false);
}

#[test]
fn an_ack_never_overtakes_a_buffered_publish() {
    let broker = disruptable_broker();
    let (vhost, surviving) = scene(&broker, "");
    let mut killed = vhost.damper("");
    vhost.publish("jobs", bodies("job", 2));
    broker.alarm(true);
    let _clients = [(&surviving, 0), (&killed, 1)].map(|(damper, number)| {
        let witness = make_known(damper);
        let mut raw = worker(&damper.endpoint, 1);
        let job = raw.delivery();
        raw.open_channel(2);
        raw.publish("q", numbered(number, 8));
        raw.channel = 1;
        raw.ack(job.tag());
        (witness, raw)
    });
    stays(WELL_PAST_SHEDDING, "no result has arrived", || vhost.depth("q") == 0);

    killed.kill();
    eventually_eq("jobs that came back", 1, || vhost.depth("jobs"));
    stays(Duration::from_millis(500), "the survivor's prefetch slot is taken", || vhost.depth("jobs") == 1);
    broker.alarm(false);
    assert_all_arrive(&vhost, "q", 1);
    eventually_eq("jobs, once the survivor's ack has freed its slot", 0, || vhost.depth("jobs"));
}

#[test]
fn heartbeats_keep_both_sides_alive_while_the_client_is_not_read() {
    let broker = disruptable_broker();
    let (vhost, damper) = scene(&broker, "[shed]\nunconfirmed = \"block\"");
    broker.alarm(true);
    let witness = make_known(&damper);
    // The broker has not blocked this connection, so it still expects its heartbeats.
    let mut raw = Raw::connect_with(&damper.endpoint, 2, &[]);
    let flood = flood_in_background(&raw, "q", OVER_THE_BUFFER);
    drop(witness);
    assert!(raw.try_receive(Duration::from_secs(8)).is_none());
    assert!(raw.heartbeats >= 3 && !flood.is_finished(), "{} heartbeats", raw.heartbeats);

    broker.alarm(false);
    flood.join().unwrap();
    assert_all_arrive(&vhost, "q", OVER_THE_BUFFER);
}
