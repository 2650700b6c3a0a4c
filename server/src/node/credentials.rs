//! What a node proves itself with, and demands of others.

use crate::config::Config;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use tensortier_common::ByteSize;
use tensortier_common::limits::MAX_TOKEN_BYTES;
use tensortier_transport::{Identity, Roots};

#[derive(Clone)]
pub struct Credentials {
    pub token: Option<Token>,
    pub identity: Option<Identity>,
    /// Who must have signed a client's certificate.
    pub clients: Option<Roots>,
}

impl Credentials {
    pub fn load(config: &Config) -> Result<Self> {
        let token = config.token_file.as_deref().map(Token::read).transpose();
        let pair = config.tls_cert.as_deref().zip(config.tls_key.as_deref());
        Ok(Self {
            token: token.context("security.token_file")?,
            identity: pair
                .map(|(certificate, key)| Identity::load(certificate, key))
                .transpose()?,
            clients: config.client_ca_file.as_deref().map(Roots::load).transpose()?,
        })
    }
}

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

    pub fn into_secret(self) -> String {
        self.0
    }
}
