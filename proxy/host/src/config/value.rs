//! Values as they were written, and the kinds that they are read as.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use damper_codec::text::escape_controls;

use super::typos::nearest;

pub enum Value {
    /// From a flag or a variable, where everything is text.
    Untyped(String),
    Text(String),
    Number(f64),
    Switch(bool),
    List(Vec<Value>),
    /// A date or a table, which no setting takes.
    Other,
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Untyped(text) | Self::Text(text) => Some(text.trim()),
            _ => None,
        }
    }

    /// A number in any guise, quoted ones included.
    fn numeric(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            _ => self.text()?.replace('_', "").parse().ok(),
        }
    }

    fn number(&self) -> Result<Option<f64>, String> {
        match (self, self.numeric()) {
            (Self::Text(_), Some(number)) => Err(format!("expected a number, not text; write {number} without quotes")),
            (_, number) => Ok(number),
        }
    }

    /// The items of a list, or of comma-separated text.
    pub fn items(&self) -> Option<Vec<&str>> {
        match self {
            Self::List(items) => items.iter().map(Self::text).collect(),
            _ => Some(self.text()?.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()),
        }
    }

    pub fn is_not(&self, expected: &str) -> String {
        let found = match self {
            // A URL in the wrong setting may hold a password.
            Self::Untyped(text) | Self::Text(text) if text.contains('@') || text.contains("://") => "a URL".to_owned(),
            Self::Untyped(text) | Self::Text(text) => quoted(text),
            Self::Number(number) => number.to_string(),
            Self::Switch(on) => on.to_string(),
            Self::List(_) => "this list".to_owned(),
            Self::Other => "a table or a date".to_owned(),
        };
        format!("expected {expected}, not {found}")
    }
}

/// As a TOML string.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", escape_controls(&text.replace('\\', "\\\\").replace('"', "\\\"")))
}

pub fn quoted_list(items: &[impl ToString]) -> String {
    format!("[{}]", items.iter().map(|item| quoted(&item.to_string())).collect::<Vec<_>>().join(", "))
}

/// A kind of setting. What `show` writes as TOML, `read` takes back; it writes nothing for one that is unset.
pub trait Kind<T> {
    fn read(&self, value: &Value) -> Result<T, String>;
    fn show(&self, setting: &T) -> Option<String>;
}

pub struct Switch;

impl Kind<bool> for Switch {
    fn read(&self, value: &Value) -> Result<bool, String> {
        match value {
            Value::Switch(on) => Ok(*on),
            Value::Untyped(text) => match text.trim().to_ascii_lowercase().as_str() {
                "true" | "1" | "yes" | "on" => Ok(true),
                "false" | "0" | "no" | "off" => Ok(false),
                _ => Err(value.is_not("true or false")),
            },
            _ => Err(value.is_not("true or false without quotes")),
        }
    }

    fn show(&self, on: &bool) -> Option<String> {
        Some(on.to_string())
    }
}

/// A whole number from 1 to the one given.
pub struct Count(pub u32);

impl<T: TryFrom<u32> + ToString> Kind<T> for Count {
    fn read(&self, value: &Value) -> Result<T, String> {
        let count = value.number()?.filter(|count| count.fract() == 0.0 && (1.0..=self.0.into()).contains(count));
        let count = count.and_then(|count| T::try_from(count as u32).ok());
        count.ok_or_else(|| value.is_not(&format!("a whole number from 1 to {}", self.0)))
    }

    fn show(&self, count: &T) -> Option<String> {
        Some(count.to_string())
    }
}

pub struct Rate;

impl Kind<f64> for Rate {
    fn read(&self, value: &Value) -> Result<f64, String> {
        const RANGE: RangeInclusive<f64> = 1e-5..=1e8;
        let expected = || format!("a number of retries a second, from {} to {}", RANGE.start(), RANGE.end());
        value.number()?.filter(|rate| RANGE.contains(rate)).ok_or_else(|| value.is_not(&expected()))
    }

    fn show(&self, rate: &f64) -> Option<String> {
        Some(rate.to_string())
    }
}

/// A duration of at least the one given.
pub struct Span(pub Duration);

impl Span {
    pub const ANY: Self = Self(Duration::ZERO);
    pub const POSITIVE: Self = Self(Duration::from_millis(1));
    /// RabbitMQ's limit for a TTL. It also keeps all arithmetic on times far from overflow.
    const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

    pub fn format(span: Duration) -> String {
        let units = [("us", 1000), ("ms", 1000), ("s", 1000), ("m", 60), ("h", 60), ("d", 24)];
        if span.is_zero() { "0s".to_owned() } else { in_largest_unit(span.as_nanos(), "ns", &units) }
    }
}

