//! The readers of tokens. No message repeats one.

use super::Config;
use super::input::{Input, trim, unquote};
use anyhow::{anyhow, ensure};
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tensortier_common::ByteSize;
use tensortier_common::limits::MAX_TOKEN_BYTES;
use tensortier_transport::Token;

/// The text of a token.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// Guessing a shorter token from a recorded proof may be feasible.
const SAFE_TOKEN_BYTES: usize = 16;

pub(super) fn looks_random(text: &str) -> bool {
    let is_random = |run: &str| run.len() >= SAFE_TOKEN_BYTES && run.contains(char::is_numeric);
    text.split(|it: char| !it.is_ascii_alphanumeric()).any(is_random)
}

/// A path that was taken for the token would be a secret that anyone can guess.
pub(super) fn refuse_path(token: &str) -> Result<(), String> {
    let starts_as_path = ["/", "./", "../", "~/"].iter().any(|start| token.starts_with(start));
    // A token in base64 may start with a slash too, but it has capitals.
    match Path::new(token).is_file() || starts_as_path && !token.contains(char::is_uppercase) {
        true => Err("it is a path; give that as token_file or TENSORTIER_TOKEN_FILE".into()),
        false => Ok(()),
    }
}

impl Secret {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        ensure!(
            path.exists() || !looks_random(&path.to_string_lossy()),
            "there is no such file, and its name looks like a token; give the path of a file that holds it"
        );
        let text = crate::text::read(path, ByteSize(4 * MAX_TOKEN_BYTES as u64))?;
        Self::for_a_header(trim(&text)).map_err(|why| anyhow!("{path:?}: {why}"))
    }

    /// A node's token must also fit an HTTP header, for the admin port.
    pub(super) fn for_a_header(token: &str) -> Result<Self, String> {
        let found = match token.chars().find(|it| !it.is_ascii_graphic()) {
            _ if token.is_empty() => "it is empty".into(),
            _ if token.len() > MAX_TOKEN_BYTES => format!("it has {} bytes", token.len()),
            _ if token.contains('\n') => "it has several lines".into(),
            Some(' ') => "it has a space".into(),
            Some(other) => format!("it has the character {}", other.escape_default()),
            // Other programs send the file's content as it is, so the quotes cannot just be dropped.
            None if unquote(token) != token => "it is in quotes".into(),
            None => return Ok(Self(token.into())),
        };
        Err(format!(
            "expected one token of 1 to {MAX_TOKEN_BYTES} ASCII characters, without spaces, but {found}"
        ))
    }

    pub fn into_text(self) -> String {
        self.0
    }
}

impl Config {
    /// Why the node's token protects less than it should.
    pub(super) fn token_warning(&self) -> Option<&'static str> {
        let is_public = |path: &Path| path.metadata().is_ok_and(|it| it.mode() & 0o004 != 0);
        if self.secret().ok()??.0.len() < SAFE_TOKEN_BYTES {
            return Some(
                "the token is short enough to guess; make one with `openssl rand -hex 32`",
            );
        }
        self.token_file
            .as_deref()
            .is_some_and(is_public)
            .then_some("every user may read it; run chmod 600 on it")
    }

    fn secret(&self) -> anyhow::Result<Option<Secret>> {
        let from_file = self.token_file.as_deref().map(Secret::read).transpose()?;
        Ok(from_file.or_else(|| self.token.clone()))
    }

    /// The token that has every right, if the node has one.
    pub fn node_token(&self) -> anyhow::Result<Option<Token>> {
        let Some(secret) = self.secret()? else { return Ok(None) };
        let token = Token::parse(&secret.0)?;
        ensure!(!token.is_limited(), "it is a limited token; give the one that it was made from");
        Ok(Some(token))
    }
}

impl Input<'_> {
    /// A token that is given as text.
    pub(super) fn token(self) -> Result<Secret, String> {
        // YAML makes a number of a token of digits, and may change them as it does.
        self.verbatim().ok_or("it must be text, so put it in quotes")?;
        let token = self.text()?;
        refuse_path(&token)?;
        match token.len() {
            1..=MAX_TOKEN_BYTES => Ok(Secret(token.into())),
            bytes => Err(format!("it must have 1 to {MAX_TOKEN_BYTES} bytes, not {bytes}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Secret::read(file.path()).map(Secret::into_text).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_token_file_gives_the_token_or_the_cause() {
        let wide: Vec<_> =
            "\u{feff}hunter2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [b"hunter2", "\u{feff} hunter2\r\n\r\n".as_bytes(), &wide] {
            assert_eq!(read(bytes).unwrap(), "hunter2");
        }
        for (text, cause) in [
            ("\n", "empty"),
            ("# ours\nhunter2", "several lines"),
            ("Bearer hunter2", "a space"),
            ("\"hunter2\"", "in quotes"),
            ("hunter2\u{200b}", "\\u{200b}"),
            (&"hunter2".repeat(200), "1400 bytes"),
        ] {
            let message = read(text.as_bytes()).unwrap_err();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
