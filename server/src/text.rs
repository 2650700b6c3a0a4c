//! Reads files of a bounded size, and escapes user-supplied text before a terminal shows it.

use anyhow::{Context, Result, ensure};
use std::fmt::Write;
use std::fs::{File, Metadata};
use std::io::Read;
use std::path::Path;
use tensortier_common::{ByteSize, text};

/// Reads a text file. `-` is standard input.
pub fn read(path: &Path, limit: ByteSize) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    Ok(text::decode(&bytes).with_context(|| format!("cannot read {path:?}"))?.into_owned())
}

pub fn read_bytes(path: &Path, limit: ByteSize) -> Result<Vec<u8>> {
    let check = |len: u64| {
        ensure!(len <= limit.0, "{path:?} is over the limit of {limit}");
        Ok(())
    };
    let unreadable = || format!("cannot read {path:?}");
    let Source { reader, size } = open(path)?;
    let size = size.unwrap_or(0);
    check(size)?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size as usize).with_context(unreadable)?;
    reader.take(limit.0 + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    check(bytes.len() as u64)?;
    Ok(bytes)
}

pub struct Source {
    pub reader: Box<dyn Read>,
    /// The size in bytes, which is known only for a regular file.
    pub size: Option<u64>,
}

/// Opens a file for reading. `-` is standard input.
pub fn open(path: &Path) -> Result<Source> {
    if path == Path::new("-") {
        return Ok(Source { reader: Box::new(std::io::stdin()), size: None });
    }
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    let size = file.metadata().ok().filter(Metadata::is_file).map(|found| found.len());
    Ok(Source { reader: Box::new(file), size })
}

/// Whether a character controls a terminal, reorders its neighbours or cannot be seen.
pub fn is_hidden(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{ad}'
                | '\u{61c}'
                | '\u{200b}'..='\u{200f}'
                | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{206f}'
                | '\u{feff}'
                | '\u{fff9}'..='\u{fffb}'
                | '\u{e0000}'..='\u{e007f}'
        )
}

/// Formats a key or a name as one line, with escapes for unprintable characters and invalid UTF-8.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            write!(text, "\\x{byte:02x}").expect("a String takes any write");
        }
    }
    text
}

/// Escapes the hidden characters of a message. Backslashes are left alone, since parts of the
/// message may be escaped already.
pub fn escape_line(line: &str) -> String {
    let mut text = String::with_capacity(line.len());
    for character in line.chars() {
        if is_hidden(character) {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// Escapes the hidden characters that JSON allows in strings. The result parses to the same value.
pub fn escape_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for character in json.chars() {
        if character == '\n' || !is_hidden(character) {
            text.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            write!(text, "\\u{unit:04x}").expect("a String takes any write");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        assert_eq!(printable(b"caf\xc3\xa9 'x'\n\x1b[2J\\\xff"), r"café 'x'\n\u{1b}[2J\\\xff");
        let awkward = "é\\\n\u{7f}\u{9b}\u{202e}\u{e0041}";
        assert_eq!(escape_line(awkward), r"é\\n\u{7f}\u{9b}\u{202e}\u{e0041}");
        let json = escape_json(&serde_json::to_string(awkward).unwrap());
        assert_eq!(json, r#""é\\\n\u007f\u009b\u202e\udb40\udc41""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), awkward);
    }
}
