//! `damper queues`.

use damper_tests::{Answer, App, Vhost, bodies, eventually, eventually_eq, run};
use serde_json::json;

use crate::fixtures::{command, damper, dampers_arguments, fresh_queues, managed, objects, park};

#[test]
fn each_kind_of_trouble_is_listed_worst_first_and_a_healthy_queue_is_not() {
    let vhost = fresh_queues();
    park(&vhost, json!({}), bodies("m", 6));
    let into = |queue| json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue });
    ["graveyard", "idle", "paused", "healthy"].iter().for_each(|queue| vhost.declare(queue));
    vhost.declare_with("source", into("graveyard"));
    vhost.declare_with("looping", into("delay"));
    vhost.declare_with(
        "delay",
        json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "looping", "x-message-ttl": 600_000 }),
    );
    vhost.declare_with("gone.failed", dampers_arguments(10));
    for (queue, count) in [("graveyard", 5), ("idle", 4), ("delay", 3), ("gone.failed", 2), ("looping", 1)] {
        vhost.publish(queue, bodies("m", count));
    }
    damper(&vhost, "pause paused").success();
    let _apps = ["healthy", "source"].map(|queue| App::start(&vhost.direct, queue, 1, |_| Answer::Ack));
    eventually("they consume", || vhost.consumers("source") == 1);
    // It delays by each message's own TTL, and feeds an app that is down.
    vhost.declare_with("later", into("idle"));

    let rows = objects(managed(&vhost, "queues --json"));
    let gist = rows.iter().map(|it| {
        json!([it["queue"], it["role"], it["parked"], it["dead_lettered"], it["waiting"], it["no_consumer"]])
    });
    let expected = json!([
        ["q", "work", 6, 0, 0, false],
        ["graveyard", "dead-letters", 0, 5, 0, false],
        ["idle", "work", 0, 0, 0, true],
        ["delay", "delay", 0, 0, 3, false],
        ["gone", "deleted", 2, 0, 0, false],
        ["looping", "work", 0, 0, 0, true],
        ["paused", "work", 0, 0, 0, false],
    ]);
    assert_eq!(gist.collect::<serde_json::Value>(), expected);
    let of_source = managed(&vhost, "queues sou*").success();
    assert!(of_source.lines().count() == 2 && of_source.contains("dead letters of source"), "{of_source}");
    assert!(managed(&vhost, "queues healthy").success().contains("No queue"));
    assert!(managed(&vhost, "queues typo").failure().contains("no queue"));

    assert!(damper(&vhost, "queues").failure().contains("name each queue"));
    let named = objects(damper(&vhost, "queues paused q --json"));
    assert_eq!([&named[0]["parked"], &named[1]["paused"]], [&json!(6), &json!(true)]);
}

#[test]
fn the_waiting_total_counts_what_every_sidecar_holds() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let sidecars = [(); 2].map(|()| vhost.damper("[retry]\nbackoff = \"10m\""));
    let _apps = sidecars.each_ref().map(|sidecar| App::start(&sidecar.endpoint, "q", 1, |_| Answer::Requeue));
    vhost.publish("q", bodies("m", 40));
    eventually_eq("the total", Some(json!(40)), || {
        objects(managed(&vhost, "queues --json")).first().map(|row| row["waiting"].clone())
    });
}

#[test]
fn a_queue_that_parks_in_a_shared_failed_queue_is_not_called_fine() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.declare_with("parking", dampers_arguments(10));
    vhost.publish("parking", ["m"]);
    let mut queues = command(&vhost.direct, &format!("queues q --json --management {}", vhost.management()));
    let rows = objects(run(queues.env("DAMPER_FAILED_QUEUE", "parking")));
    assert_eq!([&rows[0]["queue"], &rows[0]["parked"]], [&json!("parking"), &json!(1)]);
}
