//! One setting's value, read the same way from TOML, JSON and plain text.

use serde_json::Value;
use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_common::limits::check_range;
use tensortier_transport::Address;

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub written: Written<'a>,
    /// Where a relative path starts.
    pub directory: &'a Path,
    /// Whether a host's name may be looked up.
    pub resolves: bool,
}

#[derive(Clone, Copy)]
pub enum Written<'a> {
    /// In TOML or JSON.
    Data(&'a Value),
    /// In a variable or a flag.
    Text(&'a str),
}

fn describe(error: impl Display) -> String {
    error.to_string()
}

/// Stands for a name that is not looked up. It is in the prefix that is reserved for discarding.
fn unresolved(host: &str) -> IpAddr {
    if host.eq_ignore_ascii_case("localhost") {
        return Ipv4Addr::LOCALHOST.into();
    }
    let hash = foldhash::fast::FixedState::default().hash_one(host);
    Ipv6Addr::from_bits(0x100 << 112 | u128::from(hash)).into()
}

impl<'a> Input<'a> {
    pub fn with(self, written: Written<'a>) -> Self {
        Self { written, ..self }
    }

    /// Numbers count as text, so that quoting one or not makes no difference.
    pub fn text(self) -> Result<Cow<'a, str>, String> {
        let found = match self.written {
            Written::Text(text) => return Ok(text.trim().into()),
            Written::Data(Value::String(text)) => return Ok(text.trim().into()),
            Written::Data(Value::Number(number)) => return Ok(number.to_string().into()),
            Written::Data(Value::Null) => "null".into(),
            Written::Data(Value::Bool(flag)) => flag.to_string(),
            Written::Data(Value::Array(_)) => "a list".into(),
            Written::Data(Value::Object(_)) => "a table".into(),
        };
        Err(format!("expected text or a number, not {found}"))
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
        let allowed = format!("from {} to {}", ByteSize(*range.start()), ByteSize(*range.end()));
        match self.text()?.parse::<ByteSize>() {
            Ok(size) if range.contains(&size.0) => Ok(size),
            Ok(size) => Err(format!("the size must be {allowed}, not {size}")),
            Err(error) => Err(format!("{error}; give a size {allowed}")),
        }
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
        match self.written {
            Written::Data(Value::Bool(flag)) => Ok(*flag),
            _ => self.choice(&[("true", true), ("false", false), ("1", true), ("0", false)]),
        }
    }

    /// A number of seconds, or a time with units such as `100ms` or `1m 30s`.
    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration, String> {
        let text = self.text()?;
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        // humantime panics where a sum of huge numbers overflows.
        let is_modest = text.matches(|it: char| it.is_ascii_digit()).count() <= 11;
        let duration =
            seconds.or_else(|| is_modest.then(|| humantime::parse_duration(&text).ok())?);
        let duration =
            duration.ok_or_else(|| format!("{text:?} is not a time such as 100ms, 5s or 2m"))?;
        check_range("the time", duration, *range.start(), *range.end()).map_err(describe)?;
        Ok(duration)
    }

    /// One item stands for a list of one. In a variable, commas separate the items.
    pub fn list<T: PartialEq + Debug>(
        self,
        count: RangeInclusive<usize>,
        item: fn(Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let written: Vec<_> = match self.written {
            Written::Data(Value::Array(values)) => values.iter().map(Written::Data).collect(),
            Written::Data(_) => vec![self.written],
            Written::Text(text) => text.split(',').map(Written::Text).collect(),
        };
        check_range("the number of items", written.len(), *count.start(), *count.end())
            .map_err(describe)?;
        let (mut items, mut problems) = (Vec::new(), Vec::new());
        for parsed in written.into_iter().map(|written| item(self.with(written))) {
            match parsed {
                Ok(item) if items.contains(&item) => {
                    problems.push(format!("{item:?} is named twice; remove one"))
                }
                Ok(item) => items.push(item),
                Err(problem) => problems.push(problem),
            }
        }
        if problems.is_empty() { Ok(items) } else { Err(problems.join("; ")) }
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

    /// Over HTTP, or `unix://` and the absolute path of a socket.
    pub fn etcd_url(self) -> Result<String, String> {
        let text = self.text()?;
        if text.starts_with("unix:///") { Ok(text.into()) } else { self.http_url() }
    }

    /// Names separated by slashes.
    pub fn folder(self) -> Result<String, String> {
        let text = self.text()?;
        check_range("the length", text.len(), 1, 512).map_err(describe)?;
        let names = text.trim_matches('/').split('/');
        let names = names.map(|name| Input { written: Written::Text(name), ..self }.name());
        Ok(names.collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    /// An address for others to dial. It need not resolve here.
    pub fn reachable_address(self, default_port: u16) -> Result<String, String> {
        let address = Address::parse(&self.text()?, default_port).map_err(describe)?;
        let ip = address.host().parse().map(|ip: IpAddr| ip.to_canonical());
        let nowhere = ip
            .is_ok_and(|ip| ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST);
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
        if !self.resolves && address.host().parse::<IpAddr>().is_err() {
            return Ok((unresolved(address.host()), address.port()).into());
        }
        let found = address
            .to_string()
            .to_socket_addrs()
            .map_err(|error| format!("cannot resolve {address}: {error}"))?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{address} has no IP address"))
    }

    pub fn path(self) -> Result<PathBuf, String> {
        let text = self.text()?;
        check_range("a path's length in bytes", text.len(), 1, 4096).map_err(describe)?;
        if let Some((rest, home)) = text.strip_prefix("~/").zip(std::env::home_dir()) {
            return Ok(home.join(rest));
        }
        std::path::absolute(self.directory.join(&*text)).map_err(describe)
    }
}
