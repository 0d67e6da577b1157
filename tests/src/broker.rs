//! A running broker and its management API.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::http::Request;

use crate::endpoint::escaped;
use crate::{Endpoint, PATIENCE, Vhost};

#[derive(Clone)]
pub struct Broker {
    /// An administrator's login.
    pub endpoint: Endpoint,
    pub(crate) management: String,
    pub(crate) owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    User,
    /// `tests/broker`, which removes it after the tests.
    Script,
    Test,
}

impl Broker {
    /// The broker that all tests share. It may be the user's own: change nothing on it outside a `Vhost`.
    pub fn shared() -> Self {
        let endpoint = Endpoint::from_environment().unwrap_or_else(|problem| panic!("{problem}"));
        let management = std::env::var("TEST_MANAGEMENT_URL")
            .unwrap_or_else(|_| format!("http://{}:{}", endpoint.host, u32::from(endpoint.port) + 10_000));
        let owner = if std::env::var_os("TEST_BROKER_IS_THROWAWAY").is_some() { Owner::Script } else { Owner::User };
        Self { endpoint, management: management.trim_end_matches('/').to_owned(), owner }
    }

    pub fn vhost(&self) -> Vhost {
        Vhost::on(self)
    }

    /// What `--management` takes, for an AMQP login that may not use the API itself.
    pub fn management_with_login(&self) -> String {
        let login = format!("://{}:{}@", escaped(&self.endpoint.user), escaped(&self.endpoint.password));
        self.management.replacen("://", &login, 1)
    }

    /// Such as `(4, 2)`.
    pub fn version(&self) -> (u32, u32) {
        let overview = self.api("GET", "overview", Value::Null);
        let mut parts = overview["rabbitmq_version"].as_str().unwrap().split('.').map(|part| part.parse().unwrap());
        (parts.next().unwrap(), parts.next().unwrap())
    }

    /// Calls `/api/{path}`. `Null` stands for no body, both ways.
    #[track_caller]
    pub fn api(&self, verb: &str, path: &str, body: Value) -> Value {
        match self.try_api(verb, path, body) {
            Ok(answer) => answer,
            Err(problem) => panic!("{verb} /api/{path}: {problem}"),
        }
    }

    pub fn try_api(&self, verb: &str, path: &str, body: Value) -> Result<Value, String> {
        let login = BASE64_STANDARD.encode(format!("{}:{}", self.endpoint.user, self.endpoint.password));
        let request = Request::builder()
            .method(verb)
            .uri(format!("{}/api/{path}", self.management))
            .header("authorization", format!("Basic {login}"))
            .header("content-type", "application/json")
            .body(if body.is_null() { String::new() } else { body.to_string() });
        match http(request.map_err(|error| format!("TEST_MANAGEMENT_URL: {error}"))?) {
            Ok((200..300, text)) => Ok(serde_json::from_str(&text).unwrap_or_default()),
            Ok((401, _)) => Err("the login was refused; the tests need a user with the administrator tag".to_owned()),
            Ok((status, text)) => Err(format!("{status} {text}")),
            Err(error) => Err(format!("{error}; if the management API is elsewhere, set TEST_MANAGEMENT_URL")),
        }
    }
}

/// The status and the body.
pub(crate) fn http(request: Request<String>) -> Result<(u16, String), ureq::Error> {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
    let mut response = config.build().new_agent().run(request)?;
    Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
}
