//! A management API that collects no metrics, and so leaves fields out or gives them as null.

use damper_tests::{Answer, App, Console, PrivateBroker, bodies, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::fixtures::{declare_queues, managed, objects, park};

#[test]
fn the_commands_and_the_console_work() {
    let broker = PrivateBroker::with_config("management_agent.disable_metrics_collector = true");
    let vhost = declare_queues(broker.vhost());
    park(&vhost, json!({}), bodies("m", 6));
    ["source", "graveyard", "fleeting"].iter().for_each(|queue| vhost.declare(queue));
    vhost.declare_with("log", json!({ "x-queue-type": "stream" }));
    vhost.policy("dlx", "^source$", json!({ "dead-letter-exchange": "", "dead-letter-routing-key": "graveyard" }));
    vhost.policy("expiry", "^fleeting$", json!({ "expires": 600_000 }));
    vhost.publish("graveyard", bodies("m", 2));
    vhost.publish("fleeting", ["m"]);
    let sidecar = vhost.damper("[retry]\nbackoff = \"10m\"");
    let _app = App::start(&sidecar.endpoint, "source", 10, |_| Answer::Requeue);
    vhost.publish("source", bodies("m", 4));
    eventually("a sidecar holds the retries", || vhost.exists("source.damper-wait"));

    let gist = |row: &Value| json!([row["queue"], row["parked"], row["waiting"], row["dead_lettered"]]);
    let expected = json!([["q", 6, 0, 0], ["source", 0, 4, 0], ["graveyard", 0, 0, 2]]);
    eventually_eq("the queues", expected, || {
        objects(managed(&vhost, "queues --json")).iter().map(gist).collect::<Value>()
    });
    assert!(managed(&vhost, "queues").stderr.contains("all the counts of 'fleeting'"));
    assert!(managed(&vhost, "failed list source --foreign").stderr.contains("dead letters in 'graveyard'"));
    assert!(managed(&vhost, "pause --match q").success().contains("are paused"));

    let console = Console::start(&vhost.direct, &["--management", vhost.management()]);
    let overview = console.call("overview", json!({}));
    assert_eq!([&overview["unlisted_because"], &overview["totals"]["parked"]], [&Value::Null, &json!(6)]);
}
