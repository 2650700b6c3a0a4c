//! What is wrong with a configuration, or with a request to the admin port.

use crate::text::{escape_line, printable};
use serde::Serialize;
use std::fmt;

/// Of a message or a value, which may quote a megabyte of input.
const MAX_CHARACTERS: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, utoipa::ToSchema)]
pub struct Problem {
    /// The dotted name of the setting, or the request's parameter.
    pub field: Option<String>,
    /// The cause and the remedy.
    pub message: String,
    /// In TOML, counted from 1.
    pub line: Option<usize>,
    /// As it was given, unless it may be a secret.
    pub value: Option<String>,
    /// The file, variable or flag that set it.
    #[serde(skip)]
    pub source: Option<String>,
}

/// Errors, one line each.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Problems(pub Vec<Problem>);

pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

impl Problem {
    pub fn new(message: impl fmt::Display) -> Self {
        Self::default().saying(message)
    }

    /// The same place, with another message.
    pub fn saying(&self, message: impl fmt::Display) -> Self {
        Self { message: shorten(&message.to_string()), ..self.clone() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.source, self.line) {
            (Some(source), Some(line)) => write!(f, "{source} line {line}: ")?,
            (Some(source), None) => write!(f, "{source}: ")?,
            (None, _) => {}
        }
        if let Some(field) = &self.field {
            f.write_str(&printable(field.as_bytes()))?;
            // Most messages begin by quoting it.
            if let Some(value) = self.value.as_ref().filter(|it| !self.message.starts_with(*it)) {
                write!(f, " = {}", escape_line(value))?;
            }
            f.write_str(": ")?;
        }
        f.write_str(&escape_line(&self.message))
    }
}
