//! Whose credentials the side connection uses, and where credentials must never show.

use damper_codec::Method;
use damper_tests::{
    Answer, App, Args, Damper, Endpoint, Launch, QUICK, Raw, Relay, Vhost, eventually, eventually_eq, poison_gets,
    sorted,
};
use serde_json::{Value, json};

/// The users of damper's own connections to this vhost.
fn side_users(vhost: &Vhost) -> Vec<String> {
    let connections = vhost.broker.api("GET", &format!("vhosts/{}/connections", vhost.name()), Value::Null);
    let own = connections.as_array().unwrap().iter().filter(|entry| entry["client_properties"]["product"] == "damper");
    sorted(own.map(|entry| entry["user"].as_str().unwrap().to_owned()))
}

#[track_caller]
pub fn assert_parks(vhost: &Vhost, endpoint: &Endpoint, queue: &str) {
    vhost.declare(queue);
    vhost.publish(queue, ["poison"]);
    let _app = App::start(endpoint, queue, 1, poison_gets(Answer::Requeue));
    assert_eq!(vhost.take(&format!("{queue}.failed"), 1)[0].body, "poison");
}

fn set_password(vhost: &Vhost, login: &Endpoint, password: &str) {
    vhost.broker.api("PUT", &format!("users/{}", login.user), json!({ "password": password, "tags": "" }));
}

#[track_caller]
fn assert_keeps_secret(damper: &Damper, secrets: &[&str]) {
    let pages = ["/metrics", "/", "/status", "/readyz"].map(|path| damper.get(path).1).concat();
    let shown = damper.log() + &pages + &damper.run(&["check"]).success();
    assert!(secrets.iter().all(|secret| !shown.contains(secret)), "{shown}");
}

#[test]
fn two_logins_never_share_a_side_connection() {
    let vhost = Vhost::fresh();
    let damper = vhost.damper(QUICK);
    let strong = vhost.user(".*", ".*", ".*");
    let weak = vhost.user("", "", "^weak$");
    assert_parks(&vhost, &damper.endpoint_for(&strong), "strong");

    vhost.declare("weak");
    vhost.publish("weak", ["poison"]);
    let app = App::start(&damper.endpoint_for(&weak), "weak", 1, poison_gets(Answer::Requeue));
    eventually("the weak login's message is held", || {
        app.attempts("poison") >= vec![3] && damper.metric("damper_hold_fallbacks_total", &[]) > 0.0
    });
    assert!(!vhost.exists("weak.failed") && !vhost.exists("weak.damper-wait"));
    eventually_eq("side connections", vec![strong.user, weak.user], || side_users(&vhost));
}

#[test]
fn a_configured_login_makes_the_copies_for_an_app_that_may_only_read() {
    let vhost = Vhost::fresh();
    let folder = tempfile::tempdir().unwrap();
    let own = vhost.user(".*", ".*", ".*");
    let reader = vhost.user("", "", "^q$");
    let file = folder.path().join("password");
    std::fs::write(&file, format!("{}\n", own.password)).unwrap();
    let config = format!("{QUICK}[login]\nuser = {:?}\n", own.user);
    for (name, value) in
        [("DAMPER_LOGIN_PASSWORD", own.password.as_str()), ("DAMPER_LOGIN_PASSWORD_FILE", file.to_str().unwrap())]
    {
        let upstreams = vec![reader.upstream()];
        let variables = vec![(name.to_owned(), value.to_owned())];
        let damper =
            Damper::launch(&reader, Launch { config: config.clone(), upstreams, variables, arguments: vec![] });
        assert_parks(&vhost, &damper.endpoint, "q");
        eventually_eq("side connections", vec![own.user.clone()], || side_users(&vhost));

        // Its rights are not the app's: a purge that the broker refuses is not repeated on the wait queue.
        let mut raw = Raw::connect(&damper.endpoint);
        assert_eq!(raw.call(Args::method(50, 40).u16(0).short("q").u8(0)).close().unwrap().0, 403);
        assert!(vhost.exists("q.damper-wait"));
    }
}

#[test]
fn a_new_secret_reaches_the_side_connection_and_its_next_login() {
    const SECRET: &str = "the-renewed-secret";
    let vhost = Vhost::fresh();
    let login = vhost.user(".*", ".*", ".*");
    let tap = Relay::tap(&login);
    let damper = Damper::start(&tap.endpoint, &format!("{QUICK}[log]\nlevel = \"debug\""));
    vhost.declare("q");
    let mut raw = Raw::connect(&damper.endpoint);
    raw.consume("q");
    crate::incident::await_topology(&vhost);

    set_password(&vhost, &login, SECRET);
    raw.channel = 0;
    assert_eq!(raw.call(Args::method(10, 70).long(SECRET).short("renewal")).method(), Method::UpdateSecretOk);
    let told =
        || tap.recordings().iter().filter(|sent| String::from_utf8_lossy(&sent.from_client).contains(SECRET)).count();
    eventually_eq("connections that were told the secret", 2, told);

    eventually("the broker closes the side connection", || {
        let connections = vhost.broker.api("GET", &format!("vhosts/{}/connections", vhost.name()), Value::Null);
        let side =
            connections.as_array().unwrap().iter().find(|entry| entry["client_properties"]["product"] == "damper");
        let path = |side: &Value| {
            format!("connections/{}", side["name"].as_str().unwrap().replace(' ', "%20").replace('>', "%3E"))
        };
        side.map(|side| vhost.broker.api("DELETE", &path(side), Value::Null)).is_some()
    });
    eventually_eq("connections that were told the secret", 3, told);
    eventually("the side connection is at work again", || vhost.consumers("q.damper-wait") == 1);
    assert_keeps_secret(&damper, &[SECRET, &login.password]);
}

#[test]
fn credentials_stay_out_of_the_log_and_the_pages() {
    let vhost = Vhost::fresh();
    let login = vhost.user(".*", ".*", ".*");
    let loud = format!("{QUICK}[log]\nlevel = \"debug\"\n[trace]\nenabled = true\nbodies = true\n");
    let upstreams = vec![format!("amqp://someone:in-the-url@{}", login.address())];
    let damper = Damper::launch(&login, Launch { config: loud.clone(), upstreams, ..Launch::default() });
    assert_parks(&vhost, &damper.endpoint, "q");
    let mistaken = Endpoint { password: "a-mistyped-one".to_owned(), ..damper.endpoint.clone() };
    let refusal = Raw::dial(&mistaken).log_in(&mistaken, &["authentication_failure_close"]);
    assert_eq!(refusal.close().unwrap().0, 403);
    assert_keeps_secret(&damper, &[&login.password, &mistaken.password, "in-the-url"]);

    let damper = Damper::start(&login, &format!("{loud}[login]\nuser = {:?}\npassword = \"an-old-one\"", login.user));
    Raw::connect(&damper.endpoint).consume("q");
    damper.await_log("ACCESS_REFUSED");
    assert_keeps_secret(&damper, &[&login.password, "an-old-one"]);
}
