//! The one reader of each kind of value, for TOML, JSON, variables, flags and Python's options.

use crate::text::is_hidden;
use serde_json::Value;
use std::borrow::Cow;
use std::fmt::{Debug, Display};
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use tensortier_common::limits::{MAX_TTL, check_range};
use tensortier_common::{ByteSize, parse_whole_number};
use tensortier_transport::Address;

pub(super) const QUOTES: [char; 2] = ['"', '\''];

/// One value, as somebody wrote it. Each reader returns it, or the cause of its refusal.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub(super) written: Written<'a>,
    /// Where a relative path starts.
    pub(super) base: &'a Path,
    /// Whether the value is meant for this host, so that names may be looked up and paths looked at.
    pub(super) is_local: bool,
}

#[derive(Clone, Copy)]
pub enum Written<'a> {
    /// In TOML, JSON or Python.
    Data(&'a Value),
    /// In a variable or a flag.
    Text(&'a str),
}

impl<'a> From<&'a Value> for Input<'a> {
    fn from(value: &'a Value) -> Self {
        Self { written: Written::Data(value), base: Path::new(""), is_local: true }
    }
}

impl<'a> From<&'a str> for Input<'a> {
    fn from(text: &'a str) -> Self {
        Self { written: Written::Text(text), base: Path::new(""), is_local: true }
    }
}

pub(super) fn describe(error: impl Display) -> String {
    error.to_string()
}

/// Removes white space and byte-order marks from both ends.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}')
}

/// Also removes one pair of quotes, which `docker --env-file` and many templates leave in a value.
pub fn unquote(text: &str) -> &str {
    let text = trim(text);
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let quoted = |quote| inside(quote).filter(|inside| !inside.contains(quote));
    QUOTES.into_iter().find_map(quoted).map_or(text, trim)
}

/// Splits a list that is written as text. It may be in brackets, and an item may be in quotes.
pub(super) fn split_list(text: &str) -> Vec<&str> {
    let text = unquote(text);
    let inside = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_ipv6 = |inside: &str| inside.split(']').take(1).any(|it| it.parse::<Ipv6Addr>().is_ok());
    let mut rest = trim(inside.filter(|inside| !is_ipv6(inside)).unwrap_or(text));
    let mut items = Vec::new();
    while !rest.is_empty() {
        let closing = |quote| rest.strip_prefix(quote)?.find(quote);
        let quoted_bytes = QUOTES.into_iter().find_map(closing).map_or(0, |at| at + 2);
        let end = rest[quoted_bytes..].find(',').map_or(rest.len(), |at| quoted_bytes + at);
        items.push(&rest[..end]);
        rest = trim(rest.get(end + 1..).unwrap_or_default());
    }
    items
}

/// Stands for a name that is not looked up. It is in the prefix that is reserved for discarding.
fn unresolved(host: &str) -> IpAddr {
    if host.eq_ignore_ascii_case("localhost") {
        return Ipv4Addr::LOCALHOST.into();
    }
    let hash = foldhash::fast::FixedState::default().hash_one(host);
    Ipv6Addr::from_bits(0x100 << 112 | u128::from(hash)).into()
}

/// Reads a time with units, unless humantime would get it wrong.
fn time_with_units(text: &str) -> Option<Duration> {
    let is_digit = |it: char| it.is_ascii_digit();
    // It panics where a sum of huge numbers overflows.
    let is_huge = text.matches(is_digit).count() > 11;
    // It reads "1 30s" as 130 seconds.
    let mut pairs = text.split_whitespace().zip(text.split_whitespace().skip(1));
    let has_gap = pairs.any(|(word, next)| word.ends_with(is_digit) && next.starts_with(is_digit));
    // It reads "5M" as five months, where people mean minutes.
    let has_months = text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M");
    if is_huge || has_gap || has_months { None } else { humantime::parse_duration(text).ok() }
}

impl<'a> Input<'a> {
    pub(super) fn with(self, written: Written<'a>) -> Self {
        Self { written, ..self }
    }

