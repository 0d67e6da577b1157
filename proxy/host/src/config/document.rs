//! Reading TOML: the file, and the rules in a variable.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::names::{self, PATTERN, RULES};
use super::settings;
use super::value::{Kind, Text, Value};
use super::written::{ConfigError, Entry, Origin, Rule, Written};

pub fn read_file(path: &Path) -> Result<Written, ConfigError> {
    let name = path.display().to_string();
    let text = read_text(path).map_err(|problem| ConfigError::at(&name, problem))?;
    let document = Document { name: &name, text: &text, origin: Origin::File };
    let table = DeTable::parse(&text).map_err(|error| document.syntax_error(&error))?;
    let mut written = Written::default();
    document.read_section("", table.get_ref(), &mut written)?;
    // The file then means the same from any working directory.
    for entry in written.entries.iter_mut().filter(|entry| entry.key.ends_with("_file")) {
        if let (Some(folder), Some(named)) = (path.parent(), entry.value.text().filter(|named| !named.is_empty())) {
            entry.value = Value::Text(folder.join(named).to_string_lossy().into_owned());
        }
    }
    Ok(written)
}

pub fn read_rules(variable: &str, text: &str) -> Result<Vec<Rule>, ConfigError> {
    let document = Document { name: variable, text: text.trim(), origin: Origin::Variable };
    let rules = DeValue::parse(document.text).map_err(|error| {
        ConfigError::at(variable, format_args!("{}; {}", error.message(), document.rules_look_like()))
    })?;
    document.read_rules(&rules)
}

pub fn read_text(path: &Path) -> Result<String, String> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err("the file is not UTF-8 text; save it as UTF-8".to_owned())
        }
        Err(error) => Err(format!("cannot read the file: {error}")),
    }
}

struct Document<'a> {
    name: &'a str,
    text: &'a str,
    origin: Origin,
}

impl Document<'_> {
    fn read_section(&self, section: &str, table: &DeTable, written: &mut Written) -> Result<(), ConfigError> {
        for (key, value, place) in self.fields(section, table) {
            let is_section = names::sections().any(|known| known == key);
            let refuse = |problem: String| Err(ConfigError::at(&place, problem));
            match (settings::keys().find(|known| *known == key), value.get_ref()) {
                (Some(key), value) => written.entries.push(self.entry(key, value, place)),
                (None, DeValue::String(_)) if key == RULES => return refuse(names::unknown_key(&key)),
                _ if key == RULES => written.rules = self.read_rules(value)?,
                (None, DeValue::Table(table)) if is_section => self.read_section(&key, table, written)?,
                _ if is_section => return refuse(format!("`{key}` is a section; write [{key}] with its keys below")),
                (None, value) if holds_tables(value) => return refuse(names::unknown_section(&key)),
                (None, _) => return refuse(names::unknown_key(&key)),
            }
        }
        Ok(())
    }

    fn read_rules(&self, rules: &Spanned<DeValue>) -> Result<Vec<Rule>, ConfigError> {
        let malformed = |value: &Spanned<_>| ConfigError::at(&self.place(value.span().start), self.rules_look_like());
        let DeValue::Array(items) = rules.get_ref() else { return Err(malformed(rules)) };
        let mut rules = Vec::new();
        for item in items {
            let DeValue::Table(table) = item.get_ref() else { return Err(malformed(item)) };
            let mut rule = Rule { pattern: String::new(), place: self.place(item.span().start), entries: Vec::new() };
            self.read_rule("", table, &mut rule)?;
            if rule.pattern.is_empty() {
                let problem = format!("this rule names no queues; add a pattern such as {PATTERN} = \"payments.*\"");
                return Err(ConfigError::at(&rule.place, problem));
            }
            rules.push(rule);
        }
        Ok(rules)
    }

    fn read_rule(&self, section: &str, table: &DeTable, rule: &mut Rule) -> Result<(), ConfigError> {
        for (key, value, place) in self.fields(section, table) {
            match (settings::queue_keys().find(|known| *known == key), value.get_ref()) {
                (Some(key), value) => rule.entries.push(self.entry(key, value, place)),
                (None, value) if key == PATTERN => {
                    let entry = self.entry(PATTERN, value, place);
                    rule.pattern = Text::ANY.read(&entry.value).map_err(|problem| entry.refuse(problem))?;
                }
                (None, DeValue::Table(table)) => self.read_rule(&key, table, rule)?,
                (None, _) => return Err(ConfigError::at(&place, names::unknown_key_in_rule(&key))),
            }
        }
        Ok(())
    }

    /// Each field's full key, value and place, in the order written.
    fn fields<'t, 'i>(&self, section: &str, table: &'t DeTable<'i>) -> Vec<(String, &'t Spanned<DeValue<'i>>, String)> {
        let mut fields: Vec<_> = table.iter().collect();
        fields.sort_by_key(|(name, _)| name.span().start);
        let key = |name: &str| if section.is_empty() { name.to_owned() } else { format!("{section}.{name}") };
        fields.into_iter().map(|(name, value)| (key(name.get_ref()), value, self.place(name.span().start))).collect()
    }

    fn entry(&self, key: &'static str, value: &DeValue, place: String) -> Entry {
        Entry { key, value: convert(value), origin: self.origin, place }
    }

    fn place(&self, offset: usize) -> String {
        match self.origin {
            Origin::File => format!("{}:{}", self.name, self.lines_before(offset) + 1),
            _ => self.name.to_owned(),
        }
    }

    fn lines_before(&self, offset: usize) -> usize {
        self.text.as_bytes()[..offset.min(self.text.len())].iter().filter(|byte| **byte == b'\n').count()
    }

    fn rules_look_like(&self) -> &'static str {
        match self.origin {
            Origin::File => "start each rule with [[queue]], in double brackets",
            _ => "write a TOML array such as [{ match = \"payments.*\", retry.max_attempts = 10 }]",
        }
    }

    /// The parser's own rendering quotes the line, which may hold a password.
    fn syntax_error(&self, error: &toml::de::Error) -> ConfigError {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.lines_before(offset)).unwrap_or_default();
        let (name, value) = line.split_once('=').map_or(("", ""), |(key, value)| (names::split(key.trim()).1, value));
        let is_known = name == PATTERN || settings::keys().any(|key| names::split(key).1 == name);
        let fix = if let Some(space) = line.chars().find(|c| c.is_whitespace() && !c.is_ascii()) {
            format!("; replace the special space U+{:04X} with a plain one", u32::from(space))
        } else if !is_known {
            "; a line is either `key = value` or a `[section]`, and each appears once".to_owned()
        } else if error.message().contains("quoted") && !value.contains(['"', '\'']) {
            format!("; write {name} = \"...\" in straight quotes")
        } else {
            format!("; check the line that sets `{name}`")
        };
        ConfigError::at(&self.place(offset), format_args!("invalid TOML: {}{fix}", error.message()))
    }
}

fn holds_tables(value: &DeValue) -> bool {
    value.is_table() || value.as_array().is_some_and(|items| items.iter().any(|item| item.get_ref().is_table()))
}

fn convert(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Integer(number) => {
            Value::Number(i128::from_str_radix(number.as_str(), number.radix()).map_or(f64::INFINITY, |n| n as f64))
        }
        DeValue::Float(number) => Value::Number(number.as_str().parse().unwrap_or(f64::NAN)),
        DeValue::Boolean(on) => Value::Switch(*on),
        DeValue::Array(items) => Value::List(items.iter().map(|item| convert(item.get_ref())).collect()),
        DeValue::Datetime(_) | DeValue::Table(_) => Value::Other,
    }
}
