//! Rejects count at commit, and a rollback undoes them.

use damper_tests::{Args, Damper, QUICK, Raw, Vhost, eventually_eq};

use crate::incident::{A_WHILE, FAILED, await_topology, consumer, declare_dead_letter_loop, retry, scene, texts};

const MODES: [&str; 2] = ["mode = \"wait\"", "mode = \"hold\""];

fn transacted(damper: &Damper) -> Raw {
    let mut worker = consumer(&damper.endpoint, 0);
    worker.expect(Args::method(90, 10));
    worker
}

fn commit(worker: &mut Raw) {
    worker.expect(Args::method(90, 20));
}

fn roll_back(worker: &mut Raw) {
    worker.expect(Args::method(90, 30));
}

#[test]
fn committed_requeues_reach_the_cap() {
    for mode in MODES {
        let (vhost, damper) = scene(&format!("{QUICK}{mode}"));
        let mut worker = transacted(&damper);
        vhost.publish("q", ["poison"]);
        for _ in 0..3 {
            let delivery = worker.delivery();
            worker.requeue(delivery.tag());
            commit(&mut worker);
        }
        assert_eq!(vhost.take(FAILED, 1)[0].headers["x-damper-attempts"], 3);
        assert!(worker.try_receive(A_WHILE).is_none());
        worker.close();
        assert_eq!(vhost.depth("q"), 0, "{mode}");
    }
}

#[test]
fn committed_rejects_in_a_dead_letter_loop_reach_the_cap() {
    let vhost = Vhost::fresh();
    declare_dead_letter_loop(&vhost, 50);
    let damper = vhost.damper(QUICK);
    let mut worker = transacted(&damper);
    vhost.publish("q", ["poison"]);
    for _ in 0..3 {
        let delivery = worker.delivery();
        worker.send(Args::reject(delivery.tag(), false));
        commit(&mut worker);
    }
    assert_eq!(vhost.take(FAILED, 1)[0].headers["x-damper-reason"], "dead-letter-loop");
    assert!(worker.try_receive(A_WHILE).is_none());
}

#[test]
fn a_requeue_does_nothing_before_its_commit_and_a_rollback_undoes_it() {
    let (vhost, damper) = scene(&retry(1, "100ms"));
    let mut worker = transacted(&damper);
    await_topology(&vhost);
    vhost.publish("q", ["job"]);
    let tag = worker.delivery().tag();
    worker.requeue(tag);
    assert!(worker.try_receive(A_WHILE).is_none());
    roll_back(&mut worker);
    worker.ack(tag);
    commit(&mut worker);
    worker.close();
    assert_eq!((vhost.depth("q"), vhost.depth(FAILED)), (0, 0));
    assert_eq!(damper.metric("damper_rejects_total", &[]), 0.0);
}

#[test]
fn an_ack_that_is_rolled_back_can_become_a_requeue() {
    let (vhost, damper) = scene(&retry(1, "100ms"));
    let mut worker = transacted(&damper);
    vhost.publish("q", ["poison"]);
    let tag = worker.delivery().tag();
    worker.ack(tag);
    roll_back(&mut worker);
    worker.requeue(tag);
    commit(&mut worker);
    assert_eq!(texts(&vhost.take(FAILED, 1)), ["poison"]);
    assert_eq!(damper.metric("damper_acks_total", &[]), 0.0);
}

#[test]
fn a_hold_that_ends_commits_nothing_of_the_apps() {
    let (vhost, damper) = scene(&format!("{}mode = \"hold\"", retry(3, "400ms")));
    vhost.declare("results");
    let mut worker = transacted(&damper);
    vhost.publish("q", ["job"]);
    let tag = worker.delivery().tag();
    worker.requeue(tag);
    commit(&mut worker);
    worker.publish("results", "never committed");
    let early = worker.try_receive(A_WHILE);
    roll_back(&mut worker);

    // The hold ends with no further commit by the app.
    assert_eq!(early.unwrap_or_else(|| worker.delivery()).body(), "job");
    commit(&mut worker);
    assert_eq!(vhost.depth("results"), 0);
}

#[test]
fn what_was_never_committed_goes_back_to_its_queue() {
    let (vhost, damper) = scene(&retry(1, "100ms"));
    let mut worker = transacted(&damper);
    vhost.publish("q", ["acked", "requeued"]);
    let tags = [(); 2].map(|()| worker.delivery().tag());
    worker.ack(tags[0]);
    worker.requeue(tags[1]);
    worker.close();
    eventually_eq("messages in q", 2, || vhost.depth("q"));
    assert_eq!(vhost.depth(FAILED), 0);
}
