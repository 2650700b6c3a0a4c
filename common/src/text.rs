//! Decodes configuration and key files in the encodings and line endings that editors produce.

use std::borrow::Cow;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line} is not UTF-8 text; save the file as UTF-8, and unpack it if it is compressed")]
pub struct TextError {
    line: usize,
}

/// Reads UTF-8, or the encoding that a byte-order mark names. Every line then ends in `\n`.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        let valid = text.split(['\0', char::REPLACEMENT_CHARACTER]).next().unwrap_or_default();
        return Err(TextError { line: valid.split('\n').count() });
    }
    if !text.contains('\r') {
        return Ok(text);
    }
    let mut lines = String::with_capacity(text.len());
    for piece in text.split_inclusive('\n') {
        // Text that was converted twice has several carriage returns before each line feed.
        let line = piece.trim_end_matches(['\r', '\n']);
        lines.extend(line.chars().map(|it| if it == '\r' { '\n' } else { it }));
        lines.extend((line.len() < piece.len()).then_some('\n'));
    }
    Ok(lines.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_what_editors_write() {
        let little: Vec<u8> =
            "\u{feff}é\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["é\nb\n".into(), "\u{feff}é\r\nb\r\n".into(), "é\rb\r".into(), little] {
            assert_eq!(decode(&bytes).unwrap(), "é\nb\n");
        }
        assert_eq!(decode(b"a\n\xe9\n"), Err(TextError { line: 2 }));
        assert_eq!(decode(b"a\0\n\0"), Err(TextError { line: 1 }));
    }
}