impl Kind<Duration> for Span {
    fn read(&self, value: &Value) -> Result<Duration, String> {
        if let Some(number) = value.numeric().filter(|number| number.is_finite() && *number > 0.0) {
            return Err(format!("{number} has no unit; write a duration such as \"{number}s\" (ms, s, m, h or d)"));
        }
        let text = if value.numeric() == Some(0.0) { "0s" } else { value.text().unwrap_or_default() };
        // The parser would take "5M" for five months.
        if text.contains('M') {
            return Err(value.is_not("a duration with its unit in lower case (ms, s, m, h or d)"));
        }
        match humantime::parse_duration(text) {
            Ok(span) if (self.0..=Self::LONGEST).contains(&span) => Ok(span),
            Ok(_) | Err(humantime::DurationError::NumberOverflow) => Err(value.is_not(&format!(
                "a duration from {} to {}",
                Self::format(self.0),
                Self::format(Self::LONGEST)
            ))),
            Err(_) => Err(value.is_not("a duration such as \"500ms\", \"30s\", \"5m\" or \"7d\"")),
        }
    }

    fn show(&self, span: &Duration) -> Option<String> {
        Some(quoted(&Self::format(*span)))
    }
}

/// A duration, or the given word for none.
pub struct SpanOr(pub &'static str);

impl Kind<Option<Duration>> for SpanOr {
    fn read(&self, value: &Value) -> Result<Option<Duration>, String> {
        if value.text().is_some_and(|text| text.eq_ignore_ascii_case(self.0)) {
            return Ok(None);
        }
        Span::POSITIVE.read(value).map(Some).map_err(|problem| format!("{problem}; for no limit, write \"{}\"", self.0))
    }

    fn show(&self, span: &Option<Duration>) -> Option<String> {
        Some(quoted(&span.map_or(self.0.to_owned(), Span::format)))
    }
}

pub struct Size;

impl Kind<u64> for Size {
    fn read(&self, value: &Value) -> Result<u64, String> {
        let bytes = match value.numeric() {
            Some(bytes) => (bytes.fract() == 0.0).then_some(bytes as u64),
            None => value.text().and_then(|text| text.parse::<bytesize::ByteSize>().ok()).map(|size| size.as_u64()),
        };
        match bytes {
            Some(bytes @ 1..=bytesize::PIB) => Ok(bytes),
            Some(_) => Err(value.is_not("a size from 1B to 1PiB")),
            None => Err(value.is_not("a size such as \"512KiB\", \"16MiB\" or \"1GB\"")),
        }
    }

    fn show(&self, bytes: &u64) -> Option<String> {
        let units = ["KiB", "MiB", "GiB", "TiB", "PiB"].map(|unit| (unit, 1024));
        Some(quoted(&in_largest_unit((*bytes).into(), "B", &units)))
    }
}

/// Never rounds. Each of `larger` is a multiple of the unit before it.
fn in_largest_unit<'a>(mut amount: u128, mut unit: &'a str, larger: &[(&'a str, u128)]) -> String {
    for &(next, factor) in larger {
        if !amount.is_multiple_of(factor) {
            break;
        }
        amount /= factor;
        unit = next;
    }
    format!("{amount}{unit}")
}

pub struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind<T> for OneOf<T> {
    fn read(&self, value: &Value) -> Result<T, String> {
        let word = value.text().unwrap_or_default().to_ascii_lowercase();
        self.0.iter().find(|(name, _)| *name == word).map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|(name, _)| *name).collect();
            let problem = value.is_not(&format!("one of {}", names.join(", ")));
            nearest(&word, names).map_or(problem.clone(), |name| format!("{problem}; did you mean `{name}`?"))
        })
    }

    fn show(&self, chosen: &T) -> Option<String> {
        self.0.iter().find(|(_, choice)| choice == chosen).map(|(name, _)| quoted(name))
    }
}

/// Text that is not empty and passes the given check.
pub struct Text(pub fn(&str) -> Result<(), &'static str>);

impl Text {
    pub const ANY: Self = Self(|_| Ok(()));
}

impl Kind<String> for Text {
    fn read(&self, value: &Value) -> Result<String, String> {
        let text = value.text().unwrap_or_default();
        self.0(text).map_err(|expected| value.is_not(expected))?;
        if text.is_empty() { Err(value.is_not("some text in quotes")) } else { Ok(text.to_owned()) }
    }

    fn show(&self, text: &String) -> Option<String> {
        Some(quoted(text))
    }
}

impl Kind<Option<String>> for Text {
    fn read(&self, value: &Value) -> Result<Option<String>, String> {
        self.read(value).map(Some)
    }

    fn show(&self, text: &Option<String>) -> Option<String> {
        text.as_deref().map(quoted)
    }
}

pub struct File;

impl Kind<Option<PathBuf>> for File {
    fn read(&self, value: &Value) -> Result<Option<PathBuf>, String> {
        // The path is quoted in messages, and a key must never be.
        if value.text().is_some_and(|text| text.contains('\n') || text.contains("-----BEGIN")) {
            return Err("expected the path of a file, not its contents".to_owned());
        }
        let path = value.text().and_then(|text| std::path::absolute(text).ok());
        path.map(Some).ok_or_else(|| value.is_not("the path of a file"))
    }

    fn show(&self, path: &Option<PathBuf>) -> Option<String> {
        path.as_ref().map(|path| quoted(&path.to_string_lossy()))
    }
}
