//! The broker's management API, which alone shows policies, bindings and the list of queues.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use damper_broker::amqp::login::Login;
use damper_broker::queue::{ApiError, Level, Policies, Policy, QueueReport};
use hyper::{Method, Request, StatusCode, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use crate::config::{ApiAddress, Config, ManagementUrl, Upstream};
use crate::net::{Dialer, http};

/// Short, since a firewall that hides the default port delays every command by this much.
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

/// For one vhost.
#[derive(Clone)]
pub struct ManagementApi {
    address: ApiAddress,
    dialer: Dialer,
    authorization: String,
    vhost: String,
}

impl ManagementApi {
    /// Asks nothing yet. `login` is the one for AMQP, which serves unless the URL or the settings name another.
    pub fn new(
        url: &ManagementUrl,
        broker: &Upstream,
        vhost: &str,
        login: &Login,
        config: &Config,
    ) -> Result<Self, ApiError> {
        let refuse = |why: &str| ApiError::Refused(why.to_owned());
        let address = url.address(broker).ok_or_else(|| refuse("--management is off"))?;
        if broker.tls && !address.server.tls {
            return Err(refuse("the broker is amqps://, so the management API must be https:// to be sent a login"));
        }
        let login = address.login.as_ref().or(config.management.login.as_ref()).unwrap_or(login);
        let password = login.password().ok_or_else(|| {
            refuse("the login has no password for the management API; set management.user and management.password")
        })?;
        Ok(Self {
            dialer: Dialer::only(&address.server, config).map_err(ApiError::Refused)?,
            authorization: format!("Basic {}", BASE64_STANDARD.encode([login.user(), password].join(&b':'))),
            vhost: Self::encoded(vhost),
            address,
        })
    }

    /// As one segment of a path.
    pub fn encoded(name: &str) -> String {
        utf8_percent_encode(name, const { &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_') }).to_string()
    }

    /// Such as `queues/%2F`.
    pub fn path_in_vhost(&self, kind: &str) -> String {
        format!("{kind}/{}", self.vhost)
    }

    /// Another broker's policies would say that all is safe. `cluster` is the name that the broker gave over AMQP.
    pub async fn verify(&self, cluster: &str) -> Result<(), ApiError> {
        let answer: Value = self.require("cluster-name").await?;
        let theirs = answer["name"].as_str().unwrap_or_default();
        if theirs == cluster {
            return Ok(());
        }
        let problem = format!("belongs to the cluster '{theirs:.100}', and the broker to '{cluster:.100}'");
        Err(ApiError::Refused(self.describe(&problem)))
    }

    /// These lists are current, while what the API says of a queue's policy lags by seconds.
    pub async fn policies(&self) -> Result<Policies, ApiError> {
        let mut all = Vec::new();
        for (kind, level) in [("policies", Level::Regular), ("operator-policies", Level::Operator)] {
            let policies: Vec<Policy> = self.require(&self.path_in_vhost(kind)).await?;
            all.extend(policies.into_iter().map(|policy| policy.at_level(level)));
        }
        Ok(Policies(all))
    }

    /// `None` if there is no such queue. `query` is empty, or starts with `?`.
    pub async fn queue(&self, name: &str, query: &str) -> Result<Option<QueueReport>, ApiError> {
        self.get(&format!("{}/{}{query}", self.path_in_vhost("queues"), Self::encoded(name))).await
    }

    pub async fn require<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.get(path).await?.ok_or_else(|| self.unavailable(&format!("has no /api/{path}")))
    }

    /// `None` for a 404.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ApiError> {
        let Some(body) = self.send(Method::GET, path, String::new()).await? else { return Ok(None) };
        serde_json::from_slice(&body).map(Some).map_err(|_| self.unavailable("does not answer as RabbitMQ does"))
    }

    /// Returns the body of a success, or `None` for a 404.
    pub async fn send(&self, method: Method, path: &str, json: String) -> Result<Option<bytes::Bytes>, ApiError> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}/api/{path}", self.address.prefix))
            .header(header::HOST, self.address.authority())
            .header(header::AUTHORIZATION, &self.authorization)
            .header(header::CONTENT_TYPE, "application/json")
            .body(json);
        let exchange = async {
            let stream =
                timeout(CONNECT_PATIENCE, self.dialer.open()).await.map_err(|_| "it takes no connection")??;
            timeout(ANSWER_PATIENCE, http::exchange(stream, request?)).await.map_err(|_| "it does not answer")?
        };
        match exchange.await.map_err(|error| self.unavailable(&format!("cannot be reached ({error})")))? {
            (status, body) if status.is_success() => Ok(Some(body)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => Err(ApiError::Refused(
                self.describe("refused the login, which needs the tag 'management' and access to the vhost"),
            )),
            (status, _) => Err(self.unavailable(&format!("answered {status}"))),
        }
    }

    fn unavailable(&self, what: &str) -> ApiError {
        ApiError::Unavailable(self.describe(what))
    }

    fn describe(&self, what: &str) -> String {
        format!("the management API at {} {what}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authorization(url: &str, broker: &str, config: &Config) -> Result<String, ApiError> {
        let (broker, _) = Upstream::parse(broker).unwrap();
        let url = ManagementUrl::parse(url).unwrap();
        ManagementApi::new(&url, &broker, "/", &Login::plain(b"app", b"secret"), config).map(|api| api.authorization)
    }

    #[test]
    fn the_urls_login_beats_the_settings_and_those_the_brokers() {
        let mut config = Config::default();
        assert_eq!(authorization("auto", "amqp://rabbit", &config).unwrap(), "Basic YXBwOnNlY3JldA==");
        config.management.login = Some(Login::plain(b"a", b"b"));
        assert_eq!(authorization("auto", "amqp://rabbit", &config).unwrap(), "Basic YTpi");
        assert_eq!(authorization("http://c:d@rabbit", "amqp://rabbit", &config).unwrap(), "Basic Yzpk");
    }

    #[test]
    fn no_login_goes_in_clear_beside_a_broker_with_tls() {
        for url in ["http://rabbit:15672", "http://ops:secret@rabbit:15672"] {
            let refusal = authorization(url, "amqps://rabbit", &Config::default()).unwrap_err();
            assert!(refusal.to_string().contains("must be https://"));
        }
    }
}
