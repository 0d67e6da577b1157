//! A queue has no room for a copy.

use super::*;

#[test]
fn a_full_failed_queue() {
    let (vhost, damper) = scene(&format!("{QUICK}[failed]\nmax_messages = 2"));
    vhost.publish("q", bodies("poison", 30));
    let app = App::start(&damper.endpoint, "q", 1, handler);
    await_trouble(&damper, "failed-queue-full");
    eventually_eq("attempts", [3; 30], || app.attempts("poison"));
    // At prefetch 1 a held message would block these.
    assert_copies_again(&vhost, &damper, &app);

    assert_eq!(texts(&vhost.take(FAILED, 30)), sorted(bodies("poison", 30)));
    assert_eq!(app.attempts("poison"), [3; 30]);
    assert_one_warning(&damper, "failed-queue-full");
    await_no_trouble(&damper);
}

#[test]
fn a_full_failed_queue_in_hold_mode() {
    let (vhost, damper) = scene(&format!("{QUICK}mode = \"hold\"\n[failed]\nmax_messages = 2"));
    vhost.publish("q", bodies("poison", 20));
    let app = App::start(&damper.endpoint, "q", 0, handler);
    await_trouble(&damper, "failed-queue-full");
    assert_eq!(texts(&vhost.take(FAILED, 20)), sorted(bodies("poison", 20)));
    assert_eq!(app.attempts("poison"), [3; 20]);
}

#[test]
fn a_full_wait_queue() {
    let config = format!("{}max_backoff = \"2s\"\nmax_waiting = \"1KiB\"", retry(1000, "2s"));
    let (vhost, damper) = scene(&config);
    let dependency = Dependency::default();
    let start = Instant::now();
    let app = App::start(&damper.endpoint, "q", 0, dependency.handler(Answer::Requeue));
    // The broker's limit leaves out what is in damper's window, so these are more than a window.
    let jobs = bodies(&"x".repeat(600_000), 12);
    jobs.iter().for_each(|job| vhost.publish("q", [job]));
    await_trouble(&damper, "wait-queue-full");
    eventually("failures are held", || damper.metric("damper_hold_fallbacks_total", &[]) > 0.0);
    assert_paced(app.attempts("x").into_iter().max().unwrap(), 1.0, start);

    dependency.set_up(true);
    eventually_eq("successes", 12, || app.acked().len());
    assert!(sorted(app.acked()) == sorted(jobs) && app.errors().is_empty());
    assert_one_warning(&damper, "wait-queue-full");
    await_no_trouble(&damper);
}

#[test]
fn a_full_queue_of_the_apps_keeps_its_retries_waiting() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", json!({ "x-max-length": 100, "x-overflow": "reject-publish" }));
    let damper = vhost.damper(&retry(3, "10m"));
    let mut worker = crate::incident::consumer(&damper.endpoint, 1);
    vhost.publish("q", ["job"]);
    let job = worker.delivery();
    worker.requeue(job.tag());
    vhost.publish("q", ["in hand"]);
    worker.delivery();
    vhost.publish("q", bodies("filler", 100));
    damper.run(&["retry", "q", "--url", &vhost.direct.url()]).success();
    assert_one_warning(&damper, "queue-full");
    assert_eq!(texts(&vhost.take("q", 101)), sorted(bodies("filler", 100).into_iter().chain(["job".to_owned()])));
}
