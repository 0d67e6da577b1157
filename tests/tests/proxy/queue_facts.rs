//! A sidecar finds out what a queue is, and assumes the worst of what it cannot find out.

use std::net::TcpListener;
use std::time::Duration;

use damper_tests::{
    Answer, App, Client, Damper, Endpoint, Launch, Port, PrivateBroker, QUICK, Raw, Relay, Vhost, block_on, bodies,
    eventually, eventually_eq, poison_gets, sorted, stays,
};
use lapin::BasicProperties;
use serde_json::{Value, json};

use crate::incident::{A_WHILE, Dependency, FAILED, WAIT, consumer, fails_once, retry, texts};
use crate::status::queue_status;

/// Just what a consumer of `q` needs, without configure on `q` itself.
const DAMPERS_NAMES: &str = r"^(q|damper\.news)\.";
const WITH_THE_QUEUE: &str = r"^(q$|(q|damper\.news)\.)";

fn damper_asking(vhost: &Vhost, api: &str, config: &str) -> Damper {
    let launch = Launch {
        config: config.to_owned(),
        upstreams: vec![vhost.direct.upstream()],
        arguments: vec!["--management".to_owned(), api.to_owned()],
        ..Launch::default()
    };
    Damper::launch(&vhost.direct, launch)
}

pub fn damper_with_api(vhost: &Vhost, config: &str) -> Damper {
    damper_asking(vhost, vhost.management(), config)
}

#[track_caller]
fn await_note(damper: &Damper, queue: &str, field: &str, words: &str) {
    eventually(&format!("{field} says '{words}'"), || {
        queue_status(damper, queue)[field].as_str().is_some_and(|note| note.contains(words))
    });
}

/// The second of three fails once.
#[track_caller]
fn assert_order_is_kept(vhost: &Vhost, through: &Endpoint, queue: &str) {
    vhost.publish(queue, ["first", "second", "third"]);
    let handler = |message: &_| match message {
        damper_tests::Received { body, .. } if body == "second" => fails_once(message),
        _ => Answer::Ack,
    };
    let app = App::start(through, queue, 1, handler);
    eventually_eq("successes", 3, || app.acked().len());
    assert_eq!(app.acked(), ["first", "second", "third"]);
}

fn single_active(queue: &str) -> Value {
    json!({
        "x-queue-type": "quorum",
        "x-single-active-consumer": true,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": format!("{queue}.dead"),
    })
}

#[test]
fn unknown_arguments_hold_failures_and_the_status_names_the_grant() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", single_active("q"));
    let damper = vhost.damper(QUICK);
    let login = vhost.user(DAMPERS_NAMES, WITH_THE_QUEUE, WITH_THE_QUEUE);
    assert_order_is_kept(&vhost, &damper.endpoint_for(&login), "q");
    await_note(&damper, "q", "hold_reason", "grant the login configure on the queue");
    damper.await_log("failures are held, because the queue's arguments are unknown");
    assert!(!vhost.exists(WAIT));
}

#[test]
fn the_api_shows_the_arguments_to_a_login_that_may_not_declare() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let damper = damper_with_api(&vhost, &retry(3, "10m"));
    let login = vhost.user(DAMPERS_NAMES, WITH_THE_QUEUE, WITH_THE_QUEUE);
    vhost.tag(&login, "management");
    let _app = App::start(&damper.endpoint_for(&login), "q", 0, poison_gets(Answer::Requeue));
    eventually("a failure goes to the wait queue", || {
        vhost.publish("q", ["poison"]);
        vhost.exists(WAIT)
    });
    let status = queue_status(&damper, "q");
    assert_eq!((&status["hold_reason"], &status["unknown_policies"]), (&Value::Null, &Value::Null));
}

#[test]
fn a_name_that_cuts_the_brokers_refusals_short_hides_no_argument() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    for queue in [55, 120, 230].map(|length| "q".repeat(length)) {
        vhost.declare_with(&queue, single_active(&queue));
        assert_order_is_kept(&vhost, &damper.endpoint, &queue);
    }
}

