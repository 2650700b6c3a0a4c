//! What a node proves itself with, and demands of others.

use crate::config::{Config, Secret};
use anyhow::{Context, Result};
use std::path::Path;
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
            token: token.context("security.token_file")?.or(config.token.clone().map(Token::from)),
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

impl From<Secret> for Token {
    fn from(secret: Secret) -> Self {
        Self(secret.into_text())
    }
}

impl Token {
    pub fn read(path: &Path) -> Result<Self> {
        Secret::read(path).map(Self::from)
    }

    pub fn into_secret(self) -> String {
        self.0
    }
}
