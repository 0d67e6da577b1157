//! Runs apps through one memory alarm, each twice: straight to the broker, and through a damper with default settings.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::MutexGuard;
use std::thread::sleep;
use std::time::{Duration, Instant};

use damper_tests::{Damper, PATIENCE, PrivateBroker, Vhost, bodies, eventually};
use lapin::BasicProperties;
use serde_json::{Value, json};

use crate::alarm;
use crate::app::{App, Client, QUEUE};

/// Many times `shed.after`, so that a thread that hangs cannot be mistaken for one that is refused slowly.
pub const ALARM: Duration = Duration::from_secs(12);
const RESULTS: &str = "results";
/// The apps handle 20 a second, so they are still at work when a slow machine has raised the alarm.
const JOBS: usize = 500;
/// An app that has printed this many jobs or events is in its stride.
const WARM: usize = 20;

/// An app, how to start it, and the work that it is given.
pub struct Case {
    name: &'static str,
    client: Client,
    arguments: &'static [&'static str],
    jobs: Option<JobFormat>,
}

impl Case {
    pub fn new(name: &'static str, client: Client, arguments: &'static [&'static str]) -> Self {
        Self { name, client, arguments, jobs: None }
    }

    pub fn with_jobs(self, format: JobFormat) -> Self {
        Self { jobs: Some(format), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum JobFormat {
    Text,
    Json,
    Taskiq,
}

impl JobFormat {
    fn content_type(self) -> &'static str {
        match self {
            Self::Text => "text/plain",
            Self::Json | Self::Taskiq => "application/json",
        }
    }

    fn encode(self, job: &str) -> String {
        match self {
            Self::Text => job.to_owned(),
            Self::Json => json!(job).to_string(),
            Self::Taskiq => {
                let labels = json!({ "retry_on_error": "true" });
                json!({ "task_id": job, "task_name": "bill", "labels": labels, "args": [job], "kwargs": {} })
                    .to_string()
            }
        }
    }
}

/// One process of an app, in a vhost of its own.
pub struct Run {
    name: String,
    pub app: App,
    _damper: Option<Damper>,
    vhost: Vhost,
    jobs: Option<JobFormat>,
    /// The jobs that it was given, and the events that it had sent soon after the alarm.
    expected: BTreeSet<String>,
    /// The names of what has reached `results`, in order.
    pub results: Vec<String>,
}

impl Run {
    fn start(case: &Case, vhost: Vhost, damper: Option<Damper>) -> Self {
        vhost.declare(RESULTS);
        let (route, endpoint) = match &damper {
            Some(damper) => ("through damper", &damper.endpoint),
            None => ("direct", &vhost.direct),
        };
        let app = case.client.start(endpoint, case.arguments);
        let name = format!("{}, {route}", case.name);
        Self { name, app, _damper: damper, vhost, jobs: case.jobs, expected: BTreeSet::new(), results: Vec::new() }
    }

    #[track_caller]
    fn wait_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(&format!("{self}: {what}"), || {
            assert_eq!(self.app.ended(), None, "{self}: the app ended");
            holds(self)
        });
    }

    fn wait_until_started(&mut self) {
        if self.jobs.is_some() {
            self.wait_until("it consumes", |run| run.vhost.consumers(QUEUE) > 0);
        } else {
            self.wait_until("it publishes", |run| !run.app.said("sent").is_empty());
        }
    }

    fn give_jobs(&mut self) {
        let Some(format) = self.jobs else { return };
        let jobs = bodies("job", JOBS);
        let properties = BasicProperties::default().with_content_type(format.content_type().into());
        self.vhost.publish_with("", QUEUE, &properties, jobs.iter().map(|job| format.encode(job)));
        self.expected.extend(jobs);
    }

    fn wait_until_warm(&mut self) {
        let word = if self.jobs.is_some() { "got" } else { "sent" };
        self.wait_until("it is at work", |run| run.app.said(word).len() >= WARM);
    }

    fn collect_results(&mut self) {
        let arrived = self.vhost.drain(RESULTS);
        self.results.extend(arrived.iter().map(|message| name_in(&message.body)));
    }

    fn tally(&self) -> Tally {
        let mut finished = self.app.said("done");
        finished.extend(self.results.iter().cloned());
        let distinct: BTreeSet<String> = finished.iter().cloned().collect();
        Tally {
            expected: self.expected.len(),
            missing: self.expected.difference(&distinct).count(),
            duplicates: finished.len() - distinct.len(),
        }
    }

    /// The longest that a request thread spent in one publish.
    pub fn longest_request(&self) -> Duration {
        let times = self.app.said("took").into_iter().map(|millis| Duration::from_millis(millis.parse().unwrap()));
        times.max().unwrap_or_default()
    }

    pub fn refusals(&self) -> Vec<String> {
        self.app.said("refused")
    }

    fn summary(&self) -> String {
        let Tally { expected, missing, duplicates } = self.tally();
        let mut summary = format!("{self}: {} of {expected} finished, {duplicates} twice", expected - missing);
        let longest = self.longest_request();
        if !longest.is_zero() {
            let refusals = self.refusals();
            let arrived = refusals.iter().filter(|refusal| self.results.contains(&name_in(refusal))).count();
            summary += &format!("; {} requests refused, of which {arrived} arrived", refusals.len());
            summary += &format!("; the longest took {longest:?}");
        }
        summary
    }
}

impl Display for Run {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// The job's name or the event's number, without the padding or the JSON that an app put around it.
fn name_in(body: &str) -> String {
    let text = match serde_json::from_str::<Value>(body) {
        Ok(Value::String(text)) => text,
        // NestJS wraps an event with its pattern.
        Ok(Value::Object(event)) => event["data"].as_str().unwrap().to_owned(),
        _ => body.to_owned(),
    };
    text.split(' ').next().unwrap().to_owned()
}

struct Tally {
    expected: usize,
    missing: usize,
    duplicates: usize,
}

pub struct Pair {
    pub direct: Run,
    pub proxied: Run,
}

/// The apps after the alarm. They go on running, and the broker stays this test's, until it is dropped.
pub struct Outcome<const CASES: usize> {
    pub pairs: [Pair; CASES],
    _broker: MutexGuard<'static, PrivateBroker>,
}

/// Fails unless every job finishes and every event that was not refused arrives, once each, on both routes.
/// It prints a line of figures for each run, which `--nocapture` shows.
pub fn through_one_alarm<const CASES: usize>(cases: [Case; CASES]) -> Outcome<CASES> {
    let broker = alarm::broker();
    let mut pairs = cases.map(|case| start_pair(&broker, &case));
    let mut runs: Vec<&mut Run> = pairs.iter_mut().flat_map(|pair| [&mut pair.direct, &mut pair.proxied]).collect();

    // Each step is done for all before the next, so that a quick starter does not run out of jobs.
    runs.iter_mut().for_each(|run| run.wait_until_started());
    runs.iter_mut().for_each(|run| run.give_jobs());
    runs.iter_mut().for_each(|run| run.wait_until_warm());

    broker.alarm(true);
    for run in &runs {
        assert!(run.app.said("got").len() < JOBS, "{run}: the jobs ran out before the alarm");
    }
    sleep(ALARM);
    broker.alarm(false);

    for run in &mut runs {
        expect_events_so_far(run);
    }
    assert_all_finish(&mut runs);
    Outcome { pairs, _broker: broker }
}

fn start_pair(broker: &PrivateBroker, case: &Case) -> Pair {
    let direct = Run::start(case, broker.vhost(), None);
    let vhost = broker.vhost();
    let damper = vhost.damper("");
    Pair { direct, proxied: Run::start(case, vhost, Some(damper)) }
}

/// An app that sends events never stops. This waits until it has recovered, and expects all that it has sent by then.
fn expect_events_so_far(run: &mut Run) {
    let before = run.app.said("sent").len();
    if before > 0 {
        run.wait_until("it publishes again", |run| run.app.said("sent").len() >= before + WARM);
        run.expected.extend(run.app.said("sent"));
    }
}

/// Waits for all of them before it fails, so that one app's loss does not hide another's.
fn assert_all_finish(runs: &mut [&mut Run]) {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline && runs.iter().any(|run| run.tally().missing > 0) {
        sleep(Duration::from_secs(1));
        runs.iter_mut().filter(|run| run.tally().missing > 0).for_each(|run| run.collect_results());
    }
    let mut harmed = Vec::new();
    for run in runs {
        println!("{}", run.summary());
        let tally = run.tally();
        if tally.missing > 0 || tally.duplicates > 0 {
            harmed.push(run.to_string());
        }
    }
    assert!(harmed.is_empty(), "lost or repeated work: {harmed:#?}");
}
