use std::fs::{self, File};
use std::process::{Child, Command, Stdio};

use damper_tests::{Answer, App, Client, Port, QUICK, Vhost, eventually, poison_gets, run};
use serde_json::{Value, json};
use tempfile::TempDir;

const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/alerts.yaml");

struct Prometheus {
    process: Child,
    port: Port,
    folder: TempDir,
}

impl Prometheus {
    fn scraping(target: &str) -> Self {
        let port = Port::reserve();
        let folder = TempDir::new().unwrap();
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [RULES],
            "scrape_configs": [{ "job_name": "damper", "static_configs": [{ "targets": [target] }] }],
        });
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=config", "--storage.tsdb.path=data", "--web.listen-address", &port.address()]);
        Self { process: command.current_dir(&folder).stderr(Stdio::null()).spawn().unwrap(), port, folder }
    }

    #[track_caller]
    fn await_data(&self, query: &str) {
        let server = format!("http://{}", self.port.address());
        eventually(&format!("data for {query}"), || {
            let answer = run(Command::new("promtool").args(["query", "instant", &server, query])).stdout;
            answer.lines().any(|sample| sample.contains("=>") && !sample.contains("NaN"))
        });
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("damper_"))
}

#[test]
fn every_query_of_the_dashboard_and_every_metric_of_the_rules_has_data() {
    let vhost = Vhost::fresh();
    let damper =
        vhost.damper(&format!("{QUICK}[failed]\nretention = '1h'\n[[queue]]\nmatch = 'down'\nretry.max_outage = '1h'"));
    let prometheus = Prometheus::scraping(&damper.admin.address());
    // This login may only consume, so its failures are held.
    let limited = damper.endpoint_for(&vhost.user("", "", "^held$"));
    let _apps = [(&damper.endpoint, "orders"), (&limited, "held"), (&damper.endpoint, "down")].map(|(login, queue)| {
        vhost.declare(queue);
        App::start(login, queue, 10, poison_gets(Answer::Requeue))
    });
    vhost.publish("down", ["poison"; 3]);
    prometheus.await_data("damper_build_info");
    let publisher = Client::new(&damper.endpoint);
    // A rate needs two different samples.
    for round in 1..=2 {
        ["orders", "held"].iter().for_each(|queue| publisher.publish(queue, ["poison", "fine"]));
        prometheus.await_data(&format!("damper_parked_total{{queue='orders'}} == {round}"));
    }

    let dashboard: Value = serde_json::from_str(include_str!("../../examples/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let queries: Vec<_> = targets.flatten().map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(!queries.is_empty());
    for query in queries {
        prometheus.await_data(&query.replace("$job", ".*").replace("$queue", ".*").replace("$__rate_interval", "5m"));
    }
    let listed = fs::read_to_string(RULES).unwrap() + &dashboard["templating"].to_string();
    metric_names(&listed).for_each(|name| prometheus.await_data(name));
    for alert in ["DamperParking", "DamperHoldFallback"] {
        prometheus.await_data(&format!("ALERTS{{alertname='{alert}', alertstate='firing'}}"));
    }

    let page = damper.get("/metrics").1;
    let file = prometheus.folder.path().join("metrics");
    fs::write(&file, &page).unwrap();
    run(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(file).unwrap())).success();
    for name in page.lines().filter(|line| line.starts_with("# TYPE")).flat_map(metric_names) {
        assert!(include_str!("../../docs/metrics.md").contains(&format!("`{name}`")), "{name} is not in the manual");
    }
}
