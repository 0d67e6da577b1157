//! The certificates and the logins, which a reload replaces for new connections.

use std::rc::Rc;

use damper_broker::amqp::login::Login;
use damper_host::config::Config;
use damper_host::net::{Acceptor, Dialer};

pub struct Reloadable {
    pub dialer: Dialer,
    pub acceptor: Acceptor,
    pub login: Option<Login>,
    /// For the management API.
    pub config: Rc<Config>,
}

impl Reloadable {
    pub fn new(config: &Config) -> Result<Self, String> {
        Ok(Self {
            dialer: Dialer::new(config)?,
            acceptor: Acceptor::new(config)?,
            login: config.login.clone(),
            config: Rc::new(config.clone()),
        })
    }
}
