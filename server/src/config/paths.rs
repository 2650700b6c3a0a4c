//! Parses the paths of files and directories.

use super::error::InputError;
use super::input::{Input, QUOTES, Written, split_list, unquote};
use serde_json::Value;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use tensortier_common::limits::check_range;

const MAX_PATH_BYTES: usize = 4096;

/// If the path starts with `~` or `$HOME`, returns the rest of it.
fn below_home(text: &str) -> Option<&str> {
    let rest = ["~", "$HOME", "${HOME}"].iter().find_map(|home| text.strip_prefix(home))?;
    (rest.is_empty() || rest.starts_with('/')).then(|| rest.trim_start_matches('/'))
}

/// If the text is unlikely to be meant as the path of one directory, returns why.
fn likely_mistake(text: &str) -> Option<&'static str> {
    let after_separators = || text.split([',', ';', ':', ' ']).skip(1);
    if text.contains(['$', '%', '`']) || text.starts_with('~') {
        Some("only a leading ~ or $HOME is expanded; write the rest out")
    } else if after_separators().any(|it| it.starts_with(['/', '~']) || it.starts_with("./")) {
        Some("it looks like a URL or like several paths; give each path as an item of a list")
    } else if text.contains(['*', '?', '[', ']', '{', '}', '<', '>', '|']) {
        Some("patterns and placeholders are not expanded; write each path out")
    } else if text.contains(['"', '“', '”', '‘', '’'])
        || text.starts_with(QUOTES)
        || text.ends_with(['\'', ',', ';'])
    {
        Some("it has a stray quote or separator; remove it")
    } else if text.contains('\\') {
        Some("it has a backslash; separate names with /")
    } else if text.contains(" #") {
        Some("it ends in a comment; remove it")
    } else {
        None
    }
}

impl Input<'_> {
    /// Parses the path of a file that must exist. This looks for no mistakes, since a wrong path
    /// fails when it is opened.
    pub fn path(self) -> Result<PathBuf, InputError> {
        let text = self.text()?;
        check_range("a path's length in bytes", text.len(), 1, MAX_PATH_BYTES)?;
        let path = match below_home(&text) {
            Some(rest) => std::env::home_dir().ok_or(InputError::NoHome)?.join(rest),
            None => self.base.join(&*text),
        };
        std::path::absolute(path).map_err(InputError::parse)
    }

    /// Parses the path of a directory that the node creates if it is missing. A wrong path would
    /// not fail later, so likely mistakes are refused here.
    pub fn directory(self) -> Result<PathBuf, InputError> {
        let path = self.path()?;
        let text = self.text()?;
        let rest = below_home(&text);
        if let Some(reason) = likely_mistake(rest.unwrap_or(&text)) {
            return Err(InputError::SuspiciousDirectory { text: text.into(), reason });
        }
        let literal = self.base.join(&*text);
        if rest.is_some() && self.is_local && literal.is_dir() {
            return Err(InputError::AmbiguousDirectory {
                text: text.into(),
                expanded: path,
                literal,
            });
        }
        Ok(path)
    }

    /// A [directory](Self::directory) on tmpfs or hugetlbfs.
    pub fn directory_in_memory(self) -> Result<PathBuf, InputError> {
        let path = self.directory()?;
        match self.is_local.then(|| tensortier_storage::dram::Space::of(&path)) {
            Some(Err(problem)) => {
                Err(InputError::NotInMemory { path, problem: problem.to_string() })
            }
            _ => Ok(path),
        }
    }

    pub fn directories(self, count: RangeInclusive<usize>) -> Result<Vec<PathBuf>, InputError> {
        let paths = self.list(count, Self::directory)?;
        // TOML and JSON have a syntax for lists, so a comma in one of their strings is ambiguous:
        // it could be part of a directory's name.
        if let Written::Data(Value::String(text)) = self.written
            && paths.len() > 1
        {
            let items = split_list(text).into_iter().map(|item| unquote(item).into()).collect();
            return Err(InputError::CommaInPath { text: text.clone(), items });
        }
        Ok(paths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(value: Value) -> Result<Vec<PathBuf>, InputError> {
        Input::from(&value).directories(1..=8)
    }

    #[test]
    fn the_home_directory_is_understood() {
        let home = std::env::home_dir().unwrap();
        for text in ["~/a", "$HOME/a", "${HOME}//a", "\"~/a\"\r"] {
            assert_eq!(read(json!(text)).unwrap(), [home.join("a")], "{text}");
        }
        assert_eq!(read(json!("~")).unwrap(), [home]);
    }

    #[test]
    fn an_unusual_name_is_kept() {
        for name in ["/a,b", "/my disk/o'brien", "/pci-0000:3b:00.0/é#1", "/a/~"] {
            assert_eq!(read(json!([name])).unwrap(), [PathBuf::from(name)]);
        }
    }

    #[test]
    fn what_is_not_one_directory_is_refused_with_the_cause() {
        for (value, cause) in [
            (json!("/a,/b"), "such as [\"/a\", \"/b\"]"),
            (json!(["/a, /b"]), "several paths"),
            (json!("/a:/b"), "several paths"),
            (json!("/a /b"), "several paths"),
            (json!("file:///a"), "a URL"),
            (json!("$SCRATCH/a"), "only a leading"),
            (json!("$HOMES/a"), "only a leading"),
            (json!("~/$USER"), "only a leading"),
            (json!("~bob/a"), "only a leading"),
            (json!("/mnt/nvme*"), "patterns"),
            (json!("/mnt/nvme{0,1}"), "patterns"),
            (json!("\"/a"), "stray quote"),
            (json!("“/a”"), "stray quote"),
            (json!("D:\\data"), "backslash"),
            (json!("/a # fast"), "comment"),
            (json!("/a\n/b"), "invisible"),
        ] {
            let message = read(value).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn data_under_the_literal_name_is_not_left_behind() {
        let base = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(base.path().join("$HOME/a")).unwrap();
        let input = Input { base: base.path(), ..Input::from("$HOME/a") };
        assert!(input.directory().unwrap_err().to_string().contains("exists too"));
    }
}
