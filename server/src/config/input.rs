//! Parses single values: numbers, sizes, times, lists and addresses. The same parsers serve TOML,
//! JSON, variables, flags and Python's arguments.

use super::error::InputError;
use crate::text::is_hidden;
use serde_json::Value;
use std::borrow::Cow;
use std::error::Error;
use std::fmt::Debug;
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use tensortier_common::limits::{MAX_TTL, check_namespace, check_range};
use tensortier_common::{ByteSize, parse_whole_number};
use tensortier_transport::Address;

pub(super) const QUOTES: [char; 2] = ['"', '\''];

/// One value, as the user wrote it. Each method parses it as one type.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub(super) written: Written<'a>,
    /// The directory against which a relative path is resolved.
    pub(super) base: &'a Path,
    /// Whether the value is meant for this host, so that parsing may resolve host names and inspect
    /// paths.
    pub(super) is_local: bool,
}

#[derive(Clone, Copy)]
pub enum Written<'a> {
    /// A typed value from TOML, JSON or Python.
    Data(&'a Value),
    /// Text from a variable or a flag.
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

/// Removes white space and byte-order marks from both ends.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}')
}

/// Like [`trim`], and also removes one pair of quotes, which `docker --env-file` and many templates
/// leave in a value.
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

/// Returns a placeholder for a host name that must not be resolved. Equal names get equal
/// addresses, so that a clash of ports is still found. The address is in the IPv6 discard prefix.
fn placeholder_address(host: &str) -> IpAddr {
    if host.eq_ignore_ascii_case("localhost") {
        return Ipv4Addr::LOCALHOST.into();
    }
    let hash = foldhash::fast::FixedState::default().hash_one(host);
    Ipv6Addr::from_bits(0x100 << 112 | u128::from(hash)).into()
}

/// Parses a time with units, and refuses the forms that humantime would misread.
fn time_with_units(text: &str) -> Option<Duration> {
    let is_digit = |it: char| it.is_ascii_digit();
    // humantime panics if a sum of huge numbers overflows.
    let is_huge = text.matches(is_digit).count() > 11;
    // humantime reads "1 30s" as 130 seconds.
    let mut pairs = text.split_whitespace().zip(text.split_whitespace().skip(1));
    let has_gap = pairs.any(|(word, next)| word.ends_with(is_digit) && next.starts_with(is_digit));
    // humantime reads "5M" as five months, where people mean minutes.
    let has_months = text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "M");
    if is_huge || has_gap || has_months { None } else { humantime::parse_duration(text).ok() }
}

impl<'a> Input<'a> {
    /// Returns another value from the same source, such as an item of this list.
    pub(super) fn with(self, written: Written<'a>) -> Self {
        Self { written, ..self }
    }

