//! The result of validating a configuration.

use super::node::Config;
use super::problem::{Problem, Problems};
use super::settings;
use std::collections::BTreeMap;
use std::fmt::Display;

/// Validation stops reporting after this many errors. A megabyte of input can hold many more.
pub(super) const MAX_ERRORS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CheckOptions {
    /// Whether the configuration is for this host. If not, no file is opened and no host name is
    /// resolved, and the result must not be used to start a node.
    pub is_local: bool,
    /// Whether the node may listen beyond loopback without a token.
    pub insecure: bool,
}

/// A configuration with its problems. [`Checked::into_config`] releases it only if it has no
/// errors.
pub struct Checked {
    pub(super) config: Config,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    pub(super) options: CheckOptions,
    /// Where each section and setting was given, even with an invalid value. Each location is a
    /// [`Problem`] without a message.
    pub(super) locations: BTreeMap<String, Problem>,
}

impl Checked {
    pub(super) fn new(config: Config, options: CheckOptions) -> Self {
        Self {
            config,
            errors: Vec::new(),
            warnings: Vec::new(),
            options,
            locations: BTreeMap::new(),
        }
    }

    pub fn into_config(self) -> Result<Config, Problems> {
        if self.errors.is_empty() { Ok(self.config) } else { Err(Problems(self.errors)) }
    }

    /// Whether the user has given this section or setting.
    pub(super) fn has(&self, name: &str) -> bool {
        self.locations.contains_key(name)
    }

    pub(super) fn report(&mut self, error: Problem) {
        match self.errors.len() {
            ..MAX_ERRORS => self.errors.push(error),
            MAX_ERRORS => self.errors.push(Problem::new("more errors follow; fix these first")),
            _ => {}
        }
    }

    pub(super) fn refuse(&mut self, setting: &str, message: impl Display) {
        self.report(self.problem_with(setting, message));
    }

    pub(super) fn warn(&mut self, setting: &str, message: impl Display) {
        self.warnings.push(self.problem_with(setting, message));
    }

    /// Returns a problem at the location of the setting, or of its section if it was not given.
    fn problem_with(&self, setting: &str, message: impl Display) -> Problem {
        let section = settings::section_of(setting);
        let location = self.locations.get(setting).or_else(|| self.locations.get(section));
        Problem { field: Some(setting.into()), ..location.cloned().unwrap_or_default() }
            .with_message(message)
    }
}
