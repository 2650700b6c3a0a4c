//! The `TENSORTIER_*` variables of the environment.

use super::error::InputError;
use super::input::{Input, unquote};
use std::collections::BTreeMap;

const PREFIX: &str = "TENSORTIER_";
pub const CONFIG: &str = "TENSORTIER_CONFIG";
pub const INSECURE: &str = "TENSORTIER_INSECURE";

/// Returns the name of the variable for a node's setting or a client's option.
pub fn name_of(setting: &str) -> String {
    format!("{PREFIX}{}", setting.replace('.', "_").to_uppercase())
}

/// A snapshot of the `TENSORTIER_*` variables. An empty variable counts as not set.
#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl FromIterator<(String, String)> for Variables {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(all: I) -> Self {
        // A name in the wrong case, or after a byte-order mark, is kept so that it gets a warning.
        let is_ours = |name: &str| unquote(name).to_uppercase().starts_with(PREFIX);
        let is_kept =
            |(name, value): &(String, String)| is_ours(name) && !unquote(value).is_empty();
        Self(all.into_iter().filter(is_kept).collect())
    }
}

impl Variables {
    pub fn of_this_process() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }

    /// Parses a variable if it is set. An error includes the variable's name.
    pub fn read<'a, T>(
        &'a self,
        name: &str,
        read: impl FnOnce(Input<'a>) -> Result<T, InputError>,
    ) -> Result<Option<T>, InputError> {
        let value = self.get(name).map(|text| read(text.into()));
        value.transpose().map_err(|error| error.within(name))
    }
}
