//! What a client that has been let in may do.

use crate::limits::{self, LimitError, check_range};
use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

pub const EXPIRED: &str = "the token has expired";

/// What a limited token may do in its namespaces.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Role {
    /// Get, look up, list and pin.
    Read,
    /// All that, and put, remove, clear and drop.
    Write,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "read" => Ok(Self::Read),
            "write" => Ok(Self::Write),
            _ => Err(format!("role must be \"read\" or \"write\", not {text:?}")),
        }
    }
}

/// The terms that a limited token carries. Tokens outlive releases, so the encoding never changes.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Grant {
    /// In each, `*` stands for any run of characters.
    patterns: Vec<String>,
    role: Role,
    /// The time since the Unix epoch.
    expiry: Option<Duration>,
}

impl Grant {
    pub fn new(
        patterns: Vec<String>,
        role: Role,
        ttl: Option<Duration>,
        now: SystemTime,
    ) -> Result<Self, LimitError> {
        check_range("the number of patterns", patterns.len(), 1, limits::MAX_TOKEN_PATTERNS)?;
        patterns.iter().try_for_each(|pattern| limits::check_namespace(pattern))?;
        let bytes = patterns.iter().map(String::len).sum();
        check_range("the patterns' length in bytes", bytes, 1, limits::MAX_TOKEN_PATTERN_BYTES)?;
        ttl.map_or(Ok(()), limits::check_ttl)?;
        Ok(Self { patterns, role, expiry: ttl.map(|ttl| since_epoch(now) + ttl) })
    }
}

fn since_epoch(now: SystemTime) -> Duration {
    now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let between = name.strip_prefix(head).and_then(|rest| rest.strip_suffix(last));
    let skip_past = |rest, part| str::split_once(rest, part).map(|(_, after)| after);
    between.and_then(|between| middle.split('*').try_fold(between, skip_past)).is_some()
}

/// What a request asks to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action<'a> {
    Read {
        namespace: &'a str,
    },
    Write {
        namespace: &'a str,
    },
    /// Anything that reaches beyond one namespace. The text completes "a limited token cannot".
    Operate(&'static str),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rights {
    All,
    Limited(Grant),
}

impl Rights {
    /// Whether the holder may learn that the namespace exists.
    pub fn covers(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Limited(grant) => grant.patterns.iter().any(|it| matches(it, namespace)),
        }
    }

    /// `None` for a token that does not expire. Only one that does costs a call of `now`.
    pub fn time_left(&self, now: fn() -> SystemTime) -> Option<Duration> {
        let Self::Limited(grant) = self else { return None };
        grant.expiry.map(|expiry| expiry.saturating_sub(since_epoch(now())))
    }

    /// The error says why not.
    pub fn check(&self, action: Action<'_>, now: fn() -> SystemTime) -> Result<(), String> {
        let Self::Limited(Grant { patterns, role, .. }) = self else { return Ok(()) };
        if self.time_left(now) == Some(Duration::ZERO) {
            return Err(EXPIRED.into());
        }
        match action {
            Action::Operate(what) => Err(format!("a limited token cannot {what}")),
            Action::Read { namespace } | Action::Write { namespace } if !self.covers(namespace) => {
                Err(format!("the token is for the namespaces {patterns:?}, not for {namespace:?}"))
            }
            Action::Write { .. } if *role == Role::Read => Err("the token can only read".into()),
            Action::Read { .. } | Action::Write { .. } => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_run_of_characters_and_nothing_else_is_special() {
        let cases = [
            ("kv", "kv", true),
            ("kv", "kv2", false),
            ("kv*", "kv", true),
            ("kv*", "a-kv", false),
            ("*", "anything/at all", true),
            ("a*a", "a", false),
            ("a*b*b", "ab", false),
            ("a*b*b", "a-b-b", true),
            ("*-x-*-y", "é-x--y", true),
            ("k?", "kv", false),
            ("k.", "kv", false),
        ];
        for (pattern, name, expected) in cases {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }

    #[test]
    fn a_grant_ends_at_its_expiry() {
        let start = SystemTime::UNIX_EPOCH;
        let ttl = Some(Duration::from_secs(5));
        let rights = Rights::Limited(Grant::new(vec!["*".into()], Role::Read, ttl, start).unwrap());
        let check = |now| rights.check(Action::Read { namespace: "kv" }, now);
        assert_eq!(check(|| SystemTime::UNIX_EPOCH + Duration::from_millis(4999)), Ok(()));
        assert!(check(|| SystemTime::UNIX_EPOCH + Duration::from_secs(5)).is_err());
    }
}
