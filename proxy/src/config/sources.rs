//! Flags, variables and the file.

use std::fmt;
use std::path::PathBuf;

use super::{Config, Upstream};

#[derive(Clone, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    /// Each flag's name, the key that it sets, and its value.
    pub flags: Vec<(&'static str, &'static str, String)>,
}

#[derive(Debug)]
pub struct ConfigError(String);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Sources {
    pub fn load(&self) -> Result<Config, ConfigError> {
        if self.file.is_some() {
            return Err(ConfigError("--config is not supported yet".to_owned()));
        }
        let mut config = Config::default();
        for (flag, key, value) in &self.flags {
            match *key {
                "listen" => config.listen.clone_from(value),
                "admin" => config.admin.clone_from(value),
                "upstream" => config.upstreams = vec![Upstream::parse(value).map_err(ConfigError)?.0],
                _ => return Err(ConfigError(format!("{flag} is not supported yet"))),
            }
        }
        Ok(config)
    }
}
