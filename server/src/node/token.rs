use anyhow::{Result, ensure};
use std::path::Path;
use subtle::ConstantTimeEq;
use tensortier_common::ByteSize;
use tensortier_common::limits::MAX_TOKEN_BYTES;

/// The shared secret. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn read(path: &Path) -> Result<Self> {
        let text = crate::text::read(path, ByteSize(4 * MAX_TOKEN_BYTES as u64))?;
        let token = text.trim();
        let fits_a_header = token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            (1..=MAX_TOKEN_BYTES).contains(&token.len()) && fits_a_header,
            "{path:?} must hold one token of 1 to {MAX_TOKEN_BYTES} ASCII characters, without spaces"
        );
        Ok(Self(token.into()))
    }

    pub fn matches(&self, offered: Option<&str>) -> bool {
        offered.is_some_and(|offered| offered.trim().as_bytes().ct_eq(self.0.as_bytes()).into())
    }

    pub fn into_secret(self) -> String {
        self.0
    }
}
