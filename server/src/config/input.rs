//! One setting's value, read the same way from TOML and from plain text.

use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;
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

    pub fn flag(self) -> Result<bool, String> {
        match self {
            Self::Toml { value: DeValue::Boolean(flag), .. } => Ok(*flag),
            _ => self.choice(&[("true", true), ("false", false), ("1", true), ("0", false)]),
        }
    }

    /// A number of seconds, or a time with units such as `100ms` or `1m 30s`.
    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration, String> {
        let text = self.text()?;
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let duration = seconds.or_else(|| humantime::parse_duration(&text).ok());
        let duration =
            duration.ok_or_else(|| format!("{text:?} is not a time such as 100ms, 5s or 2m"))?;
        check_range("the time", duration, *range.start(), *range.end()).map_err(describe)?;
        Ok(duration)
    }

    /// One item stands for a list of one. In a variable, commas separate the items.
    pub fn list<T: PartialEq + Debug>(
        self,
        max: usize,
        item: fn(Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let items: Result<Vec<T>, String> = match self {
            Self::Toml { value: DeValue::Array(values), file } => values
                .iter()
                .map(|value| item(Self::Toml { value: value.get_ref(), file }))
                .collect(),
            Self::Toml { .. } => item(self).map(|only| vec![only]),
            Self::Text(text) => text.split(',').map(|text| item(Self::Text(text))).collect(),
        };
        let items = items?;
        check_range("the number of items", items.len(), 1, max).map_err(describe)?;
        match (1..items.len()).find(|&at| items[..at].contains(&items[at])) {
            Some(at) => Err(format!("{:?} is named twice", items[at])),
            None => Ok(items),
        }
    }

    pub fn http_url(self) -> Result<String, String> {
        let text = self.text()?;
        let url =
            url::Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        match url.filter(|url| url.query().is_none() && url.fragment().is_none()) {
            // It would reach the log, so it is not repeated here either.
            _ if text.contains('@') => Err("a URL may not hold a user or a password".into()),
            Some(url) => Ok(url.as_str().trim_end_matches('/').into()),
            None => Err(format!("{text:?} is not an http(s) URL such as https://example.com:9000")),
        }
    }

    /// Names separated by slashes.
    pub fn folder(self) -> Result<String, String> {
        let text = self.text()?;
        check_range("the length", text.len(), 1, 512).map_err(describe)?;
        let names = text.trim_matches('/').split('/').map(|name| Input::Text(name).name());
        Ok(names.collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    /// An address for others to dial. It need not resolve here.
    pub fn reachable_address(self, default_port: u16) -> Result<String, String> {
        let address = Address::parse(&self.text()?, default_port).map_err(describe)?;
        let nowhere = address
            .host()
            .parse()
            .is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified() || ip.is_multicast());
        match address.to_string() {
            text if nowhere || text.ends_with(":0") => Err(format!(
                "{text} cannot be advertised; give a host and a port that others reach"
            )),
            text => Ok(text),
        }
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
