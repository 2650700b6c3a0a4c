//! Parses TOML or JSON into a flat list of fields with dotted names, such as `dram.capacity`.

use super::problem::{Problem, shorten};
use super::settings;
use crate::text::is_hidden;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tensortier_common::ByteSize;
use toml::de::{DeTable, DeValue};

/// The maximum size of a configuration file, and of a request body on the admin port.
pub const MAX_DOCUMENT_BYTES: ByteSize = ByteSize(1 << 20);

pub(super) struct Field {
    pub name: String,
    pub line: Option<usize>,
    /// `None` if the field's line has a syntax error.
    pub value: Option<Value>,
}

/// A configuration that is parsed but not validated. Parsing continues after a syntax error in
/// TOML, so that the problems on other lines are reported too.
#[derive(Default)]
pub struct Document {
    pub(super) path: Option<PathBuf>,
    /// The name and line of each section, including empty sections.
    pub(super) sections: Vec<(String, Option<usize>)>,
    pub(super) fields: Vec<Field>,
    pub(super) syntax_errors: Vec<Problem>,
    /// Whether the document is a file with no text, which suggests that generating it failed.
    pub(super) is_blank: bool,
}

/// The TOML parser limits the nesting of brackets and of dotted keys separately, so it can recurse
/// 6,400 levels deep. It therefore runs on a thread with a large stack.
const PARSER_STACK_BYTES: usize = 64 << 20;

/// Converts a TOML value. No setting has nested lists or tables, so those become empty.
fn to_json(value: &DeValue<'_>, is_item: bool) -> Value {
    match value {
        DeValue::Array(_) if is_item => Value::Array(Vec::new()),
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.as_str().into(), Value::from),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(items) => items.iter().map(|item| to_json(item.get_ref(), true)).collect(),
        DeValue::Table(_) => Value::Object(Default::default()),
    }
}

impl Document {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = crate::text::read(path, MAX_DOCUMENT_BYTES)?;
        Ok(Self {
            path: Some(path.into()),
            is_blank: text.trim().is_empty(),
            ..Self::toml_or_json(&text)
        })
    }

    /// Detects the format by the first character, since no TOML document starts with a brace.
    pub fn toml_or_json(text: &str) -> Self {
        if text.trim_start().starts_with('{') { Self::json(text) } else { Self::toml(text) }
    }

    fn toml(text: &str) -> Self {
        std::thread::scope(|scope| {
            let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
            match parser.spawn_scoped(scope, || Self::parse_toml(text)) {
                Ok(parsing) => parsing.join().expect("parsing does not panic"),
                Err(error) => {
                    let problem = Problem::new(format_args!("cannot start a thread: {error}"));
                    Self { syntax_errors: vec![problem], ..Self::default() }
                }
            }
        })
    }

    fn parse_toml(text: &str) -> Self {
        let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line = |offset: usize| Some(line_ends.partition_point(|&end| end < offset) + 1);
        let mut document = Self::default();
        let (sections, errors) = DeTable::parse_recoverable(text);
        let lines: Vec<_> = text.lines().collect();
        let mut lines_with_errors = BTreeSet::new();
        for error in errors {
            let line = line(error.span().map_or(0, |span| span.start));
            if lines_with_errors.insert(line) {
                let hint = line.and_then(|line| lines.get(line - 1)).map(|line| hint(line));
                let message = format!("{}{}", error.message(), hint.unwrap_or_default());
                document.syntax_errors.push(Problem { line, ..Problem::new(message) });
            }
        }
        let mut add = |name, line, value: &DeValue<'_>| {
            let value = (!lines_with_errors.contains(&line)).then(|| to_json(value, false));
            document.fields.push(Field { name, line, value });
        };
        for (section, content) in sections.get_ref() {
            match content.get_ref().as_table() {
                Some(table) if settings::is_section(section.get_ref()) => {
                    document.sections.push((section.to_string(), line(section.span().start)));
                    for (key, value) in table {
                        add(format!("{section}.{key}"), line(key.span().start), value.get_ref());
                    }
                }
                _ => add(section.to_string(), line(section.span().start), content.get_ref()),
            }
        }
        let names: BTreeMap<_, _> = document.fields.iter().map(|it| (it.line, &it.name)).collect();
        for error in &mut document.syntax_errors {
            error.field = names.get(&error.line).map(|name| shorten(name));
        }
        document
    }

    fn json(text: &str) -> Self {
        let mut document = Self::default();
        let Members(sections) = serde_json::from_str(text).unwrap_or_else(|error| {
            let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
            let problem = Problem::new(format_args!("this is not JSON: {error}{}", hint(line)));
            document.syntax_errors.push(Problem { line: Some(error.line()), ..problem });
            Members(Vec::new())
        });
        let mut add = |name, value| document.fields.push(Field { name, line: None, value });
        for (section, content) in sections {
            match content {
                Content::Table(Members(table)) if settings::is_section(&section) => {
                    for (key, value) in table {
                        add(format!("{section}.{key}"), Some(value));
                    }
                    document.sections.push((section, None));
                }
                Content::Table(_) => add(section, Some(Value::Object(Default::default()))),
                Content::Other(value) => add(section, Some(value)),
            }
        }
        document
    }
}

/// Returns advice for a line with a syntax error, if it has a character or a word that was probably
/// pasted from a web page or another format. The advice does not repeat the line, which may hold a
/// secret.
fn hint(line: &str) -> String {
    let is_typographic =
        |it: char| !it.is_ascii() && (it.is_whitespace() || is_hidden(it) || "“”‘’".contains(it));
    let marker = ["```", "//", ";"].into_iter().find(|it| line.trim_start().starts_with(it));
    let word = ["NaN", "Infinity"].into_iter().find(|it| line.contains(it));
    match (line.chars().find(|&it| is_typographic(it)), marker.or(word)) {
        (Some(found), _) => {
            format!("; replace the character {} on this line", found.escape_default())
        }
        (None, Some(found)) => format!("; {found} is not allowed here"),
        (None, None) => String::new(),
    }
}

/// The members of a JSON object, as a list, since a map would silently drop a repeated name.
struct Members<T>(Vec<(String, T)>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Content {
    Table(Members<Value>),
    Other(Value),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Members<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Members<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(member) = members.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