#[test]
fn a_broker_with_relaxed_checks_and_no_metrics_shows_what_a_queue_is() {
    let broker = PrivateBroker::with_config(
        "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true\n\
         management_agent.disable_metrics_collector = true",
    );
    let vhost = broker.vhost();
    vhost.declare_with("q", json!({ "x-queue-type": "quorum" }));
    let blind = vhost.damper(QUICK);
    Client::new(&blind.endpoint).declare_with("q", json!({ "x-queue-type": "classic" }));
    vhost.publish("q", ["job"]);
    let app = App::start(&blind.endpoint, "q", 1, fails_once);
    eventually_eq("successes", ["job"], || app.acked());
    assert_eq!(app.seen()[1].headers["x-delivery-count"], 1);
    assert!(vhost.exists(WAIT));

    vhost.declare("quotes");
    vhost.policy("short", "^quotes$", json!({ "message-ttl": 30_000 }));
    let damper = damper_with_api(&vhost, QUICK);
    vhost.publish("quotes", ["poison"]);
    let _app = App::start(&damper.endpoint, "quotes", 1, poison_gets(Answer::Requeue));
    await_note(&damper, "quotes", "hold_reason", "TTL is under a minute");
}

#[test]
fn an_absent_silent_or_refusing_api_leaves_a_sidecar_working() {
    let absent = Port::reserve();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let vhost = Vhost::fresh();
    let untagged = vhost.user(".*", ".*", ".*");
    let apis = [
        ("absent", format!("http://{}", absent.address()), "cannot be reached"),
        ("silent", format!("http://{}", silent.local_addr().unwrap()), "does not answer"),
        ("refusing", vhost.management().to_owned(), "refused the login"),
    ];
    for (queue, api, why) in apis {
        vhost.declare(queue);
        vhost.publish(queue, ["poison", "healthy"]);
        let damper = damper_asking(&vhost, &api, QUICK);
        let app = App::start(&damper.endpoint_for(&untagged), queue, 1, poison_gets(Answer::Requeue));
        assert_eq!(texts(&vhost.take(&format!("{queue}.failed"), 1)), ["poison"]);
        assert_eq!(app.acked(), ["healthy"]);
        await_note(&damper, queue, "unknown_policies", why);
        assert!(
            !damper.log().contains(&untagged.password) && !damper.get("/status.json").1.contains(&untagged.password)
        );
    }
}

#[test]
fn the_api_is_asked_nothing_about_a_healthy_queue() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let api = TcpListener::bind("127.0.0.1:0").unwrap();
    api.set_nonblocking(true).unwrap();
    let damper = damper_asking(&vhost, &format!("http://{}", api.local_addr().unwrap()), QUICK);
    let app = App::start(&damper.endpoint, "q", 1, poison_gets(Answer::Requeue));
    vhost.publish("q", ["healthy"]);
    eventually_eq("successes", ["healthy"], || app.acked());
    stays(Duration::from_secs(2), "nobody connects to the API", || api.accept().is_err());
    vhost.publish("q", ["poison"]);
    eventually("the API is asked", || api.accept().is_ok());
}

#[test]
fn a_ttl_by_policy_expires_a_message_that_waits() {
    let vhost = Vhost::fresh();
    vhost.declare("dead");
    vhost.declare("q");
    let ttl = json!({ "message-ttl": 2000, "dead-letter-exchange": "", "dead-letter-routing-key": "dead" });
    vhost.policy("quotes", "^q$", ttl);
    let damper = damper_with_api(&vhost, &retry(3, "10m"));
    let app = App::start(&damper.endpoint, "q", 1, fails_once);
    eventually_eq("consumers", 1, || vhost.consumers("q"));
    // The first may be copied before the API has answered, and the second is held.
    for body in ["first", "second"] {
        vhost.publish("q", [body]);
        let [expired] = vhost.take("dead", 1).try_into().unwrap();
        assert_eq!((expired.body.as_str(), &expired.headers["x-death"][0]["reason"]), (body, &json!("expired")));
    }
    assert_eq!(app.acked(), [""; 0]);
}

