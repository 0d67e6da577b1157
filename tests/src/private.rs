//! Brokers that one test owns, and so may alarm, freeze, kill and restart. `tests/broker` does the launching.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use crate::broker::Owner;
use crate::{Broker, Endpoint, PATIENCE, Port, eventually, eventually_within, run};

fn script(verb: &str, folder: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/broker"));
    // Ctrl-C must end only the test. Its end is what makes the site clean up.
    command.arg(verb).arg(folder).process_group(0).stdin(Stdio::null());
    command
}

/// What the nodes of a cluster share. Its keeper removes them when its input ends, however this process does.
struct Site {
    folder: PathBuf,
    keeper: Child,
    _mapper: Port,
}

impl Site {
    fn open() -> Arc<Self> {
        let folder = tempfile::Builder::new().prefix("damper-broker-").tempdir().unwrap().keep();
        let mapper = Port::reserve();
        let mut command = script("site", &folder);
        let mut keeper =
            command.arg(mapper.number.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(keeper.stdout.take().unwrap()).lines().next().is_some();
        let site = Self { folder, keeper, _mapper: mapper };
        assert!(ready, "could not install RabbitMQ for a private broker; the cause is above");
        Arc::new(site)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.keeper.wait();
    }
}

/// Takes seconds to start, so use `Vhost::fresh` where it will do. It derefs to a `Broker`.
pub struct PrivateBroker {
    broker: Broker,
    /// Files that the broker must read, such as certificates, go here. It exists from `prepare` on.
    pub folder: PathBuf,
    ports: [Port; 3],
    process: Option<Child>,
    _site: Arc<Site>,
}

impl PrivateBroker {
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// `config` is appended to `rabbitmq.conf`.
    pub fn with_config(config: &str) -> Self {
        let mut broker = Self::prepare();
        broker.configure(config);
        broker.boot();
        broker
    }

    /// A broker that is not running yet: fill `folder`, then `configure` and `boot` it.
    pub fn prepare() -> Self {
        Self::node(Site::open(), "rabbit")
    }

    /// Three nodes, joined.
    pub fn cluster() -> [Self; 3] {
        let site = Site::open();
        let mut nodes = ["rabbit1", "rabbit2", "rabbit3"].map(|name| Self::node(site.clone(), name));
        let peers = nodes.iter().enumerate().map(|(index, node)| {
            format!("cluster_formation.classic_config.nodes.{} = {}\n", index + 1, node.node_name())
        });
        let peers: Vec<_> = peers.collect();
        // One at a time, each naming only those before it, so that none waits for a peer that is not up.
        for (index, node) in nodes.iter_mut().enumerate() {
            node.configure(&format!(
                "cluster_formation.peer_discovery_backend = classic_config\n{}",
                peers[..=index].concat()
            ));
            node.boot();
        }
        crate::eventually_eq("nodes in the cluster", 3, || {
            nodes[0].api("GET", "nodes", serde_json::Value::Null).as_array().map_or(0, Vec::len)
        });
        nodes
    }

    /// As the management API gives it, for example for a queue's `leader`.
    pub fn node_name(&self) -> String {
        format!("{}@localhost", self.folder.file_name().unwrap().display())
    }

    /// Takes effect at the next boot.
    pub fn configure(&self, config: &str) {
        fs::write(self.folder.join("extra.conf"), format!("{config}\n")).unwrap();
    }

    /// Starts it, on the same ports and with the data that it had.
    pub fn boot(&mut self) {
        assert!(self.process.is_none(), "the broker is running already");
        let log = File::create(self.folder.join("log")).unwrap();
        let mut command = script("node", &self.folder);
        command.args(self.ports.iter().map(|port| port.number.to_string()));
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        eventually_within(3 * PATIENCE, "the private broker starts", || {
            assert!(!self.has_ended(), "the private broker ended as it started:\n{}", self.log());
            self.log().contains("Server startup complete")
        });
    }

    /// A clean shutdown, which closes each connection with 320.
    pub fn stop(&mut self) {
        self.end("TERM");
    }

    pub fn kill(&mut self) {
        self.end("KILL");
    }

    pub fn restart(&mut self) {
        self.stop();
        self.boot();
    }

    /// SIGSTOP: its sockets stay open, and nothing answers.
    pub fn freeze(&self) {
        self.signal("STOP");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    /// Raises or clears the memory alarm, and waits until the broker has acted on that.
    pub fn alarm(&self, raised: bool) {
        self.ctl(&["set_vm_memory_high_watermark", if raised { "0.0000001" } else { "0.6" }]);
        eventually("the memory alarm changes", || {
            let log = self.log();
            (log.rfind("memory resource limit alarm set") > log.rfind("memory resource limit alarm cleared")) == raised
        });
    }

    /// Runs `rabbitmqctl`, and returns what it prints.
    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        run(script("ctl", &self.folder).args(arguments)).success()
    }

    /// Since the last boot.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap()).into_owned()
    }

    fn node(site: Arc<Site>, name: &str) -> Self {
        let folder = site.folder.join(name);
        let ports = [(); 3].map(|()| Port::reserve());
        fs::create_dir(&folder).unwrap();
        let [host, vhost, user, password] = ["127.0.0.1", "/", "guest", "guest"].map(str::to_owned);
        let endpoint = Endpoint { host, port: ports[0].number, vhost, user, password };
        let broker = Broker { endpoint, management: format!("http://{}", ports[1].address()), owner: Owner::Test };
        Self { broker, folder, ports, process: None, _site: site }
    }

    fn signal(&self, signal: &str) {
        run(script("signal", &self.folder).arg(signal)).success();
    }

    fn end(&mut self, signal: &str) {
        self.signal(signal);
        eventually("the private broker ends", || self.has_ended());
    }

    fn has_ended(&mut self) -> bool {
        if self.process.take_if(|process| process.try_wait().unwrap().is_some()).is_some() {
            // The id may be given to another process now.
            let _ = fs::remove_file(self.folder.join("pid"));
        }
        self.process.is_none()
    }
}

impl Deref for PrivateBroker {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl Drop for PrivateBroker {
    fn drop(&mut self) {
        if !self.has_ended() {
            let _ = script("signal", &self.folder).arg("KILL").status();
            crate::wait::comes_true(PATIENCE, || self.has_ended());
        }
    }
}
