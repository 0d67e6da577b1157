//! The commands beside a running sidecar.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use damper_tests::{Answer, App, Damper, QUICK, Vhost, bodies, eventually, eventually_eq, poison_gets, sorted, stays};

use crate::fixtures::{damper, exported, fed, texts};

#[test]
fn what_a_sidecar_parks_is_replayed_with_a_fresh_count() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    // Exactly what the preflight asks for, and read on the app's queue.
    let login = vhost.user(
        r"^q\.(damper|damper-wait|damper-pause|failed)$",
        r"^(q|q\.damper|q\.damper-wait|q\.failed|amq\.default)$",
        r"^(q|q\.damper|q\.damper-wait)$",
    );
    fed(&login, "check q", "").success();
    let sidecar = Damper::start(&login, QUICK);
    let fixed = Arc::new(AtomicBool::new(false));
    let is_fixed = fixed.clone();
    let handler = move |_: &_| if is_fixed.load(Ordering::Relaxed) { Answer::Ack } else { Answer::Requeue };
    let app = App::start(&sidecar.endpoint, "q", 10, handler);
    vhost.publish("q", bodies("m", 3));
    eventually_eq("parked", 3, || vhost.depth("q.failed"));

    let export = damper(&vhost, "failed export q").success();
    damper(&vhost, "failed purge q --yes").success();
    fed(&vhost.direct, "failed import q", export).success();
    damper(&vhost, "failed replay q").success();
    eventually_eq("parked again", 3, || vhost.depth("q.failed"));
    assert_eq!(app.attempts("m"), [6, 6, 6]);

    fixed.store(true, Ordering::Relaxed);
    damper(&vhost, "failed replay q").success();
    eventually_eq("acked", bodies("m", 3), || sorted(app.acked()));
    assert!(app.seen().iter().all(|message| (message.exchange.as_str(), message.routing_key.as_str()) == ("", "q")));
    assert!(exported(&vhost, "q").is_empty());
}

#[test]
fn a_pause_holds_retries_until_a_resume_or_a_release() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    damper(&vhost, "pause q").success();
    let mut sidecar = vhost.damper(QUICK);
    let mut app = App::start(&sidecar.endpoint, "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison-1", "healthy"]);
    eventually_eq("acked", ["healthy"], || app.acked());
    stays(Duration::from_secs(2), "there is no retry", || app.attempts("poison") == [1]);
    damper(&vhost, "resume q").success();
    eventually_eq("parked", 1, || vhost.depth("q.failed"));
    assert!(damper(&vhost, "release q").failure().contains("still consumes"));

    // A sidecar that starts afresh knows of the pause before its first retry.
    app.stop();
    damper(&vhost, "pause q").success();
    sidecar.restart();
    let mut app = App::start(&sidecar.endpoint, "q", 1, poison_gets(Answer::Requeue));
    // At a prefetch of 1, the second comes only once the first is in the wait queue.
    vhost.publish("q", ["poison-2", "healthy"]);
    eventually_eq("acked", ["healthy"], || app.acked());
    app.stop();
    sidecar.kill();
    eventually("the sidecar is gone", || vhost.consumers("q.damper-wait") == 0);
    assert!(damper(&vhost, "release q").success().starts_with("Moved 1 message back"));
    assert!(texts(vhost.drain("q")).contains(&"poison-2".to_owned()));
}
