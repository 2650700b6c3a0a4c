//! The errors and warnings about a configuration or a request to the admin port, with their
//! locations.

use crate::text::{escape_line, printable};
use serde::Serialize;
use std::fmt;

/// Messages and values are cut to this length, since they may quote a megabyte of input.
const MAX_CHARACTERS: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, utoipa::ToSchema)]
pub struct Problem {
    /// The dotted name of the setting, or the request's parameter.
    pub field: Option<String>,
    /// The cause and the remedy.
    pub message: String,
    /// The line of the document, counted from 1.
    pub line: Option<usize>,
    /// The value as it was given, unless it may be a secret.
    pub value: Option<String>,
    /// The file, variable or flag that gave the value.
    #[serde(skip)]
    pub source: Option<String>,
}

/// All the errors of a configuration, displayed one to a line.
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
        Self::default().with_message(message)
    }

    /// Returns a problem at the same location, with another message.
    pub fn with_message(&self, message: impl fmt::Display) -> Self {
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
            // The value is left out if the message starts by quoting it, as most do.
            if let Some(value) = self.value.as_ref().filter(|it| !self.message.starts_with(*it)) {
                write!(f, " = {}", escape_line(value))?;
            }
            f.write_str(": ")?;
        }
        f.write_str(&escape_line(&self.message))
    }
}