#[test]
fn a_far_ttl_and_limit_let_failures_wait_and_the_copy_carries_the_deadline() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", json!({ "x-message-ttl": 86_400_000, "x-max-length": 100_000 }));
    let damper = vhost.damper(&retry(3, "10m"));
    vhost.publish("q", bodies("poison", 30).into_iter().chain(bodies("healthy", 20)));
    let mut app = App::start(&damper.endpoint, "q", 10, poison_gets(Answer::Requeue));
    eventually_eq("successes", 20, || app.acked().len());
    app.stop();
    drop(damper);
    let waiting = vhost.take(WAIT, 1).remove(0);
    let millis = |header: &str| waiting.headers[header].as_u64().unwrap();
    assert!((85_000_000..86_400_000).contains(&(millis("x-damper-deadline") - millis("x-damper-due-at"))));
}

#[test]
fn a_retry_on_a_queue_with_a_ttl_shows_the_app_no_expiration() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", json!({ "x-message-ttl": 86_400_000 }));
    let damper = vhost.damper(QUICK);
    vhost.publish("q", ["job"]);
    let app = App::start(&damper.endpoint, "q", 1, fails_once);
    eventually_eq("successes", ["job"], || app.acked());
    let retried = app.seen().remove(1);
    assert_eq!((retried.properties.expiration(), retried.headers), (&None, json!({ "x-damper-attempts": 1 })));
    assert!(vhost.exists(WAIT));
}

#[test]
fn a_length_limit_by_policy_still_pushes_back_in_an_outage() {
    const LIMIT: usize = 200;
    const PREFETCH: usize = 10;
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.policy("bounded", "^q$", json!({ "max-length": LIMIT, "overflow": "reject-publish" }));
    let damper = damper_with_api(&vhost, "[retry]\nbackoff = \"10m\"\nmax_outage = \"1h\"");
    let _app = App::start(&damper.endpoint, "q", PREFETCH as u16, Dependency::default().handler(Answer::Requeue));
    let channel = vhost.channel();
    block_on(channel.confirm_select(<_>::default())).unwrap();
    let is_accepted = |body: &String| {
        let publish =
            channel.basic_publish("".into(), "q".into(), <_>::default(), body.as_bytes(), BasicProperties::default());
        block_on(block_on(publish).unwrap()).unwrap().is_ack()
    };
    let mut accepted = 0;
    // Each is published only once the last has left the queue, so that the broker's own limit has no part in this.
    eventually("failures are held", || {
        accepted += usize::from(vhost.depth("q") == 0 && is_accepted(&format!("job-{accepted}")));
        queue_status(&damper, "q")["hold_reason"].as_str().is_some_and(|reason| reason.contains("length limit"))
    });
    accepted += bodies("later", 2 * LIMIT).iter().filter(|body| is_accepted(body)).count();
    assert!(accepted <= LIMIT + LIMIT / 10 + 2 * PREFETCH, "{accepted} were accepted");
}

#[test]
fn a_retry_pushes_nothing_out_of_a_queue_that_has_filled_meanwhile() {
    let vhost = Vhost::fresh();
    vhost.declare_with("q", json!({ "x-max-length": 100 }));
    let damper = vhost.damper(&retry(3, "10m"));
    let mut worker = consumer(&damper.endpoint, 1);
    vhost.publish("q", ["job", "in hand"]);
    let job = worker.delivery();
    worker.requeue(job.tag());
    assert_eq!(worker.delivery().body(), "in hand");
    vhost.publish("q", bodies("live", 100));
    damper.run(&["retry", "q", "--url", &vhost.direct.url()]).success();
    stays(A_WHILE, "the retry waits for room", || damper.metric("damper_retries_total", &[]) == 0.0);
    assert_eq!(texts(&vhost.take("q", 101)), sorted(bodies("live", 100).into_iter().chain(["job".to_owned()])));
}

