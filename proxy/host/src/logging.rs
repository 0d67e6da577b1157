//! Log lines on standard error. Values are users' text, so each event stays one line of plain characters.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use damper_codec::text::escape_controls;
use tracing::field::Field;
use tracing::{Dispatch, dispatcher};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{self, Writer};

use crate::config::{Config, Log};

/// The first call decides, for the life of the process.
pub fn init(config: &Config) {
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let _ = dispatcher::set_global_default(subscriber(config.log, colour, io::stderr));
}

fn subscriber<W: Write + 'static>(log: Log, colour: bool, output: impl Fn() -> W + Send + Sync + 'static) -> Dispatch {
    // Reporting a failed write would panic when standard error is closed.
    let builder = tracing_subscriber::fmt().with_max_level(log.level).with_target(false).log_internal_errors(false);
    if log.json {
        builder.with_ansi(false).with_writer(move || JsonLine(output())).json().flatten_event(true).into()
    } else {
        builder.with_ansi(colour).with_writer(output).fmt_fields(format::debug_fn(text_field).delimited(" ")).into()
    }
}

fn text_field(writer: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    let value = escape_controls(&format!("{value:?}"));
    if field.name() == "message" { writer.write_str(&value) } else { write!(writer, "{field}={value}") }
}

/// JSON allows DEL and the C1 controls in strings, but terminals act on them. Each write is one whole event.
struct JsonLine<W>(W);

impl<W: Write> Write for JsonLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = escape_controls(String::from_utf8_lossy(event).trim_end()) + "\n";
        self.0.write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use damper_codec::text::is_control;

    use super::*;

    const HOSTILE: &str = "a\nb\r\u{1b}[2J\u{9b}\u{7f}\u{202e}é";

    fn logged(json: bool) -> String {
        let mut file = tempfile::tempfile().unwrap();
        let output = file.try_clone().unwrap();
        let log = Log { json, level: tracing::Level::INFO };
        dispatcher::with_default(&subscriber(log, false, move || output.try_clone().unwrap()), || {
            tracing::debug!("below the level");
            tracing::warn!(text = HOSTILE, shown = %HOSTILE, "parked {HOSTILE}");
        });
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        let line = text.strip_suffix('\n').unwrap();
        assert!(!line.contains(is_control), "{line:?}");
        line.to_owned()
    }

    #[test]
    fn users_text_stays_on_one_plain_line() {
        assert!(logged(false).contains(r"WARN parked a\nb\r\u001b[2J"));
        let event: serde_json::Value = serde_json::from_str(&logged(true)).unwrap();
        assert_eq!([&event["text"], &event["shown"]], [HOSTILE; 2]);
    }
}
