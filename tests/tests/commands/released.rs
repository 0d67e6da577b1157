//! Files that damper 0.1.0 wrote. They are never edited: a new format gets a new file beside them.

use std::collections::BTreeSet;

use damper_tests::{Answer, App, QUICK, Vhost, damper_command, eventually, eventually_eq, poison_gets, run};
use serde_json::Value;

use crate::fixtures::{damper, fed, fresh_queues};
use crate::stand_in::http_server;

const EXPORT: &str = include_str!("released/export-1.jsonl");
const STATUS: &str = include_str!("released/status-1.json");

/// The path of each field that has a value, with the value's type.
fn fields(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        Value::Object(object) => {
            object.iter().flat_map(|(key, inner)| fields(inner, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) => items.iter().flat_map(|inner| fields(inner, path)).collect(),
        Value::Null => BTreeSet::new(),
        Value::Bool(_) => [format!("{path}: flag")].into(),
        Value::Number(_) => [format!("{path}: number")].into(),
        Value::String(_) => [format!("{path}: text")].into(),
    }
}

#[test]
fn an_export_of_version_1_is_imported_exported_and_replayed() {
    let vhost = fresh_queues();
    fed(&vhost.direct, "failed import q", EXPORT).success();
    // `import` does not keep the exchange of a message that damper did not park.
    let expected = EXPORT
        .replace(r#""exchange":"","routing_key":"q.failed""#, r#""exchange":"q.damper","routing_key":"q.failed""#);
    for _ in 0..2 {
        assert_eq!(damper(&vhost, "failed export q --all").success(), expected);
    }
    damper(&vhost, "failed replay q").success();
    let back = vhost.take("q", 2);
    assert_eq!([&back[0].data[..], &back[1].data], [&b"poison {\"order\":1}"[..], b"poison \xff\xfe"]);
    assert_eq!(back[0].properties.expiration().as_ref().unwrap().as_str(), "600000");
}

#[test]
fn the_status_of_another_release_is_refused_by_name_and_still_printed_as_json() {
    let sidecar = http_server(|path| (path == "/status.json").then(|| serde_json::from_str(STATUS).unwrap()));
    let admin = format!("127.0.0.1:{}", sidecar.port);
    let refusal = run(damper_command().args(["status", "--admin", &admin])).failure();
    assert!(refusal.contains("another release"), "{refusal}");
    assert!(run(damper_command().args(["status", "--json", "--admin", &admin])).success().contains("billing"));
}

#[test]
fn the_status_keeps_every_field_of_version_1() {
    let vhost = Vhost::fresh();
    vhost.declare("q");
    let sidecar = vhost.damper(QUICK);
    let _app = App::start(&sidecar.endpoint, "q", 10, poison_gets(Answer::Requeue));
    vhost.publish("q", ["poison", "healthy"]);
    eventually("the message is parked", || vhost.depth("q.failed") == 1);
    let released = fields(&serde_json::from_str(STATUS).unwrap(), "");
    eventually_eq("fields that are gone", BTreeSet::new(), || {
        let status: Value = serde_json::from_str(&sidecar.get("/status.json").1).unwrap();
        assert_eq!(status["version"], 1);
        &released - &fields(&status, "")
    });
}
