//! Prints text that may contain keys or names from users, with hidden characters escaped.

use crate::text::{escape_json, escape_line};
use anyhow::Result;
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, Write};

/// Escapes every hidden character except the line breaks.
pub fn escape_lines(text: &str) -> String {
    Vec::from_iter(text.lines().map(escape_line)).join("\n")
}

/// Prints a report on standard output, as JSON or as text.
pub fn print_report<R: Serialize + Display>(report: &R, json: bool) -> Result<()> {
    let text = match json {
        true => escape_json(&serde_json::to_string_pretty(report)?),
        false => escape_lines(&report.to_string()),
    };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}
