//! What a publisher meets in a memory alarm. Where it should be refused, the alarm lasts until it has been refused many
//! times, so an app that hangs fails the test.

use std::time::Duration;

use damper_tests::{Vhost, eventually, eventually_eq, sorted, stays};

use crate::alarm::broker;
use crate::app::{App, Client, QUEUE};

const REFUSALS: usize = 20;
/// Long enough for an app's next publish, and for its confirm to be overdue.
const OVERDUE: Duration = Duration::from_secs(5);

pub fn alarm_with_confirms(client: &Client) {
    let errors = through_an_alarm(client, "confirms", client.nack);
    assert_eq!(errors.iter().find(|error| !error.contains(client.nack)), None, "a nack leaves the channel open");
}

pub fn alarm_without_confirms(client: &Client) {
    through_an_alarm(client, "plain", client.close);
}

/// A library with no threads to hang is not nacked. Its confirm comes after the alarm.
pub fn alarm_delays_confirms(client: &Client) {
    let broker = broker();
    let vhost = broker.vhost();
    let damper = vhost.damper("");
    vhost.declare(QUEUE);
    let app = client.start(&damper.endpoint, &["flood", "confirms"]);
    eventually("the app publishes", || app.said("sent").len() > 10);

    broker.alarm(true);
    damper.await_log("the broker is in an alarm");
    stays(OVERDUE, "the app sees no error", || errors(&app).is_empty());
    broker.alarm(false);
    assert_recovers_in_order(&app, &vhost);
}

pub fn retries_through_an_alarm(client: &Client) {
    let broker = broker();
    let folder = tempfile::tempdir().unwrap();
    let vhost = broker.vhost();
    let damper = vhost.damper("");
    let tasks = ["a", "b", "c"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    client.send(&damper.endpoint, &tasks);
    let worker = client.start(&damper.endpoint, &["work"]);
    eventually("each task retries", || tasks.iter().all(|task| worker.said("retrying").contains(task)));

    broker.alarm(true);
    damper.await_log("the broker is in an alarm");
    std::thread::sleep(OVERDUE);
    broker.alarm(false);
    tasks.iter().for_each(|task| std::fs::write(task, "").unwrap());
    eventually_eq("tasks that survived", tasks, || sorted(worker.said("done")));
}

fn errors(app: &App) -> Vec<String> {
    ["closed", "publish-failed", "open-failed"].map(|word| app.said(word)).concat()
}

/// Returns every error that the app saw.
fn through_an_alarm(client: &Client, mode: &str, refusal: &str) -> Vec<String> {
    let broker = broker();
    let vhost = broker.vhost();
    let damper = vhost.damper("[shed]\nbuffer = \"1MiB\"\n");
    vhost.declare(QUEUE);
    let mut app = client.start(&damper.endpoint, &["flood", mode]);
    eventually("the app publishes", || app.said("sent").len() > 10);

    broker.alarm(true);
    eventually("the app is refused again and again", || {
        assert_eq!(app.ended(), None, "the app did not survive");
        errors(&app).iter().filter(|error| error.contains(refusal)).count() >= REFUSALS
    });
    broker.alarm(false);
    assert_recovers_in_order(&app, &vhost);
    errors(&app)
}

fn assert_recovers_in_order(app: &App, vhost: &Vhost) {
    let before = app.said("sent").len();
    eventually("the app publishes again", || app.said("sent").len() > before + 50);

    let numbers = |texts: Vec<String>| texts.iter().map(|text| leading_number(text)).collect::<Vec<_>>();
    let accepted = numbers(app.said("sent"));
    let mut stored = Vec::new();
    eventually("the last accepted message is stored", || {
        stored.extend(numbers(vhost.drain(QUEUE).into_iter().map(|message| message.body).collect()));
        stored.last() >= accepted.last()
    });
    assert!(stored.is_sorted_by(|earlier, later| earlier < later), "out of order: {stored:?}");
    assert_eq!(accepted.iter().find(|number| !stored.contains(number)), None, "accepted, but lost");
}

fn leading_number(text: &str) -> u64 {
    text.split(' ').next().unwrap().parse().unwrap()
}
