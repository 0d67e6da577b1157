//! Finding the message that kills its consumer, and blaming no other.

use std::collections::BTreeMap;
use std::time::Duration;

use damper_codec::Outcome;
use damper_tests::{
    Answer, App, Args, Damper, QUICK, Raw, Received, Vhost, bodies, eventually, eventually_eq, poison_gets, sorted,
    stays,
};
use serde_json::json;

use crate::incident::{A_WHILE, FAILED, consumer, disruptable_broker, retry, scene, scene_on};

fn crashes_charged(damper: &Damper) -> f64 {
    damper.metric("damper_rejects_total", &[("kind", "crash")])
}

fn publish_with_poison(vhost: &Vhost) {
    vhost.publish("q", [bodies("early", 3), vec!["poison".to_owned()], bodies("late", 16)].concat());
}

/// Runs a worker that meets its end by `die` at each sight of the poison, and returns the parked message.
fn survive(die: impl Fn(Raw)) -> Received {
    let (vhost, damper) = scene(QUICK);
    publish_with_poison(&vhost);
    let mut done = Vec::new();
    let mut deaths = 0;
    let mut worker = consumer(&damper.endpoint, 10);
    eventually("the poison is parked and the rest is done", || {
        while let Some(delivery) = worker.try_receive(Duration::from_millis(20)) {
            if delivery.body() == "poison" {
                deaths += 1;
                assert!(deaths <= 5, "it killed its consumer too often");
                let mut next = Raw::connect(&damper.endpoint);
                next.qos(10);
                worker.qos(10);
                die(std::mem::replace(&mut worker, next));
                eventually_eq("consumers", 0, || vhost.consumers("q"));
                worker.consume("q");
            } else {
                assert_eq!(delivery.headers().unsigned("x-damper-attempts"), None, "{} was charged", delivery.body());
                worker.ack(delivery.tag());
                done.push(delivery.body());
            }
        }
        done.len() >= 19 && vhost.depth(FAILED) > 0
    });
    assert_eq!(sorted(done), sorted([bodies("early", 3), bodies("late", 16)].concat()));
    // The first death, in company, names no culprit.
    assert!(deaths <= 4, "{deaths} deaths");
    let [parked] = vhost.drain(FAILED).try_into().unwrap();
    assert_eq!((parked.body.as_str(), &parked.headers["x-damper-reason"]), ("poison", &json!("crash-loop")));
    assert_eq!(parked.headers["x-damper-attempts"], 3);
    parked
}

#[test]
fn a_message_that_costs_the_socket_is_parked() {
    survive(drop);
}

#[test]
fn a_message_that_draws_a_channel_error_is_parked_with_it() {
    let parked = survive(|mut worker| {
        worker.ack(9999);
        assert_eq!(worker.receive_where(|incoming| incoming.close().is_some()).close().unwrap().0, 406);
        worker.send(Args::method(20, 41));
        worker.close();
    });
    assert!(parked.headers["x-damper-error"].as_str().unwrap().starts_with("406 "), "{parked:?}");
}

#[test]
fn a_message_that_is_followed_by_a_clean_close_is_parked() {
    survive(Raw::close);
}

#[test]
fn a_handler_that_raises_in_pika_is_found() {
    survive(|mut worker| {
        let prefetched: Vec<_> = std::iter::from_fn(|| worker.try_receive(Duration::from_millis(50))).collect();
        let rejects = prefetched.iter().map(|delivery| Args::reject(delivery.tag(), true));
        let frames: Vec<_> = rejects.chain([Args::cancel("q")]).flat_map(|method| method.frame(1)).collect();
        worker.send_bytes(&frames);
        worker.receive_where(|incoming| matches!(incoming.method(), damper_codec::Method::CancelOk { .. }));
        // The broker may have delivered them again before it saw the cancel.
        while let Some(delivery) = worker.try_receive(Duration::from_millis(50)) {
            worker.send(Args::reject(delivery.tag(), true));
        }
        worker.close_channel();
        worker.close();
    });
}

#[test]
fn two_killers_are_found_in_a_quorum_queue_and_in_hold_mode() {
    for (kind, mode) in [("quorum", "wait"), ("classic", "hold")] {
        let vhost = Vhost::fresh();
        vhost.declare_with("q", json!({ "x-queue-type": kind }));
        let damper = vhost.damper(&format!("{QUICK}mode = \"{mode}\""));
        vhost.publish("q", [bodies("poison", 2), bodies("job", 30)].concat());
        let app = App::start(&damper.endpoint, "q", 20, poison_gets(Answer::Crash));
        // One killer's crash may duplicate the other, whose copy was in flight.
        let mut parked = Vec::new();
        eventually("both are parked", || {
            parked.extend(vhost.drain(FAILED).into_iter().map(|message| message.body));
            bodies("poison", 2).iter().all(|body| parked.contains(body))
        });
        eventually_eq("successes", sorted(bodies("job", 30)), || sorted(app.acked()));
        assert!(app.attempts("poison").iter().all(|attempts| *attempts <= 2 * 4), "{:?}", app.attempts("poison"));
    }
}

