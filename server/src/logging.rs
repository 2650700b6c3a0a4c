//! The node's log on standard error, with a level that can be changed while the node runs.

use crate::config::LogFormat;
use crate::text::{escape_json, escape_line};
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

/// Writes to standard error with hidden characters escaped. Each write must be a whole JSON line.
struct EscapedJson;

impl Write for EscapedJson {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(escape_json(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Installs the global logger. Any field may contain text from a client, so every field is escaped
/// here, and code that logs need not escape anything.
pub fn start(level: LevelFilter, format: LogFormat) {
    let (filter, handle) = reload::Layer::new(level);
    let lines = fmt::layer().with_target(false).log_internal_errors(false);
    let escaped_fields = fmt::format::debug_fn(|line, field, value| {
        let text = escape_line(&format!("{value:?}"));
        if field.name() == "message" {
            line.write_str(&text)
        } else {
            write!(line, "{field}={text}")
        }
    });
    let lines = match format {
        LogFormat::Text => lines
            .fmt_fields(escaped_fields.delimited(" "))
            .with_ansi(io::stderr().is_terminal())
            .with_writer(io::stderr)
            .boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_writer(|| EscapedJson).boxed(),
    };
    // The object_store crate logs each retry at the info level, and a service that throttles makes
    // it retry most requests. Only its warnings and errors are kept.
    let quiet = filter_fn(|event| {
        !event.target().starts_with("object_store") || *event.level() < Level::INFO
    });
    if tracing_subscriber::registry().with(filter).with(quiet).with(lines).try_init().is_ok() {
        LEVEL.get_or_init(|| handle);
    }
}

pub fn set_level(level: LevelFilter) {
    if let Some(handle) = LEVEL.get() {
        handle.reload(level).expect("the subscriber is global");
    }
}
