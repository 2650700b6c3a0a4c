//! One setting's value, read the same way from TOML and from plain text.

use std::borrow::Cow;
use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use tensortier_common::ByteSize;
use tensortier_common::limits::check_range;
use tensortier_transport::Address;
use toml::de::DeValue;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Toml {
        value: &'a DeValue<'a>,
        file: &'a Path,
    },
    /// From a variable or a flag.
    Text(&'a str),
}

fn describe(error: impl Display) -> String {
    error.to_string()
}

impl<'a> Input<'a> {
    /// Numbers count as text, so that quoting one or not makes no difference.
    pub fn text(self) -> Result<Cow<'a, str>, String> {
        match self {
            Self::Text(text) => Ok(text.trim().into()),
            Self::Toml { value: DeValue::String(text), .. } => Ok(text.trim().into()),
            Self::Toml { value: DeValue::Integer(number), .. } => {
                i128::from_str_radix(number.as_str(), number.radix())
                    .map(|number| number.to_string().into())
                    .map_err(describe)
            }
            Self::Toml { value: DeValue::Float(number), .. } => Ok(number.as_str().into()),
            Self::Toml { value, .. } => {
                Err(format!("expected text or a number, not a value of type {}", value.type_str()))
            }
        }
    }

    pub fn name(self) -> Result<String, String> {
        let name = self.text()?;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte);
        if (1..=253).contains(&name.len()) && name.bytes().all(plain) {
            return Ok(name.into());
        }
        Err(format!("{name:?} is not a name: use 1 to 253 letters, digits and any of . - _ :"))
    }

    pub fn count(self, range: RangeInclusive<u32>) -> Result<u32, String> {
        let text = self.text()?;
        let count: i64 = text
            .replace('_', "")
            .parse()
            .map_err(|_| format!("{text:?} is not a whole number in digits"))?;
        check_range("the value", count, (*range.start()).into(), (*range.end()).into())
            .map_err(describe)?;
        Ok(count as u32)
    }

    pub fn size(self, range: RangeInclusive<u64>) -> Result<ByteSize, String> {
        let size: ByteSize = self.text()?.parse().map_err(describe)?;
        if range.contains(&size.0) {
            return Ok(size);
        }
        Err(format!(
            "the size must be from {} to {}, not {size}",
            ByteSize(*range.start()),
            ByteSize(*range.end())
        ))
    }

    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, String> {
        let text = self.text()?;
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            format!("{text:?} is not one of: {}", names.join(", "))
        })
    }

    /// An address to listen on. Of a name's addresses it prefers IPv4, as clients do by default.
    pub fn socket_address(self, default_port: u16) -> Result<SocketAddr, String> {
        let address = Address::parse(&self.text()?, default_port).map_err(describe)?;
        let found = address
            .to_string()
            .to_socket_addrs()
            .map_err(|error| format!("cannot resolve {address}: {error}"))?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{address} has no IP address"))
    }

    /// In a file, a relative path starts from the file's directory.
    pub fn path(self) -> Result<PathBuf, String> {
        let text = self.text()?;
        if text.is_empty() {
            return Err("the path is empty".into());
        }
        if let Some((rest, home)) = text.strip_prefix("~/").zip(std::env::home_dir()) {
            return Ok(home.join(rest));
        }
        Ok(match self {
            Self::Toml { file, .. } => file.with_file_name("").join(&*text),
            Self::Text(_) => text.into_owned().into(),
        })
    }
}
