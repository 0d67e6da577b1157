//! What the engine needs of damper's settings.

use damper_policy::{Rules, Shed};

#[derive(Clone)]
pub struct Settings {
    /// Names this sidecar in the headers of its copies.
    pub service: String,
    /// Nothing is changed, declared or shed.
    pub observe: bool,
    pub rules: Rules,
    pub shed: Shed,
    /// The address of each broker node. Never empty.
    pub upstreams: Vec<String>,
    /// For deliveries that are kept in case they fail.
    pub body_memory_bytes: u64,
}

/// For tests. A sidecar's come from its configuration.
impl Default for Settings {
    fn default() -> Self {
        Self {
            service: "damper".to_owned(),
            observe: false,
            rules: Rules::default(),
            shed: Shed::default(),
            upstreams: vec!["amqp://127.0.0.1:5672".to_owned()],
            body_memory_bytes: 32 << 20,
        }
    }
}
