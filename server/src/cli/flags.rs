//! Value parsers for `clap`, which accept the same forms as a configuration file.

use crate::config::{ClientConfig, Input, InputError};
use serde_json::Value;
use std::error::Error;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use tensortier_common::ByteSize;

pub fn size(text: &str) -> Result<ByteSize, InputError> {
    Input::from(text).size(1..=1 << 60)
}

pub fn ttl(text: &str) -> Result<Duration, InputError> {
    Input::from(text).ttl()
}

pub fn count(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, InputError> + Clone {
    move |text| Input::from(text).count(range.clone())
}

pub fn keyword<T>(text: &str) -> Result<T, InputError>
where
    T: FromStr<Err: Into<Box<dyn Error + Send + Sync>>>,
{
    Input::from(text).keyword()
}

/// Expands a leading `~` or `$HOME`. Any other path stays as it was written, as does `-` for
/// standard input.
pub fn file(input: Input<'_>) -> Result<PathBuf, InputError> {
    let text = input.text()?;
    if text.starts_with(['~', '$']) { input.path() } else { Ok(PathBuf::from(&*text)) }
}

/// Checks one of a client's options, so that a wrong value is reported as a wrong flag.
pub fn option(name: &'static str) -> impl Fn(&str) -> Result<String, InputError> + Clone {
    move |text| ClientConfig::check(name, &Value::from(text)).map(|()| text.into())
}
