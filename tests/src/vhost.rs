//! One test's own corner of a broker.

use std::ops::Deref;
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::broker::Owner;
use crate::endpoint::escaped;
use crate::{Broker, Client, Damper, Endpoint};

/// A test may end while damper is declaring a wait queue. On RabbitMQ 4.2, deleting a quorum queue with at-least-once
/// dead-lettering as it starts can crash `rabbit_fifo_dlx_sup`, and then the node can declare no other such queue.
const DECLARES_FINISH: Duration = Duration::from_secs(5);

/// A fresh vhost, deleted with its users on drop. It derefs to a `Client` that goes straight to the broker.
pub struct Vhost {
    pub broker: Broker,
    /// Straight to the broker, with every permission.
    pub direct: Endpoint,
    client: OnceLock<Client>,
    users: Mutex<Vec<String>>,
}

impl Vhost {
    /// On the shared broker.
    pub fn fresh() -> Self {
        Self::on(&Broker::shared())
    }

    pub(crate) fn on(broker: &Broker) -> Self {
        let direct =
            Endpoint { vhost: format!("damper-test-{:012x}", fastrand::u64(..1 << 48)), ..broker.endpoint.clone() };
        broker.api("PUT", &format!("vhosts/{}", direct.vhost), json!({}));
        let vhost = Self { broker: broker.clone(), direct, client: OnceLock::new(), users: Mutex::default() };
        vhost.permit(&vhost.direct, ".*", ".*", ".*");
        vhost
    }

    pub fn name(&self) -> &str {
        &self.direct.vhost
    }

    /// Starts damper in front of this vhost's broker, with `config` as its file.
    pub fn damper(&self, config: &str) -> Damper {
        Damper::start(&self.direct, config)
    }

    /// A new user with these permission patterns. Its endpoint goes straight to the broker.
    pub fn user(&self, configure: &str, write: &str, read: &str) -> Endpoint {
        let mut users = self.users.lock().unwrap();
        let user = format!("{}-{}", self.name(), users.len());
        let password = format!("pw-{:x}", fastrand::u128(..));
        self.broker.api("PUT", &format!("users/{user}"), json!({ "password": password, "tags": "" }));
        users.push(user.clone());
        let login = Endpoint { user, password, ..self.direct.clone() };
        self.permit(&login, configure, write, read);
        login
    }

    pub fn permit(&self, login: &Endpoint, configure: &str, write: &str, read: &str) {
        let path = format!("permissions/{}/{}", self.name(), escaped(&login.user));
        self.broker.api("PUT", &path, json!({ "configure": configure, "write": write, "read": read }));
    }

    /// Sets a policy for the queues and exchanges that match `pattern`.
    pub fn policy(&self, name: &str, pattern: &str, definition: Value) {
        let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "all" });
        self.broker.api("PUT", &format!("policies/{}/{}", self.name(), escaped(name)), policy);
    }

    pub fn operator_policy(&self, name: &str, pattern: &str, definition: Value) {
        let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "queues" });
        self.broker.api("PUT", &format!("operator-policies/{}/{}", self.name(), escaped(name)), policy);
    }

    /// What `--management` takes.
    pub fn management(&self) -> &str {
        &self.broker.management
    }

    /// Gives a user tags, such as `management`.
    pub fn tag(&self, login: &Endpoint, tags: &str) {
        let user = json!({ "password": login.password, "tags": tags });
        self.broker.api("PUT", &format!("users/{}", escaped(&login.user)), user);
    }

    /// The management API's view of a queue, or `Null`. Its counts lag by seconds; `depth` does not.
    pub fn queue_info(&self, queue: &str) -> Value {
        let path = format!("queues/{}/{}", self.name(), escaped(queue));
        self.broker.try_api("GET", &path, Value::Null).unwrap_or_default()
    }

    /// The names of all queues but the sidecars' own for news, sorted.
    pub fn queues(&self) -> Vec<String> {
        crate::sorted(self.names("queues").into_iter().filter(|name| !name.starts_with("damper.news.")))
    }

    pub fn listeners_for_news(&self) -> usize {
        let bindings = self.broker.api("GET", &format!("bindings/{}", self.name()), Value::Null);
        bindings.as_array().unwrap().iter().filter(|binding| binding["source"] == "damper.news.all").count()
    }

    /// Of `queues` or `exchanges`.
    pub fn names(&self, kind: &str) -> Vec<String> {
        let all = self.broker.api("GET", &format!("{kind}/{}", self.name()), Value::Null);
        all.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
    }
}

impl Deref for Vhost {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client.get_or_init(|| Client::new(&self.direct))
    }
}

impl Drop for Vhost {
    fn drop(&mut self) {
        self.client.take();
        let users = self.users.get_mut().map(std::mem::take).unwrap_or_default();
        let paths = users.iter().map(|user| format!("users/{user}")).chain([format!("vhosts/{}", self.name())]);
        let paths = Vec::from_iter(paths);
        let broker = self.broker.clone();
        let delete_after = move |delay| {
            thread::sleep(delay);
            for path in paths {
                let _ = broker.try_api("DELETE", &path, Value::Null);
            }
        };
        match self.broker.owner {
            Owner::User => delete_after(DECLARES_FINISH),
            Owner::Script => drop(thread::spawn(move || delete_after(4 * DECLARES_FINISH))),
            Owner::Test => {}
        }
    }
}
