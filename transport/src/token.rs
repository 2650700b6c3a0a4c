//! Tokens: a cluster's own, which has every right, and the limited ones that are derived from it.
//!
//! A limited token is `tt1.GRANT.SECRET`, where the secret is a MAC of the encoded [`Grant`] under
//! the cluster's token. Any node can therefore compute the secret from the grant, and the holder
//! cannot change the grant.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use ring::hmac;
use subtle::ConstantTimeEq;
use tensortier_common::access::{Grant, Rights};
use tensortier_common::limits::{LimitError, MAX_TOKEN_BYTES, check_range};
use tensortier_common::wire::{self, Mac};

const LIMITED_PREFIX: &str = "tt1.";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    Length(#[from] LimitError),
    #[error("the limited token is cut short or damaged")]
    Malformed,
    #[error("a limited token cannot create tokens")]
    Limited,
}

#[derive(Clone)]
pub struct Token {
    secret: Mac,
    /// An encoded [`Grant`], if the token is limited.
    encoded_grant: Option<Vec<u8>>,
}

impl std::fmt::Debug for Token {
    /// It shows nothing, so that no secret reaches a log.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token")
    }
}

/// Each part is preceded by its length, so that no two lists of parts give the same input.
fn mac(key: &[u8], purpose: &str, parts: &[&[u8]]) -> Mac {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    for part in [purpose.as_bytes()].iter().chain(parts) {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    context.sign().as_ref().try_into().expect("SHA-256 has this length")
}

impl Token {
    /// White space around the text is ignored.
    pub fn parse(text: &str) -> Result<Self, TokenError> {
        let text = text.trim();
        check_range("a token's length in bytes", text.len(), 1, MAX_TOKEN_BYTES)?;
        let Some(limited) = text.strip_prefix(LIMITED_PREFIX) else {
            return Ok(Self { secret: mac(&[], "token", &[text.as_bytes()]), encoded_grant: None });
        };
        let read = || {
            let (encoded_grant, secret) = limited.split_once('.')?;
            let secret = BASE64.decode(secret).ok()?.try_into().ok()?;
            Some(Self { secret, encoded_grant: Some(BASE64.decode(encoded_grant).ok()?) })
        };
        read().ok_or(TokenError::Malformed)
    }

    pub fn is_limited(&self) -> bool {
        self.encoded_grant.is_some()
    }

    /// The text of a token that has only the rights of `grant`.
    pub fn limit(&self, grant: &Grant) -> Result<String, TokenError> {
        if self.is_limited() {
            return Err(TokenError::Limited);
        }
        let encoded_grant = wire::to_bytes(grant);
        let secret = BASE64.encode(self.sign("limited", &[&encoded_grant]));
        Ok(format!("{LIMITED_PREFIX}{}.{secret}", BASE64.encode(encoded_grant)))
    }

    /// The rights of a token whose text a client has sent, as on the admin port. `None` if it is
    /// neither this token nor made from it.
    pub fn rights_of(&self, offered: &str) -> Option<Rights> {
        let offered = Self::parse(offered).ok()?;
        let expected = self.with_grant(offered.encoded_grant());
        bool::from(expected.secret.ct_eq(&offered.secret)).then(|| expected.rights())?
    }

    /// Tells tokens apart. It is too short to be used in place of one.
    pub fn fingerprint(&self) -> u32 {
        u32::from_le_bytes(*self.sign("fingerprint", &[]).first_chunk().expect("it is longer"))
    }

    /// The token that a client must hold if it presents this grant.
    pub(crate) fn with_grant(&self, encoded_grant: Option<&[u8]>) -> Self {
        let secret = encoded_grant
            .map_or(self.secret, |encoded_grant| self.sign("limited", &[encoded_grant]));
        Self { secret, encoded_grant: encoded_grant.map(Into::into) }
    }

    /// Derives a token that can be computed only from both `secret` and, if there is one, `token`.
    pub fn combine(secret: u128, token: Option<&Self>) -> Self {
        let other = token.map_or(&[][..], |token| &token.secret);
        Self { secret: mac(&secret.to_le_bytes(), "joined", &[other]), encoded_grant: None }
    }

    pub(crate) fn encoded_grant(&self) -> Option<&[u8]> {
        self.encoded_grant.as_deref()
    }

    /// `None` if the grant cannot be decoded.
    pub(crate) fn rights(&self) -> Option<Rights> {
        match &self.encoded_grant {
            Some(encoded_grant) => wire::decode(encoded_grant).ok().map(Rights::Limited),
            None => Some(Rights::All),
        }
    }

    /// A MAC that is good for one purpose only.
    pub fn sign(&self, purpose: &str, parts: &[&[u8]]) -> Mac {
        mac(&self.secret, purpose, parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, SystemTime};
    use tensortier_common::access::Role;
    use tensortier_common::limits::{MAX_TOKEN_PATTERN_BYTES, MAX_TOKEN_PATTERNS, MAX_TTL};

    fn grant(role: Role) -> Grant {
        let ttl = Some(Duration::from_secs(60));
        Grant::new(vec!["kv-*".into()], role, ttl, SystemTime::UNIX_EPOCH).unwrap()
    }

    #[test]
    fn only_the_whole_token_matches() {
        let token = Token::parse("abc").unwrap();
        let long = "x".repeat(MAX_TOKEN_BYTES + 1);
        for wrong in ["", "ab", "abc\0", "abcd", &long] {
            assert_eq!(token.rights_of(wrong), None, "{wrong:?}");
        }
        assert_eq!(token.rights_of("abc\n"), Some(Rights::All));
    }

    #[test]
    fn a_limited_token_keeps_its_text_and_cannot_be_changed() {
        let token = Token::parse("abc").unwrap();
        let [reading, writing] =
            [Role::Read, Role::Write].map(|it| token.limit(&grant(it)).unwrap());
        // Tokens that users hold must work in every later release.
        assert_eq!(reading, "tt1.AQRrdi0qAAE8AA.1zUFP7cJ5u4XFN8Yenwg2Willz5OQBKy6V-qmwFOGNk");
        assert_eq!(token.rights_of(&reading), Some(Rights::Limited(grant(Role::Read))));
        assert_eq!(Token::parse("abd").unwrap().rights_of(&reading), None);
        let encoded_grant = writing.rsplit_once('.').unwrap().0;
        let secret = reading.rsplit_once('.').unwrap().1;
        assert_eq!(token.rights_of(&format!("{encoded_grant}.{secret}")), None);
        assert!(Token::parse(&reading[..reading.len() - 1]).is_err());
        assert!(Token::parse(&writing).unwrap().limit(&grant(Role::Read)).is_err());
    }

    #[test]
    fn the_longest_grant_fits_a_token() {
        let pattern = "x".repeat(MAX_TOKEN_PATTERN_BYTES / MAX_TOKEN_PATTERNS);
        let patterns = vec![pattern; MAX_TOKEN_PATTERNS];
        let grant = Grant::new(patterns, Role::Write, Some(MAX_TTL), SystemTime::now()).unwrap();
        let token = Token::parse("abc").unwrap();
        assert!(token.rights_of(&token.limit(&grant).unwrap()).is_some());
    }
}
