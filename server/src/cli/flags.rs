//! Parsers of flags, which read a value as a configuration does.

use crate::config::{ClientConfig, Input};
use serde_json::Value;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use tensortier_common::ByteSize;

pub fn size(text: &str) -> Result<ByteSize, String> {
    Input::from(text).size(1..=1 << 60)
}

pub fn ttl(text: &str) -> Result<Duration, String> {
    Input::from(text).ttl()
}

pub fn count(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| Input::from(text).count(range.clone())
}

pub fn keyword<T: FromStr<Err = String>>(text: &str) -> Result<T, String> {
    Input::from(text).keyword()
}

/// A relative path stays as it was written, as does `-` for standard input.
pub fn file(input: Input<'_>) -> Result<PathBuf, String> {
    let text = input.text()?;
    if text.starts_with(['~', '$']) { input.path() } else { Ok(PathBuf::from(&*text)) }
}

/// Checks one of a client's options, so that a wrong value is reported as a wrong flag.
pub fn option(name: &'static str) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| ClientConfig::check(name, &Value::from(text)).map(|()| text.into())
}
