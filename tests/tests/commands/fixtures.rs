//! Parks messages as a sidecar would, and runs commands on them.

use std::io::{Read, Seek, Write};
use std::process::{Child, Command, Stdio};

use damper_tests::{
    Broker, Endpoint, Ran, Raw, Received, Vhost, damper_command, eventually, eventually_eq, run, table,
};
use lapin::BasicProperties;
use serde_json::{Value, json};

/// `line` is split at spaces.
pub fn command(login: &Endpoint, line: &str) -> Command {
    command_on(&Broker::shared(), login, line)
}

/// A command that reads or moves messages stops without the policies, so it gets the management API unless its line
/// says otherwise. The others go without.
fn command_on(broker: &Broker, login: &Endpoint, line: &str) -> Command {
    let mut command = damper_command();
    // An edit that fails leaves its draft behind.
    command.args(line.split(' ')).env("AMQP_URL", login.url()).env("TMPDIR", env!("CARGO_TARGET_TMPDIR"));
    if ["failed ", "release ", "retry "].iter().any(|verb| line.starts_with(verb)) {
        command.env("AMQP_MANAGEMENT_URL", broker.management_with_login());
    }
    command
}

#[track_caller]
pub fn damper(vhost: &Vhost, line: &str) -> Ran {
    run(&mut command_on(&vhost.broker, &vhost.direct, line))
}

/// With the management API, whatever the command.
#[track_caller]
pub fn managed(vhost: &Vhost, line: &str) -> Ran {
    damper(vhost, &format!("{line} --management {}", vhost.management()))
}

/// Without it.
#[track_caller]
pub fn blind(vhost: &Vhost, line: &str) -> Ran {
    damper(vhost, &format!("{line} --management off"))
}

/// Takes every message and hands it back, as a look does.
pub fn hand_back_all(vhost: &Vhost, queue: &str) {
    let depth = vhost.depth(queue);
    let mut raw = Raw::connect(&vhost.direct);
    raw.qos(depth.try_into().unwrap());
    raw.consume(queue);
    (0..depth).for_each(|_| drop(raw.delivery()));
    raw.close();
    eventually("the messages are back", || vhost.depth(queue) == depth && vhost.consumers(queue) == 0);
}

/// Sets the policy `ops`, and waits until it has reached the queue.
pub fn impose(vhost: &Vhost, queue: &str, definition: Value) {
    vhost.policy("ops", &format!("^{queue}$"), definition.clone());
    eventually_eq("the policy", definition, || vhost.queue_info(queue)["effective_policy_definition"].clone());
}

#[track_caller]
pub fn fed(login: &Endpoint, line: &str, input: impl AsRef<[u8]>) -> Ran {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
    run(command(login, line).stdin(file))
}

/// A command in the background, killed on drop.
pub struct Running(pub Child);

impl Running {
    pub fn start(vhost: &Vhost, line: &str) -> Self {
        Self::spawn(&mut command(&vhost.direct, line))
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Waits for its first output. An export of more than a pipe holds then stands still.
    pub fn under_way(mut self) -> Self {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        self
    }

    /// Reads the rest of its output, and returns whether it succeeded.
    pub fn finishes(&mut self) -> bool {
        let mut output = self.0.stdout.take().unwrap();
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        self.succeeds()
    }

    pub fn signal(&self, signal: &str) {
        run(Command::new("sh").arg("-c").arg(format!("kill -s {signal} {}", self.0.id()))).success();
    }

    /// Waits for its end, and returns whether it succeeded.
    pub fn succeeds(&mut self) -> bool {
        eventually("the command ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().success()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A vhost with the queue `q`, and `q.failed` as damper declares it.
pub fn fresh_queues() -> Vhost {
    declare_queues(Vhost::fresh())
}

pub fn declare_queues(vhost: Vhost) -> Vhost {
    vhost.declare("q");
    vhost.declare_with("q.failed", dampers_arguments(100_000));
    vhost
}

pub fn dampers_arguments(max_messages: u64) -> Value {
    json!({
        "x-queue-type": "quorum", "x-delivery-limit": 2_000_000_000, "x-overflow": "reject-publish",
        "x-max-length": max_messages, "x-max-length-bytes": 1 << 30,
    })
}

/// The properties of a message that `q` parked long ago. `changes` sets headers, or with null removes them.
pub fn parked(changes: Value) -> BasicProperties {
    let mut headers = json!({
        "x-damper-version": 1, "x-damper-attempts": 5, "x-damper-queue": "q", "x-damper-reason": "requeue-loop",
        "x-damper-exchange": "shop", "x-damper-routing-key": "order.created", "x-damper-diagnosis": "poison",
        "x-damper-first-failed-at": "2020-01-01T00:00:00.000Z", "x-damper-last-failed-at": "2020-01-01T00:00:15.000Z",
        "x-damper-consumer": "billing", "x-damper-handling-ms": 3,
    });
    let fields = headers.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    BasicProperties::default().with_delivery_mode(2).with_headers(table(&headers))
}

pub fn park(vhost: &Vhost, changes: Value, bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    vhost.publish_with("", "q.failed", &parked(changes), bodies);
}

pub fn texts(messages: Vec<Received>) -> Vec<String> {
    messages.into_iter().map(|message| message.body).collect()
}

/// The bodies that `failed export` finds, in order.
#[track_caller]
pub fn exported(vhost: &Vhost, arguments: &str) -> Vec<String> {
    let body = |line: &str| serde_json::from_str::<Value>(line).unwrap()["body"].as_str().unwrap().to_owned();
    damper(vhost, &format!("failed export {arguments}")).success().lines().map(body).collect()
}

/// What a command prints as JSON Lines.
#[track_caller]
pub fn objects(ran: Ran) -> Vec<Value> {
    ran.success().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
