//! A node that is down, and a management API that is slow. Every command answers, or says why, in 10 s.

use std::thread;
use std::time::{Duration, Instant};

use damper_codec::Method;
use damper_tests::{Args, Client, Endpoint, PrivateBroker, Ran, Vhost, eventually, run};
use serde_json::{Value, json};

use crate::fixtures::{command, dampers_arguments, fresh_queues, objects, park};
use crate::stand_in::{management_api, rewriting};

/// The promise, and time for a slow machine to start the processes.
const IN_TIME: Duration = Duration::from_secs(15);

/// Runs them side by side, since most of their time is spent waiting.
fn all_in_time<const N: usize>(login: &Endpoint, management: &str, lines: [&str; N]) -> [Ran; N] {
    let timed = |line: &str| {
        let start = Instant::now();
        let ran = run(command(login, line).env("AMQP_MANAGEMENT_URL", management));
        assert!(start.elapsed() < IN_TIME, "{line} took {:?}: {ran:#?}", start.elapsed());
        ran
    };
    thread::scope(|scope| lines.map(|line| scope.spawn(move || timed(line))).map(|it| it.join().unwrap()))
}

#[track_caller]
fn assert_out_of_reach(ran: Ran, queue: &str) {
    let error = ran.failure();
    assert!(error.contains(&format!("'{queue}' is out of reach")), "{error}");
}

#[test]
fn one_node_of_three_is_down() {
    let mut nodes = PrivateBroker::cluster();
    let vhost = nodes[0].vhost();
    let doomed = Client::new(&vhost.direct.via(nodes[2].endpoint.port));
    for queue in ["up", "lone", "down.damper-wait"] {
        vhost.declare(queue);
    }
    vhost.publish("down.damper-wait", ["waiting"]);
    doomed.declare("down");
    // Such a queue goes on to say that it is empty.
    let mut of_one_member = dampers_arguments(100_000);
    of_one_member["x-quorum-initial-group-size"] = 1.into();
    doomed.declare_with("lone.failed", of_one_member);
    doomed.publish("lone.failed", ["parked"]);
    run(&mut command(&vhost.direct.via(nodes[2].endpoint.port), "resume up")).success();
    drop(doomed);
    nodes[2].kill();
    eventually("the cluster notices", || {
        let listed = vhost.broker.api("GET", &format!("queues/{}?disable_stats=true", vhost.name()), Value::Null);
        listed.as_array().unwrap().iter().any(|queue| queue["name"] == "down" && queue["state"] != "running")
    });

    for management in [vhost.management(), "off"] {
        let lines = ["queues up down --json", "pause up", "retry up", "audit", "release down", "failed list down"];
        let [queues, pause, retry, audit, release, list] = all_in_time(&vhost.direct, management, lines);
        assert_eq!(objects(queues)[0]["unreachable"], json!(["down"]));
        for done in [pause, retry] {
            assert!(done.status.success() && done.stderr.contains("'damper.audit' is out of reach"), "{done:#?}");
        }
        assert_out_of_reach(audit, "damper.audit");
        assert_out_of_reach(release, "down");
        assert_out_of_reach(list, "down");
    }
    let [release, list, check] = all_in_time(&vhost.direct, "off", ["release lone", "failed list lone", "check down"]);
    assert_out_of_reach(release, "lone.failed");
    assert_out_of_reach(list, "lone.failed");
    assert_out_of_reach(check, "down");
    assert_eq!(vhost.depth("down.damper-wait"), 1);
    assert!(vhost.queues().contains(&"lone.failed".to_owned()));
}

/// RabbitMQ 3.10 answers at once for a queue whose node is down, with a 404.
fn with_every_absent_queue_down(method: &[u8]) -> Option<Args> {
    let Method::ChannelClose(close) = Method::parse(method).ok()? else { return None };
    let text = "NOT_FOUND - home node 'rabbit@b' of durable queue 'x' in vhost '/' is down or inaccessible";
    close.reason().starts_with("NOT_FOUND - no queue").then(|| Args::method(20, 40).u16(404).short(text).u32(0))
}

#[test]
fn a_404_for_a_node_that_is_down_is_no_absence() {
    let vhost = Vhost::fresh();
    vhost.declare("q.damper-wait");
    vhost.publish("q.damper-wait", ["waiting"]);
    let (login, _relay) = rewriting(&vhost, with_every_absent_queue_down);
    let lines = ["audit", "release q", "failed list q", "retry q", "queues q --json"];
    let [audit, release, list, retry, queues] = all_in_time(&login, "off", lines);
    assert_out_of_reach(audit, "damper.audit");
    assert_out_of_reach(release, "q");
    assert_out_of_reach(list, "q.failed");
    assert_out_of_reach(retry, "q");
    assert_eq!(objects(queues)[0]["unreachable"], json!(["q", "q.failed"]));
    assert_eq!((vhost.queues(), vhost.depth("q.damper-wait")), (vec!["q.damper-wait".to_owned()], 1));
}

#[test]
fn a_slow_or_silent_api_is_given_up_on() {
    let ask_an_api_that_takes = |delay| {
        let vhost = fresh_queues();
        park(&vhost, json!({}), ["parked"]);
        ["a", "b", "c"].iter().for_each(|queue| vhost.declare(queue));
        let broker = vhost.broker.clone();
        let api = management_api(move |path| {
            thread::sleep(delay);
            broker.try_api("GET", path, Value::Null).ok()
        });
        let lines = ["queues", "queues q --json", "check q a b c", "failed list q"];
        let [all, named, check, list] = all_in_time(&vhost.direct, &api.url(), lines);
        assert!(all.status.success() || all.stderr.contains("too slow"), "{all:#?}");
        assert_eq!(objects(named)[0]["parked"], 1);
        assert!(list.failure().contains("too slow"));
        assert!(check.success().contains("too slow"));
    };
    thread::scope(|scope| {
        for seconds in [2, 30] {
            scope.spawn(move || ask_an_api_that_takes(Duration::from_secs(seconds)));
        }
    });
}
