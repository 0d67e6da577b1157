//! Whether a sidecar can read the policies. Its way to the management API need not be the command's.

use damper_host::config::{ApiAddress, Config, ManagementUrl};

use crate::actions::client::{Broker, Client};

pub enum SidecarApi {
    Readable,
    /// At this address, which `--management` gave and a sidecar would not find by itself.
    ReadableAt(String),
    Unreadable(String),
    Untried,
}

impl SidecarApi {
    /// It asks no address that the command was told to stay away from, or was given another in place of.
    pub(super) fn try_out(client: &Client, broker: &Broker, config: &Config) -> Self {
        let url = match (&config.management.url, broker.management.url()) {
            (ManagementUrl::Off, _) => return Self::Unreadable("management.url is off".to_owned()),
            (_, ManagementUrl::Off) => return Self::Untried,
            (ManagementUrl::Auto, ManagementUrl::At(given)) => {
                ManagementUrl::At(ApiAddress { login: None, ..given.clone() })
            }
            (configured, _) => configured.clone(),
        };
        let is_its_own = url.address(&broker.address) == config.management.url.address(&broker.address);
        let management = broker.management.elsewhere(url, &broker.address, &broker.vhost, &broker.login, config);
        match management.policies(&client.cluster_name) {
            Ok(_) if is_its_own => Self::Readable,
            Ok(_) => Self::ReadableAt(management.url().to_string()),
            Err(problem) => Self::Unreadable(problem),
        }
    }
}
