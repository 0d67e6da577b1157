//! What the user wrote, and where, before it is interpreted.

use std::fmt;

use super::value::Value;

/// Later ones beat earlier ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    File,
    Variable,
    Flag,
}

pub struct Entry {
    pub key: &'static str,
    pub value: Value,
    pub origin: Origin,
    /// `file:line`, a variable or a flag.
    pub place: String,
}

impl Entry {
    pub fn refuse(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError::at(&self.place, format_args!("{}: {problem}", self.key))
    }
}

pub struct Rule {
    pub pattern: String,
    pub place: String,
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Written {
    /// In rising order of `Origin`.
    pub entries: Vec<Entry>,
    pub rules: Vec<Rule>,
    pub warnings: Vec<String>,
}

/// The entry that decides a setting, if the user set it.
pub fn deciding<'a>(entries: &'a [Entry], key: &str) -> Option<&'a Entry> {
    entries.iter().rfind(|entry| entry.key == key)
}

/// One line with the place, the problem and the fix. It never holds a secret.
#[derive(Debug)]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn at(place: &str, problem: impl fmt::Display) -> Self {
        Self(damper_codec::text::escape_controls(&format!("{place}: {problem}")))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}
