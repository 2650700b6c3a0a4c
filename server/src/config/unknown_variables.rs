//! Warns of `TENSORTIER_*` variables that nothing reads, which are usually misspelt.

use super::client;
use super::problem::Problem;
use super::settings::{SETTINGS, Setting};
use super::variables::{CONFIG, INSECURE, Variables};

/// A known variable is suggested only if it is at most this many edits away.
const MAX_EDIT_DISTANCE: usize = 3;

/// Whether Kubernetes set the variable, for a Service whose name starts with `tensortier`, or the
/// variable configures the tests.
fn belongs_to_another_program(name: &str, value: &str) -> bool {
    let has_port_number = name.split("_PORT_").skip(1).any(|it| it.starts_with(char::is_numeric));
    has_port_number
        || name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.ends_with("_PORT") && value.contains("://"))
        || name.starts_with("TENSORTIER_TEST_")
}

fn warning(name: &str, known: &[String]) -> Problem {
    let spelling: String = name.to_uppercase().chars().take(100).collect();
    let distance = |other: &&String| strsim::osa_distance(other, &spelling);
    let nearest = known.iter().min_by_key(distance);
    let remedy = match nearest.filter(|nearest| distance(nearest) <= MAX_EDIT_DISTANCE) {
        Some(nearest) => format!("did you mean {nearest}?"),
        None => "`tensortier config default` lists the settings".into(),
    };
    let problem = Problem::new(format_args!("ignored, since nothing reads it; {remedy}"));
    Problem { field: Some(name.into()), ..problem }
}

impl Variables {
    /// Returns a warning for each variable that neither a node nor a client reads.
    pub fn unknown(&self) -> Vec<Problem> {
        let mut known: Vec<_> = SETTINGS.iter().flat_map(Setting::variables).collect();
        known.extend(client::variables());
        known.extend([CONFIG.into(), INSECURE.into()]);
        self.iter()
            .filter(|(name, value)| {
                !known.contains(name) && !belongs_to_another_program(name, value)
            })
            .map(|(name, _)| warning(name, &known))
            .collect()
    }
}