    /// The text exactly as it was written, if the value is text.
    pub(super) fn verbatim(self) -> Option<&'a str> {
        match self.written {
            Written::Text(text) => Some(text),
            Written::Data(value) => value.as_str(),
        }
    }

    /// Numbers count as text, so that quoting one or not makes no difference.
    pub fn text(self) -> Result<Cow<'a, str>, String> {
        let found = match self.written {
            Written::Text(text) => return visible(unquote(text)),
            Written::Data(Value::String(text)) => return visible(unquote(text)),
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
        let count = parse_whole_number(&text)
            .ok_or_else(|| format!("{text:?} is not a whole number in digits"))?;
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

    /// A choice, in any case, of a type that knows its own names.
    pub fn keyword<T: FromStr<Err = String>>(self) -> Result<T, String> {
        self.text()?.to_lowercase().parse()
    }

    pub fn flag(self) -> Result<bool, String> {
        if let Written::Data(Value::Bool(flag)) = self.written {
            return Ok(*flag);
        }
        let text = self.text()?;
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" | "t" | "y" => Ok(true),
            "false" | "no" | "off" | "0" | "f" | "n" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }

    /// A number of seconds, or a time with units such as `100ms` or `1m 30s`.
    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration, String> {
        let text = self.text()?;
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let duration = seconds
            .or_else(|| time_with_units(&text))
            .ok_or_else(|| format!("{text:?} is not a time such as 100ms, 5s or 2m"))?;
        check_range("the time", duration, *range.start(), *range.end()).map_err(describe)?;
        Ok(duration)
    }

    /// How long something lasts before it expires.
    pub fn ttl(self) -> Result<Duration, String> {
        self.duration(Duration::from_nanos(1)..=MAX_TTL)
    }

    /// The items of a list, of text with commas, or of a single value.
    pub(super) fn items(self) -> Vec<Self> {
        let written: Vec<_> = match (self.written, self.verbatim()) {
            (Written::Data(Value::Array(values)), _) => values.iter().map(Written::Data).collect(),
            (_, Some(text)) => split_list(text).into_iter().map(Written::Text).collect(),
            (single, None) => vec![single],
        };
        written.into_iter().map(|written| self.with(written)).collect()
    }

    /// A list whose items all differ.
    pub fn list<T: PartialEq + Debug>(
        self,
        count: RangeInclusive<usize>,
        item: fn(Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let written = self.items();
        check_range("the number of items", written.len(), *count.start(), *count.end())
            .map_err(describe)?;
        let mut items = Vec::new();
        let mut problems = Vec::new();
        for parsed in written.into_iter().map(item) {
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
            // The parser would take the second one for the path of the first.
            _ if text.contains([',', ';', ' ']) => {
                Err(format!("{text:?} is not one URL; give each as an item of a list"))
            }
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
        let names = text.trim_matches('/').split('/').map(|name| Input::from(name).name());
        Ok(names.collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    pub(super) fn address(self, default_port: u16) -> Result<Address, String> {
        Address::parse(&self.text()?, default_port).map_err(describe)
    }

    /// An address for others to dial. It need not resolve here.
    pub fn reachable_address(self, default_port: u16) -> Result<String, String> {
        let address = self.address(default_port)?;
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
        let address = self.address(default_port)?;
        if !self.is_local && address.host().parse::<IpAddr>().is_err() {
            return Ok((unresolved(address.host()), address.port()).into());
        }
        let found = address
            .to_string()
            .to_socket_addrs()
            .map_err(|error| format!("cannot resolve {address}: {error}"))?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("{address} has no IP address"))
    }
}

/// The refusal does not repeat the text, which may be a secret.
fn visible(text: &str) -> Result<Cow<'_, str>, String> {
    match text.chars().find(|&it| is_hidden(it) || it == char::REPLACEMENT_CHARACTER) {
        None => Ok(text.into()),
        Some(char::REPLACEMENT_CHARACTER) => Err("it is not valid UTF-8".into()),
        Some(hidden) => {
            Err(format!("it holds the invisible character {}; remove it", hidden.escape_default()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY_TIME: RangeInclusive<Duration> = Duration::ZERO..=Duration::MAX;

    #[test]
    fn quotes_line_ends_and_marks_around_a_value_make_no_difference() {
        for wrap in ["@", "\"@\"", "'@'", "@\r", "\u{feff} \"@\"\r\n"] {
            let [flag, size, time, count] =
                ["False", "64 MiB", "1m 30s", "1e3"].map(|text| wrap.replace('@', text));
            assert_eq!(Input::from(&*flag).flag(), Ok(false));
            assert_eq!(Input::from(&Value::from(flag)).flag(), Ok(false));
            assert_eq!(Input::from(&*size).size(0..=u64::MAX), Ok(ByteSize(64 << 20)));
            assert_eq!(Input::from(&*time).duration(ANY_TIME), Ok(Duration::from_secs(90)));
            assert_eq!(Input::from(&*count).count(0..=1000), Ok(1000));
        }
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in ["disabled", "\"false", "false # no", "2", ""] {
            assert!(Input::from(text).flag().unwrap_err().contains("neither"), "{text}");
        }
        for text in ["1 30s", "5M", "1,5s", "-1", "inf"] {
            assert!(Input::from(text).duration(ANY_TIME).unwrap_err().contains("not a time"));
        }
        assert!(Input::from("1.000").count(0..=1000).unwrap_err().contains("whole number"));
        assert!(Input::from("a\u{200b}").text().unwrap_err().contains("\\u{200b}"));
        assert!(Input::from("http://a/,http://b").http_url().unwrap_err().contains("one URL"));
    }

    #[test]
    fn a_list_may_be_written_in_any_usual_way() {
        let items = |text| Vec::from_iter(split_list(text).into_iter().map(unquote));
        for text in ["a,b", "a, b,", "\"a,b\"", "'a','b'", "[a, b]", "'[\"a\",\n \"b\"]'\r"] {
            assert_eq!(items(text), ["a", "b"], "{text}");
        }
        assert_eq!(items("[\"a,b\"]"), ["a,b"]);
        assert_eq!(items("[::1]:1,[::2]"), ["[::1]:1", "[::2]"]);
        assert_eq!(items("[[::1]:1]"), ["[::1]:1"]);
        assert_eq!(items("[]"), [""; 0]);
    }
}
