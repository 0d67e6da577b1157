//! `damper retry`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use damper_tests::{Answer, App, Endpoint, Vhost, bodies, eventually, eventually_eq, stays};

use crate::fixtures::damper;

const SLOW: &str = "[retry]\nbackoff = \"10m\"\noutage_rate = 50\n";

fn app(endpoint: &Endpoint, is_fixed: &Arc<AtomicBool>) -> App {
    let is_fixed = is_fixed.clone();
    App::start(endpoint, "q", 20, move |_| if is_fixed.load(Relaxed) { Answer::Ack } else { Answer::Requeue })
}

fn fresh_queues() -> (Vhost, Arc<AtomicBool>) {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    (vhost, Arc::default())
}

#[test]
fn it_reaches_a_sidecar_that_waits_and_one_that_holds() {
    let (vhost, is_fixed) = fresh_queues();
    let sidecars = ["", "mode = \"hold\""].map(|more| vhost.damper(&format!("{SLOW}{more}")));
    let apps = sidecars.each_ref().map(|sidecar| app(&sidecar.endpoint, &is_fixed));
    eventually("both are ready", || vhost.consumers("q") == 2 && vhost.listeners_for_news() == 2);
    vhost.publish("q", bodies("m", 30));
    let sum = |count: fn(&App) -> usize| apps.iter().map(count).sum::<usize>();
    let set_aside = || sidecars.iter().map(|it| it.metric("damper_rejects_total", &[("kind", "requeue")])).sum::<f64>();
    eventually("each has failed once", || set_aside() == 30.0 && vhost.consumers("q.damper-wait") >= 1);
    stays(Duration::from_secs(2), "they wait", || sum(|app| app.seen().len()) == 30);

    is_fixed.store(true, Relaxed);
    assert!(damper(&vhost, "retry q").success().contains("due now"));
    eventually_eq("successes", 30, || sum(|app| app.acked().len()));
}

#[test]
fn it_says_which_grant_a_sidecar_that_does_not_answer_may_lack() {
    let (vhost, is_fixed) = fresh_queues();
    let sidecar = vhost.damper(SLOW);
    let _app = app(&sidecar.endpoint_for(&vhost.user("^q", "^q", "^q")), &is_fixed);
    vhost.publish("q", ["m"]);
    eventually("it waits", || sidecar.metric("damper_waiting_messages", &[]) == 1.0);
    let said = damper(&vhost, "retry q").success();
    assert!(said.contains("1 of 1 sidecars did not answer") && said.contains("damper.news."), "{said}");
}

#[test]
fn it_names_the_grant_when_no_sidecar_answers() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let said = damper(&vhost, "retry q").success();
    assert!(said.contains("No sidecar answered") && said.contains("damper.news."), "{said}");
}

#[test]
fn it_obeys_a_pause_and_parks_nothing_while_an_outage_goes_on() {
    let (vhost, is_fixed) = fresh_queues();
    let sidecar = vhost.damper(&format!("{SLOW}max_attempts = 2\nmax_outage = \"1h\""));
    let app = app(&sidecar.endpoint, &is_fixed);
    vhost.publish("q", bodies("m", 5));
    let await_waiting = |deliveries| {
        eventually("they wait", || {
            app.seen().len() == deliveries && sidecar.metric("damper_outage_waiting_messages", &[]) == 5.0
        })
    };
    await_waiting(5);
    damper(&vhost, "retry q").success();
    await_waiting(10);
    assert!(!vhost.exists("q.failed"));

    damper(&vhost, "pause q").success();
    sidecar.await_log("retries are paused");
    is_fixed.store(true, Relaxed);
    assert!(damper(&vhost, "retry q").success().contains("Retries are paused"));
    assert_eq!(app.seen().len(), 10);
    damper(&vhost, "resume q").success();
    eventually_eq("successes", 5, || app.acked().len());
}

#[test]
fn with_no_sidecar_running_the_next_one_finds_all_due_though_they_wait_for_an_outage() {
    let (vhost, is_fixed) = fresh_queues();
    let settings = format!("{SLOW}max_attempts = 2\nmax_outage = \"1h\"");
    let first = vhost.damper(&settings);
    let failing = app(&first.endpoint, &is_fixed);
    vhost.publish("q", bodies("m", 5));
    eventually("they wait", || first.metric("damper_waiting_messages", &[]) == 5.0);
    drop((failing, first));
    eventually("the sidecar has gone", || vhost.consumers("q.damper-wait") == 0 && vhost.depth("q.damper-wait") == 5);

    assert!(damper(&vhost, "retry q").success().contains("Made 5 messages"));
    let second = vhost.damper(&settings);
    let fixed = App::start(&second.endpoint, "q", 10, |_| Answer::Ack);
    eventually_eq("successes", 5, || fixed.acked().len());
    assert!(damper(&vhost, "retry typo").failure().contains("no queue 'typo'"));
}
