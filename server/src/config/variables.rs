//! The `TENSORTIER_*` variables of the environment.

use super::input::{Input, unquote};
use super::settings::{SETTINGS, Setting};
use super::{Problem, client};
use std::collections::BTreeMap;

const PREFIX: &str = "TENSORTIER_";
pub const CONFIG: &str = "TENSORTIER_CONFIG";
pub const INSECURE: &str = "TENSORTIER_INSECURE";

/// The variable of a setting or of an option.
pub fn name_of(setting: &str) -> String {
    format!("{PREFIX}{}", setting.replace('.', "_").to_uppercase())
}

/// Those that are set. An empty one counts as not set.
#[derive(Default)]
pub struct Variables(BTreeMap<String, String>);

impl FromIterator<(String, String)> for Variables {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(all: I) -> Self {
        // A name in the wrong case, or behind a byte-order mark, is kept so that it can be pointed out.
        let is_ours = |name: &str| unquote(name).to_uppercase().starts_with(PREFIX);
        let is_kept =
            |(name, value): &(String, String)| is_ours(name) && !unquote(value).is_empty();
        Self(all.into_iter().filter(is_kept).collect())
    }
}

/// Kubernetes sets these for a Service whose name starts with `tensortier`, and the tests have their own.
fn belongs_to_another_program(name: &str, value: &str) -> bool {
    let has_port_number = name.split("_PORT_").skip(1).any(|it| it.starts_with(char::is_numeric));
    has_port_number
        || name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || name.ends_with("_PORT") && value.contains("://")
        || name.starts_with("TENSORTIER_TEST_")
}

impl Variables {
    pub fn of_this_process() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Reads a variable if it is set. A refusal names it.
    pub fn read<'a, T>(
        &'a self,
        name: &str,
        read: impl FnOnce(Input<'a>) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let value = self.get(name).map(|text| read(text.into()));
        value.transpose().map_err(|why| format!("{name}: {why}"))
    }

    /// A warning for each variable that neither a node nor a client reads.
    pub fn unknown(&self) -> Vec<Problem> {
        let settings = SETTINGS.iter().flat_map(Setting::variables);
        let known: Vec<_> =
            settings.chain(client::variables()).chain([CONFIG, INSECURE].map(Into::into)).collect();
        let warn = |name: &String| {
            let spelt: String = name.to_uppercase().chars().take(100).collect();
            let distance = |other: &&String| strsim::osa_distance(other, &spelt);
            let remedy = match known.iter().min_by_key(distance).filter(|it| distance(it) <= 3) {
                Some(near) => format!("did you mean {near}?"),
                None => "`tensortier config default` lists the settings".into(),
            };
            let problem = Problem::new(format_args!("ignored, since nothing reads it; {remedy}"));
            Problem { field: Some(name.clone()), ..problem }
        };
        let ours = self.0.iter().filter(|(name, value)| !belongs_to_another_program(name, value));
        ours.map(|(name, _)| name).filter(|name| !known.contains(name)).map(warn).collect()
    }
}