#[test]
fn after_a_restart_retries_wait_to_hear_of_a_limit_by_policy() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let blind = vhost.damper(&retry(3, "10m"));
    vhost.publish("q", bodies("job", 15));
    let mut app = App::start(&blind.endpoint, "q", 0, |_| Answer::Requeue);
    crate::incident::await_waiting(&vhost, 15);
    app.stop();
    drop(blind);
    vhost.policy("bounded", "^q$", json!({ "max-length": 200 }));
    vhost.publish("q", bodies("live", 200));
    // A shorter `max_backoff` makes all that waits due at once.
    let damper = damper_with_api(&vhost, &format!("{}max_backoff = \"1ms\"", retry(3, "1ms")));
    let mut worker = consumer(&damper.endpoint, 1);
    assert_eq!(worker.delivery().body(), "live-0");
    await_note(&damper, "q", "hold_reason", "length limit");
    let all = bodies("live", 200).into_iter().skip(1).chain(bodies("job", 15));
    assert_eq!(texts(&vhost.take("q", 214)), sorted(all));
}

#[test]
fn an_expires_policy_spares_the_failed_queue_while_a_sidecar_runs() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.policy("tidy", "failed$", json!({ "expires": 6000 }));
    let damper = damper_with_api(&vhost, QUICK);
    let _app = App::start(&damper.endpoint, "q", 1, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison"]);
    eventually_eq("parked", 1.0, || damper.metric("damper_parked_total", &[]));
    // The broker looks for expired quorum queues every 5 s.
    stays(Duration::from_secs(14), "the failed queue is there", || vhost.queues().contains(&FAILED.to_owned()));
    assert_eq!(texts(&vhost.take(FAILED, 1)), ["poison"]);
}

#[test]
fn a_policy_that_would_delete_from_the_wait_queue_holds_failures() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    vhost.policy("short", "wait$", json!({ "message-ttl": 600_000 }));
    let damper = damper_with_api(&vhost, QUICK);
    let login = vhost.user(WITH_THE_QUEUE, WITH_THE_QUEUE, WITH_THE_QUEUE);
    vhost.tag(&login, "management");
    vhost.publish("q", ["job"]);
    let _app = App::start(&damper.endpoint_for(&login), "q", 1, fails_once);
    await_note(&damper, "q", "hold_reason", "a policy could delete them from the wait queue");
}

#[test]
fn queues_that_fail_together_are_declared_one_at_a_time() {
    let vhost = Vhost::fresh();
    let queues = bodies("q", 8);
    let tap = Relay::tap(&vhost.direct);
    let damper = Damper::start(&tap.endpoint, &retry(3, "10m"));
    let mut worker = Raw::connect(&damper.endpoint);
    for queue in &queues {
        vhost.declare(queue);
        vhost.publish(queue, ["poison"]);
        worker.consume(queue);
    }
    for _ in &queues {
        let delivery = worker.delivery();
        worker.requeue(delivery.tag());
    }
    // A declare is known by its arguments, and its answer by the queue's name and a count of zero.
    let count = |bytes: &[u8], pattern: &[u8]| bytes.windows(pattern.len()).filter(|window| *window == pattern).count();
    eventually("each has a wait queue", || {
        let recordings = tap.recordings();
        let asked: usize = recordings.iter().map(|it| count(&it.from_client, b"at-least-once")).sum();
        let has_answer = |queue: &&String| {
            let answer = format!("{queue}.damper-wait\0\0\0\0");
            recordings.iter().any(|it| count(&it.from_server, answer.as_bytes()) > 0)
        };
        let answered = queues.iter().filter(has_answer).count();
        assert!(asked <= answered + 1, "{asked} declares were sent when {answered} had been answered");
        answered == queues.len()
    });
}
