//! What a publisher meets in a memory alarm. The alarm lasts until it has been refused many times, so an app that
//! hangs fails the test.

use damper_tests::{PrivateBroker, eventually};

use crate::app::{App, Client, QUEUE};

const REFUSALS: usize = 50;

pub fn alarm_with_confirms(client: &Client) {
    let app = through_an_alarm(client, "confirms", "publish-failed", client.nack);
    assert_eq!([app.said("closed"), app.said("open-failed")].concat(), [""; 0], "a nack leaves the channel open");
}

pub fn alarm_without_confirms(client: &Client) {
    through_an_alarm(client, "plain", "open-failed", client.refused_open);
}

fn through_an_alarm(client: &Client, mode: &str, refusal: &str, error: &str) -> App {
    let broker = PrivateBroker::start();
    let vhost = broker.vhost();
    let damper = vhost.damper("[shed]\nbuffer = \"1MiB\"\n");
    vhost.declare(QUEUE);
    let mut app = client.start(&damper.endpoint, &["flood", mode]);
    eventually("the app publishes", || app.said("sent").len() > 10);

    broker.alarm(true);
    eventually("the app is refused again and again", || {
        assert_eq!(app.ended(), None, "the app did not survive");
        app.said(refusal).len() >= REFUSALS
    });
    let before = app.said("sent").len();
    broker.alarm(false);
    eventually("the app publishes again", || app.said("sent").len() > before + 50);

    for word in ["closed", "publish-failed", "open-failed"] {
        app.said(word).iter().take(1).for_each(|text| println!("{word}: {text}"));
    }
    assert_eq!(app.said(refusal).iter().find(|text| !text.contains(error)), None, "expected {error}");

    let numbers = |texts: Vec<String>| texts.iter().map(|text| leading_number(text)).collect::<Vec<_>>();
    let (accepted, mut stored) = (numbers(app.said("sent")), Vec::new());
    eventually("the last accepted message is stored", || {
        stored.extend(numbers(vhost.drain(QUEUE).into_iter().map(|message| message.body).collect()));
        stored.last() >= accepted.last()
    });
    assert!(stored.is_sorted_by(|earlier, later| earlier < later), "out of order: {stored:?}");
    assert_eq!(accepted.iter().find(|number| !stored.contains(number)), None, "accepted, but lost");
    app
}

fn leading_number(text: &str) -> u64 {
    text.split(' ').next().unwrap().parse().unwrap()
}
