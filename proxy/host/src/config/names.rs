//! What was probably meant by a name that is not known.

use super::settings;
use super::typos::nearest;

pub const PREFIX: &str = "DAMPER_";
/// The key of the list of rules, and the key of a rule's pattern.
pub const RULES: &str = "queue";
pub const PATTERN: &str = "match";

pub fn variable(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "_").to_ascii_uppercase())
}

pub fn sections() -> impl Iterator<Item = &'static str> {
    settings::keys().filter_map(|key| Some(key.split_once('.')?.0))
}

/// A key's section, which is empty at the top level, and its name there.
pub fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

/// The keys, in any section, whose own name is nearest.
fn namesakes(name: &str) -> Vec<&'static str> {
    let best = nearest(name, settings::keys().map(|key| split(key).1));
    settings::keys().filter(|key| Some(split(key).1) == best).collect()
}

fn names_in(section: &str) -> Vec<&'static str> {
    settings::keys().map(split).filter(|(own, _)| *own == section).map(|(_, name)| name).collect()
}

pub fn unknown_key(key: &str) -> String {
    let (section, name) = split(key);
    let siblings = names_in(section);
    let elsewhere = namesakes(name);
    let home = |key: &&str| match split(key) {
        ("", name) => format!("`{name}` at the top of the file, above the first section"),
        (section, name) => format!("`{name}` under [{section}]"),
    };
    let fix = if let Some(sibling) = nearest(name, siblings.iter().copied()) {
        format!("did you mean `{sibling}`?")
    } else if name == PATTERN {
        format!("a rule for some queues starts with [[{RULES}]]")
    } else if !elsewhere.is_empty() {
        format!("did you mean {}?", elsewhere.iter().map(home).collect::<Vec<_>>().join(" or "))
    } else if let Some(meant) = nearest(key, settings::keys()) {
        format!("did you mean {}?", home(&meant))
    } else if section.is_empty() {
        format!("the keys above the first section are {}", siblings.join(", "))
    } else {
        format!("[{section}] takes {}", siblings.join(", "))
    };
    format!("unknown key `{key}`; {fix}")
}

pub fn unknown_section(section: &str) -> String {
    let mut known: Vec<_> = sections().collect();
    known.dedup();
    let fix = match nearest(split(section).1, known.iter().copied().chain([RULES])) {
        Some(RULES) => format!("did you mean [[{RULES}]]?"),
        Some(meant) => format!("did you mean [{meant}]?"),
        None => format!("the sections are [{}] and [[{RULES}]]", known.join("], [")),
    };
    format!("unknown section [{section}]; {fix}")
}

pub fn unknown_key_in_rule(key: &str) -> String {
    let name = split(key).1;
    let meant = nearest(key, settings::queue_keys().chain([PATTERN]))
        .or_else(|| namesakes(name).into_iter().find(|meant| settings::queue_keys().any(|key| key == *meant)));
    match meant {
        Some(meant) => format!("unknown key `{key}` in a [[{RULES}]] rule; did you mean `{meant}`?"),
        None if settings::keys().any(|known| known == key) => {
            format!("`{key}` cannot be set for one queue; move it above the first [[{RULES}]]")
        }
        None => format!("unknown key `{key}` in a [[{RULES}]] rule, which takes `{PATTERN}`, `retry.*` and `failed.*`"),
    }
}

/// The real variables that this one is a near miss of: a typo, or a key without its section or in another.
pub fn variables_like(name: &str) -> Vec<String> {
    let written = name.trim_start_matches(PREFIX).to_ascii_lowercase();
    if let Some(key) = nearest(&written, settings::keys().chain(["config", RULES])) {
        return vec![variable(key)];
    }
    let bare = sections().find_map(|section| written.strip_prefix(section)?.strip_prefix('_')).unwrap_or(&written);
    let meant = settings::keys().filter(|key| split(key).1 == bare || (*key == "trace.enabled" && bare == "trace"));
    meant.map(variable).collect()
}

/// Kubernetes sets these for each Service whose name starts with `damper`.
pub fn is_service_link(name: &str) -> bool {
    let numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
    name.ends_with("_PORT")
        || name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT_")
        || name.split("_PORT_").skip(1).any(numbered)
}
