//! Reads a client's options from the command's flags or Python's arguments, and from the
//! environment.

use super::error::InputError;
use super::input::Input;
use super::secret::Secret;
use super::variables::{Variables, name_of};
use serde_json::{Map, Value};
use std::path::PathBuf;
use tensortier_client::{DEFAULT_ADDRESS, Options};
use tensortier_common::limits::{self, check_range};
use tensortier_transport::DEFAULT_PORT;
use tensortier_transport::rdma::{Choice, MAX_DEVICES};

/// Where and how a client connects.
pub struct ClientConfig {
    pub addresses: Vec<String>,
    pub options: Options,
    /// Whether an argument or a variable has named the namespace.
    pub has_explicit_namespace: bool,
    token_file: Option<PathBuf>,
}

/// The options that also have a variable.
const WITH_VARIABLES: [&str; 10] = [
    "address",
    "namespace",
    "transport",
    "timeout",
    "token",
    "token_file",
    "ca_file",
    "cert_file",
    "key_file",
    "rdma_devices",
];
const TOKEN_OPTIONS: [&str; 2] = ["token", "token_file"];

pub(super) fn variables() -> impl Iterator<Item = String> {
    WITH_VARIABLES.into_iter().map(name_of)
}

/// Returns `None` for an empty argument, which unsets the option even if its variable is set.
fn unless_empty<'a, T>(
    input: Input<'a>,
    read: fn(Input<'a>) -> Result<T, InputError>,
) -> Result<Option<T>, InputError> {
    (input.verbatim() != Some("")).then(|| read(input)).transpose()
}

fn addresses(input: Input<'_>) -> Result<Vec<String>, InputError> {
    let items = input.items();
    check_range("the number of addresses", items.len(), 1, limits::MAX_ADDRESSES)?;
    items.into_iter().map(|item| Ok(item.address(DEFAULT_PORT)?.to_string())).collect()
}

impl ClientConfig {
    /// Arguments override variables, and a null argument counts as not given. An argument for
    /// `token` or `token_file` overrides the variables of both.
    pub fn read(arguments: &Map<String, Value>, variables: &Variables) -> Result<Self, InputError> {
        let is_given = |name: &str| arguments.get(name).is_some_and(|value| !value.is_null());
        let mut config = Self::defaults();
        let gives_token = TOKEN_OPTIONS.into_iter().any(is_given);
        for name in WITH_VARIABLES {
            let is_overridden = is_given(name) || (gives_token && TOKEN_OPTIONS.contains(&name));
            if !is_overridden {
                variables.read(&name_of(name), |input| config.set(name, input))?;
            }
        }
        for (name, value) in arguments.iter().filter(|(name, _)| is_given(name)) {
            config.set(name, value.into()).map_err(|error| error.within(name))?;
        }
        if let Some(path) = &config.token_file {
            let shown = |name: &str| if gives_token { name.into() } else { name_of(name) };
            let [token, file] = TOKEN_OPTIONS.map(shown);
            if config.options.token.is_some() {
                return Err(InputError::BothSet(token, file));
            }
            let secret = Secret::read(path).map_err(|error| error.within(file))?;
            config.options.token = Some(secret.into_text());
        }
        Ok(config)
    }

    /// Checks one argument, and opens no file.
    pub fn check(name: &str, value: &Value) -> Result<(), InputError> {
        Self::defaults().set(name, value.into())
    }

    fn defaults() -> Self {
        let addresses = vec![DEFAULT_ADDRESS.into()];
        Self {
            addresses,
            options: Options::default(),
            has_explicit_namespace: false,
            token_file: None,
        }
    }

    fn set(&mut self, name: &str, input: Input<'_>) -> Result<(), InputError> {
        let options = &mut self.options;
        match name {
            "address" => self.addresses = addresses(input)?,
            "namespace" => {
                options.namespace = input.namespace()?;
                self.has_explicit_namespace = true;
            }
            "kind" => options.kind = Some(input.keyword()?),
            "transport" => options.transport = input.keyword()?,
            "timeout" => {
                options.timeout = input.duration(limits::MIN_TIMEOUT..=limits::MAX_TIMEOUT)?
            }
            "verify" => options.verify = input.flag()?,
            "token" => options.token = unless_empty(input, Input::token)?.map(Secret::into_text),
            "token_file" => self.token_file = unless_empty(input, Input::path)?,
            "ca_file" => options.ca_file = unless_empty(input, Input::path)?,
            "cert_file" => options.cert_file = unless_empty(input, Input::path)?,
            "key_file" => options.key_file = unless_empty(input, Input::path)?,
            "device" => options.device = Some(input.count(0..=u16::MAX.into())? as u16),
            "rdma_devices" => {
                let devices: Vec<Choice> = input.list(0..=MAX_DEVICES, Input::parse)?;
                options.rdma_devices = devices.iter().map(Choice::to_string).collect();
            }
            "request_bytes" => options.request_bytes = input.size(1..=u64::MAX)?.0,
            "request_items" => {
                options.request_items = input.count(1..=limits::MAX_REQUEST_KEYS as u32)? as usize
            }
            "in_flight_bytes" => options.in_flight_bytes = input.size(1..=u64::MAX)?.0,
            "chunk_bytes" => {
                let range = limits::MIN_CHUNK_BYTES as u64..=limits::MAX_CHUNK_BYTES as u64;
                options.chunk_bytes = input.size(range)?.0 as usize;
            }
            _ => return Err(InputError::UnknownOption),
        }
        Ok(())
    }
}