    /// Returns the text exactly as it was written, if the value is text.
    pub(super) fn verbatim(self) -> Option<&'a str> {
        match self.written {
            Written::Text(text) => Some(text),
            Written::Data(value) => value.as_str(),
        }
    }

    /// Returns the value as text, without surrounding quotes and white space. A number counts as
    /// text, so that it makes no difference whether a number is quoted.
    pub fn text(self) -> Result<Cow<'a, str>, InputError> {
        let found = match self.written {
            Written::Text(text) => return check_visible(unquote(text)),
            Written::Data(Value::String(text)) => return check_visible(unquote(text)),
            Written::Data(Value::Number(number)) => return Ok(number.to_string().into()),
            Written::Data(Value::Null) => "null".into(),
            Written::Data(Value::Bool(flag)) => flag.to_string(),
            Written::Data(Value::Array(_)) => "a list".into(),
            Written::Data(Value::Object(_)) => "a table".into(),
        };
        Err(InputError::WrongType(found))
    }

    pub fn name(self) -> Result<String, InputError> {
        let name = self.text()?;
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte);
        if (1..=253).contains(&name.len()) && name.bytes().all(plain) {
            return Ok(name.into());
        }
        Err(InputError::malformed(&name, "a name: use 1 to 253 letters, digits and any of . - _ :"))
    }

    /// Parses a namespace's name. Any text is a valid name, so a string from a document or from
    /// Python is kept exactly. Only a variable or a flag has its quotes and white space removed.
    pub fn namespace(self) -> Result<String, InputError> {
        let name = match self.written {
            Written::Data(Value::String(name)) => name.clone(),
            _ => self.text()?.into(),
        };
        check_namespace(&name)?;
        Ok(name)
    }

    pub fn count(self, range: RangeInclusive<u32>) -> Result<u32, InputError> {
        let text = self.text()?;
        let count = parse_whole_number(&text)
            .ok_or_else(|| InputError::malformed(&text, "a whole number in digits"))?;
        check_range("the value", count, (*range.start()).into(), (*range.end()).into())?;
        Ok(count as u32)
    }

    pub fn size(self, range: RangeInclusive<u64>) -> Result<ByteSize, InputError> {
        let min = ByteSize(*range.start());
        let max = ByteSize(*range.end());
        match self.text()?.parse::<ByteSize>() {
            Ok(size) if range.contains(&size.0) => Ok(size),
            Ok(size) => Err(InputError::SizeOutOfRange { size, min, max }),
            Err(cause) => Err(InputError::NotASize { cause, min, max }),
        }
    }

    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, InputError> {
        let text = self.text()?;
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let choices = choices.iter().map(|(name, _)| name.to_string()).collect();
            InputError::NotAChoice { text: text.into(), choices }
        })
    }

    /// Parses the text with the type's own `FromStr`.
    pub fn parse<T>(self) -> Result<T, InputError>
    where
        T: FromStr<Err: Into<Box<dyn Error + Send + Sync>>>,
    {
        self.text()?.parse().map_err(InputError::parse)
    }

    /// Like [`Self::parse`], but ignores case.
    pub fn keyword<T>(self) -> Result<T, InputError>
    where
        T: FromStr<Err: Into<Box<dyn Error + Send + Sync>>>,
    {
        self.text()?.to_lowercase().parse().map_err(InputError::parse)
    }

    /// Parses a boolean.
    pub fn flag(self) -> Result<bool, InputError> {
        if let Written::Data(Value::Bool(flag)) = self.written {
            return Ok(*flag);
        }
        let text = self.text()?;
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" | "t" | "y" => Ok(true),
            "false" | "no" | "off" | "0" | "f" | "n" => Ok(false),
            _ => Err(InputError::NotBoolean(text.into())),
        }
    }

    /// Parses a number of seconds, or a time with units such as `100ms` or `1m 30s`.
    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration, InputError> {
        let text = self.text()?;
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let duration = seconds
            .or_else(|| time_with_units(&text))
            .ok_or_else(|| InputError::malformed(&text, "a time such as 100ms, 5s or 2m"))?;
        check_range("the time", duration, *range.start(), *range.end())?;
        Ok(duration)
    }

    /// Parses a time to live.
    pub fn ttl(self) -> Result<Duration, InputError> {
        self.duration(Duration::from_nanos(1)..=MAX_TTL)
    }

    /// Splits a list or comma-separated text into its items. Any other value is a list of one.
    pub(super) fn items(self) -> Vec<Self> {
        let written: Vec<_> = match (self.written, self.verbatim()) {
            (Written::Data(Value::Array(values)), _) => values.iter().map(Written::Data).collect(),
            (_, Some(text)) => split_list(text).into_iter().map(Written::Text).collect(),
            (single, None) => vec![single],
        };
        written.into_iter().map(|written| self.with(written)).collect()
    }

    /// Parses a list without duplicates, and reports every item that is refused.
    pub fn list<T: PartialEq + Debug>(
        self,
        count: RangeInclusive<usize>,
        item: fn(Self) -> Result<T, InputError>,
    ) -> Result<Vec<T>, InputError> {
        let written = self.items();
        check_range("the number of items", written.len(), *count.start(), *count.end())?;
        let mut items = Vec::new();
        let mut problems = Vec::new();
        for parsed in written.into_iter().map(item) {
            match parsed {
                Ok(item) if items.contains(&item) => {
                    problems.push(InputError::Duplicate(format!("{item:?}")))
                }
                Ok(item) => items.push(item),
                Err(problem) => problems.push(problem),
            }
        }
        if problems.is_empty() { Ok(items) } else { Err(InputError::Items(problems)) }
    }

    pub fn http_url(self) -> Result<String, InputError> {
        let text = self.text()?;
        let url =
            url::Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        match url.filter(|url| url.query().is_none() && url.fragment().is_none()) {
            // A password would reach the log, so this message does not repeat the URL either.
            _ if text.contains('@') => Err(InputError::CredentialsInUrl),
            // The parser would take a second URL for the path of the first.
            _ if text.contains([',', ';', ' ']) => {
                Err(InputError::malformed(&text, "one URL; give each as an item of a list"))
            }
            Some(url) => Ok(url.as_str().trim_end_matches('/').into()),
            None => {
                Err(InputError::malformed(&text, "an http(s) URL such as https://example.com:9000"))
            }
        }
    }

    /// Parses an http(s) URL, or `unix://` and the absolute path of a socket.
    pub fn etcd_url(self) -> Result<String, InputError> {
        let text = self.text()?;
        if text.starts_with("unix:///") { Ok(text.into()) } else { self.http_url() }
    }

    /// Parses a prefix of object keys: names separated by slashes.
    pub fn object_prefix(self) -> Result<String, InputError> {
        let text = self.text()?;
        check_range("the length", text.len(), 1, 512)?;
        let names = text.trim_matches('/').split('/').map(|name| Input::from(name).name());
        Ok(names.collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    pub(super) fn address(self, default_port: u16) -> Result<Address, InputError> {
        Address::parse(&self.text()?, default_port).map_err(InputError::parse)
    }

    /// Parses an address that others will connect to. It need not resolve on this host.
    pub fn reachable_address(self, default_port: u16) -> Result<String, InputError> {
        let address = self.address(default_port)?;
        let ip = address.host().parse().map(|ip: IpAddr| ip.to_canonical());
        let is_not_a_host = ip
            .is_ok_and(|ip| ip.is_unspecified() || ip.is_multicast() || ip == Ipv4Addr::BROADCAST);
        match address.to_string() {
            text if is_not_a_host || text.ends_with(":0") => Err(InputError::NotAdvertisable(text)),
            text => Ok(text),
        }
    }

    /// Parses an address to listen on. If a name has several addresses, IPv4 is preferred, as it is
    /// by clients.
    pub fn socket_address(self, default_port: u16) -> Result<SocketAddr, InputError> {
        let address = self.address(default_port)?;
        if !self.is_local && address.host().parse::<IpAddr>().is_err() {
            return Ok((placeholder_address(address.host()), address.port()).into());
        }
        let found = address
            .to_string()
            .to_socket_addrs()
            .map_err(|cause| InputError::Unresolved { address: address.clone(), cause })?;
        found.min_by_key(SocketAddr::is_ipv6).ok_or(InputError::NoIpAddress(address))
    }
}

/// Refuses text with hidden characters. The error does not repeat the text, which may be a secret.
fn check_visible(text: &str) -> Result<Cow<'_, str>, InputError> {
    match text.chars().find(|&it| is_hidden(it) || it == char::REPLACEMENT_CHARACTER) {
        None => Ok(text.into()),
        Some(char::REPLACEMENT_CHARACTER) => Err(InputError::NotUtf8),
        Some(hidden) => Err(InputError::HiddenCharacter(hidden)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANY_TIME: RangeInclusive<Duration> = Duration::ZERO..=Duration::MAX;

    #[test]
    fn quotes_line_ends_and_byte_order_marks_around_a_value_make_no_difference() {
        for wrap in ["@", "\"@\"", "'@'", "@\r", "\u{feff} \"@\"\r\n"] {
            let [flag, size, time, count] =
                ["False", "64 MiB", "1m 30s", "1e3"].map(|text| wrap.replace('@', text));
            assert!(!Input::from(&*flag).flag().unwrap());
            assert!(!Input::from(&Value::from(flag)).flag().unwrap());
            assert_eq!(Input::from(&*size).size(0..=u64::MAX).unwrap(), ByteSize(64 << 20));
            assert_eq!(Input::from(&*time).duration(ANY_TIME).unwrap(), Duration::from_secs(90));
            assert_eq!(Input::from(&*count).count(0..=1000).unwrap(), 1000);
        }
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in ["disabled", "\"false", "false # no", "2", ""] {
            assert!(
                Input::from(text).flag().unwrap_err().to_string().contains("neither"),
                "{text}"
            );
        }
        for text in ["1 30s", "5M", "1,5s", "-1", "inf"] {
            assert!(
                Input::from(text)
                    .duration(ANY_TIME)
                    .unwrap_err()
                    .to_string()
                    .contains("not a time")
            );
        }
        assert!(
            Input::from("1.000").count(0..=1000).unwrap_err().to_string().contains("whole number")
        );
        assert!(Input::from("a\u{200b}").text().unwrap_err().to_string().contains("\\u{200b}"));
        assert!(
            Input::from("http://a/,http://b")
                .http_url()
                .unwrap_err()
                .to_string()
                .contains("one URL")
        );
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