#[test]
fn a_killer_is_found_by_a_consumer_that_polls() {
    let (vhost, damper) = scene(QUICK);
    vhost.publish("q", ["poison"]);
    let mut deaths = 0;
    eventually("it is parked", || {
        let mut worker = Raw::connect(&damper.endpoint);
        deaths += usize::from(worker.get("q").is_some());
        drop(worker);
        vhost.depth(FAILED) > 0
    });
    assert_eq!(deaths, 3);
}

#[test]
fn deploys_park_nothing() {
    let (vhost, damper) = scene(QUICK);
    vhost.publish("q", bodies("job", 30));
    let mut done = Vec::new();
    // Each worker finishes one message, and is stopped with a full prefetch.
    for _ in 0..8 {
        let mut worker = consumer(&damper.endpoint, 10);
        let first = worker.delivery();
        worker.ack(first.tag());
        done.push(first.body());
        worker.delivery();
        worker.close();
    }
    let app = App::start(&damper.endpoint, "q", 10, |_| Answer::Ack);
    eventually_eq("successes", sorted(bodies("job", 30)), || sorted([done.clone(), app.acked()].concat()));
    assert_eq!(vhost.depth(FAILED), 0);
}

#[test]
fn messages_handed_back_after_a_cancel_are_not_charged() {
    let (vhost, damper) = scene(&retry(1, "100ms"));
    vhost.publish("q", bodies("job", 5));
    for _ in 0..4 {
        let mut worker = consumer(&damper.endpoint, 5);
        let last = (0..5).map(|_| worker.delivery().tag()).max().unwrap();
        worker.expect(Args::cancel("q"));
        worker.settle(last, true, Outcome::Requeue);
        worker.close();
    }
    eventually_eq("messages in q", 5, || vhost.depth("q"));
    assert_eq!((vhost.depth(FAILED), crashes_charged(&damper)), (0, 0.0));
}

#[test]
fn a_task_held_past_the_crash_window_survives_every_deploy() {
    let (vhost, damper) = scene(&format!("{}crash_window = \"100ms\"", retry(1, "100ms")));
    vhost.publish("q", ["scheduled"]);
    for _ in 0..3 {
        let mut worker = consumer(&damper.endpoint, 0);
        assert_eq!(worker.delivery().body(), "scheduled");
        assert!(worker.try_receive(Duration::from_millis(400)).is_none());
        worker.expect(Args::cancel("q"));
        worker.close();
    }
    eventually_eq("messages in q", 1, || vhost.depth("q"));
    assert_eq!(crashes_charged(&damper), 0.0);
}

#[test]
fn a_held_task_is_not_blamed_when_a_busy_worker_is_killed() {
    let (vhost, damper) = scene(&format!("{}crash_window = \"100ms\"", retry(1, "100ms")));
    vhost.publish("q", ["scheduled"]);
    for _ in 0..2 {
        let mut worker = consumer(&damper.endpoint, 0);
        assert_eq!(worker.delivery().body(), "scheduled");
        assert!(worker.try_receive(Duration::from_millis(200)).is_none());
        vhost.publish("q", ["job"]);
        let job = worker.delivery();
        worker.ack(job.tag());
        worker.qos(0);
        drop(worker);
        eventually_eq("messages in q", 1, || vhost.depth("q"));
    }
    assert_eq!(crashes_charged(&damper), 0.0);
}

#[test]
fn a_consumer_that_acks_in_batches_is_not_starved() {
    let (vhost, damper) = scene(&format!("{QUICK}crash_window = \"1s\""));
    vhost.publish("q", bodies("job", 30));
    let mut first = consumer(&damper.endpoint, 10);
    (0..10).for_each(|_| drop(first.delivery()));
    drop(first);
    eventually_eq("messages in q", 30, || vhost.depth("q"));

    let mut second = consumer(&damper.endpoint, 10);
    let mut done = BTreeMap::new();
    for _ in 0..3 {
        done.extend((0..10).map(|_| second.delivery()).map(|delivery| (delivery.tag(), delivery.body())));
        second.settle(*done.keys().last().unwrap(), true, Outcome::Ack);
    }
    second.close();
    assert_eq!(sorted(done.into_values()), sorted(bodies("job", 30)));
    assert_eq!((vhost.depth("q"), vhost.depth(FAILED)), (0, 0));
}

#[test]
fn a_broker_that_restarts_or_dies_charges_nothing() {
    let mut broker = disruptable_broker();
    let (vhost, damper) = scene_on(broker.vhost(), &retry(1, "100ms"));
    vhost.publish("q", ["in hand"]);
    for is_clean in [true, false] {
        let mut worker = consumer(&damper.endpoint, 1);
        assert_eq!(worker.delivery().body(), "in hand");
        if is_clean {
            broker.stop()
        } else {
            broker.kill()
        }
        drop(worker);
        broker.boot();
    }
    let mut worker = consumer(&damper.endpoint, 1);
    assert_eq!(worker.delivery().headers().unsigned("x-damper-attempts"), None);
    stays(A_WHILE, "nothing is parked", || vhost.depth(FAILED) == 0);
    assert_eq!(crashes_charged(&damper), 0.0);
}
