//! `damper pause` and `resume`, as the sidecars obey them.

use damper_tests::{Answer, App, Damper, QUICK, Received, Vhost, bodies, eventually, eventually_eq, sorted, stays};

use crate::incident::{A_WHILE, await_topology, await_waiting, declare_dead_letter_loop, fails_once, scene};

fn command(vhost: &Vhost, damper: &Damper, verb: &str) {
    damper.run(&[verb, "q", "--url", &vhost.direct.url()]).success();
}

/// For several apps, which do not see each other's deliveries.
fn fails_at_first(message: &Received) -> Answer {
    let is_first = message.body.starts_with("job") && message.headers["x-damper-attempts"].is_null();
    if is_first { Answer::Requeue } else { Answer::Ack }
}

#[test]
fn a_pause_stops_every_sidecar_and_outlasts_restarts() {
    let (vhost, first) = scene(QUICK);
    let mut sidecars = [first, vhost.damper(QUICK), vhost.damper(QUICK)];
    let apps = sidecars.each_ref().map(|damper| App::start(&damper.endpoint, "q", 5, fails_at_first));
    let acked = || sorted(apps.iter().flat_map(App::acked));
    await_topology(&vhost);
    command(&vhost, &sidecars[0], "pause");
    sidecars.iter().for_each(|damper| damper.await_log("retries are paused"));

    vhost.publish("q", bodies("job", 30));
    vhost.publish("q", ["healthy"]);
    await_waiting(&vhost, 30);
    eventually_eq("successes", ["healthy"], acked);
    assert!(sidecars.iter().all(|damper| damper.metric("damper_paused", &[("queue", "q")]) == 1.0));

    sidecars.iter_mut().for_each(Damper::restart);
    for damper in &sidecars {
        eventually_eq("notices of the pause", 2, || damper.log().matches("retries are paused").count());
    }
    stays(A_WHILE, "no retry is made", || acked() == ["healthy"]);

    command(&vhost, &sidecars[1], "resume");
    sidecars.iter().for_each(|damper| damper.await_log("retries have resumed"));
    eventually_eq("successes", sorted(bodies("job", 30).into_iter().chain(["healthy".to_owned()])), acked);
}

#[test]
fn a_pause_stops_held_retries() {
    let (vhost, damper) = scene(&format!("{QUICK}mode = \"hold\""));
    command(&vhost, &damper, "pause");
    let app = App::start(&damper.endpoint, "q", 5, fails_once);
    damper.await_log("retries are paused");
    vhost.publish("q", ["job"]);
    eventually_eq("attempts", [1], || app.attempts("job"));
    stays(A_WHILE, "no retry is made", || app.attempts("job") == [1]);
    command(&vhost, &damper, "resume");
    eventually_eq("successes", ["job"], || app.acked());
}

#[test]
fn a_pause_stops_the_apps_own_loop() {
    let vhost = Vhost::fresh();
    declare_dead_letter_loop(&vhost, 20);
    let damper = vhost.damper(QUICK);
    command(&vhost, &damper, "pause");
    let app = App::start(
        &damper.endpoint,
        "q",
        5,
        |message| {
            if message.sighting == 1 { Answer::Reject } else { Answer::Ack }
        },
    );
    damper.await_log("retries are paused");
    vhost.publish("q", bodies("job", 10));
    await_waiting(&vhost, 10);
    assert_eq!(app.attempts("job"), [1; 10]);
    command(&vhost, &damper, "resume");
    eventually("all succeed", || sorted(app.acked()) == bodies("job", 10));
}
