//! Prints the settings: the values in effect as JSON, and the defaults as a commented TOML file.

use super::node::Config;
use super::settings::{SETTINGS, Setting, Unset, section_of};
use serde_json::{Map, Value};
use std::fmt::Write;

const COMMENT_WIDTH: usize = 98;

impl Setting {
    fn field(&self) -> Option<&'static str> {
        self.name.split_once('.').map(|(_, field)| field)
    }

    /// Returns the default in TOML, or an example if the default is not a fixed value.
    fn sample(&self) -> String {
        match (self.unset, (self.show)(&Config::default())) {
            (Unset::Required { example } | Unset::Described { example, .. }, _) => example.into(),
            (Unset::DefaultSize, Some(bytes)) => {
                let size = tensortier_common::ByteSize(bytes.as_u64().expect("it is a size"));
                format!("\"{}\"", size.to_string().replace(' ', ""))
            }
            (_, value) => value.expect("it has a default").to_string(),
        }
    }

    fn description(&self) -> String {
        let live = if self.is_live() { " It can be changed while the node runs." } else { "" };
        format!("{}{live}", self.help)
    }

    /// A row of the table in `docs/configuration.md`.
    #[cfg(test)]
    pub(super) fn row(&self) -> String {
        let flag = self.flag.map(|flag| format!(", `--{flag}`")).unwrap_or_default();
        let default = match self.unset {
            Unset::Required { .. } => format!("required in `[{}]`", section_of(self.name)),
            Unset::Described { meaning, .. } => meaning.into(),
            _ => format!("`{}`", self.sample().trim_matches('"')),
        };
        format!("| `{}`{flag} | {default} | {} |\n", self.name, self.description())
    }
}

/// Appends `prose` to `text` as wrapped comment lines.
fn comment(text: &mut String, prose: &str) {
    let mut line = String::from("##");
    for word in prose.split(' ') {
        if line.len() + word.len() >= COMMENT_WIDTH {
            *text += &(std::mem::replace(&mut line, "##".into()) + "\n");
        }
        line.extend([" ", word]);
    }
    *text += &(line + "\n");
}

impl Config {
    /// Returns the settings that are set, by section. The result is itself a valid configuration.
    /// It holds no secret, since settings only name the files of secrets.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut sections = Map::new();
        for setting in SETTINGS.iter().filter(|it| self.has_section(section_of(it.name))) {
            let Some(value) = (setting.show)(self) else { continue };
            let section = sections.entry(section_of(setting.name)).or_insert(Value::Null);
            match setting.field() {
                Some(field) => section[field] = value,
                None => *section = value,
            }
        }
        sections
    }

    /// Returns the output of `config default`. Explanations start with `##`, and the lines that a
    /// user may uncomment start with `#`.
    pub fn commented_default() -> String {
        let mut text = String::new();
        let mut current = "";
        comment(
            &mut text,
            "A tensortier node. Uncomment what you want to change, with its section.",
        );
        for setting in SETTINGS {
            let section = section_of(setting.name);
            if std::mem::replace(&mut current, section) != section {
                let off = if Self::default().has_section(section) { "" } else { "# " };
                writeln!(text, "\n{off}[{section}]").expect("a String takes any write");
            }
            let unset = match setting.unset {
                Unset::Required { .. } => " Required.".into(),
                Unset::Described { meaning, .. } => format!(" Default: {meaning}."),
                _ => String::new(),
            };
            comment(&mut text, &(setting.description() + &unset));
            let key = setting.field().map(|field| format!("{field} = ")).unwrap_or_default();
            writeln!(text, "# {key}{}", setting.sample()).expect("a String takes any write");
        }
        text
    }
}
