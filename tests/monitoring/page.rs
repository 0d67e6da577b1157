use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use damper_tests::{Answer, App, QUICK, Vhost, eventually, poison_gets};
use lapin::BasicProperties;
use serde_json::{Value, json};

struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Browser {
    fn open(url: &str) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring/browse.js");
        let mut process =
            Command::new("node").args([script, url]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn look(&mut self) -> Value {
        let mut line = String::new();
        writeln!(self.process.stdin.as_ref().unwrap()).and_then(|()| self.answers.read_line(&mut line)).unwrap();
        serde_json::from_str(&line).expect("the browser has ended")
    }

    fn shows(&mut self, text: &str) -> bool {
        self.look()["text"].as_str().unwrap().contains(text)
    }

    #[track_caller]
    fn await_text(&mut self, text: &str) {
        eventually(&format!("the page shows {text:?}"), || self.shows(text));
    }
}

impl Drop for Browser {
    /// Waiting closes its input.
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

#[test]
fn the_page_follows_an_incident_and_shows_names_as_text() {
    let (vhost, queue) = (Vhost::fresh(), "<img src=x onerror=alert(1)>");
    let mut damper = vhost.damper(QUICK);
    let url = format!("http://{}/", damper.admin.address());
    let mut browser = Browser::open(&url);
    browser.await_text("No app has consumed one yet");

    vhost.declare(queue);
    let app = App::start(&damper.endpoint, queue, 10, poison_gets(Answer::Requeue));
    let properties = BasicProperties::default().with_message_id("</code><script>alert(2)</script>\u{202e}".into());
    vhost.publish_with("", queue, &properties, ["poison", "fine"]);
    browser.await_text(queue);
    browser.await_text(r"</code><script>alert(2)</script>\u202e");
    eventually("both charts are drawn", || browser.look()["charts"] == 2);
    damper.run(&["pause", queue, "--url", &vhost.direct.url()]).success();
    browser.await_text("retries are paused");

    let seen = browser.look();
    assert!(seen["tags"].as_array().unwrap().iter().all(|tag| tag != "img" && tag != "script"), "{seen}");
    assert!(seen["requests"].as_array().unwrap().iter().all(|asked| asked.as_str().unwrap().starts_with(&url)));
    assert_eq!(seen["errors"], json!([]));

    drop(app);
    damper.signal("STOP");
    browser.await_text("damper is not answering");
    assert!(browser.shows(queue), "the last state stays in view");
    damper.restart();
    eventually("the page recovers", || !browser.shows("not answering"));
}
