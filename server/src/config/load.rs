//! The one validator: it applies a document, variables and flags, and collects every problem.

use super::document::Document;
use super::input::{Input, Written, unquote};
use super::problem::shorten;
use super::secret::{looks_random, refuse_path};
use super::settings::{self, QUOTAS, SETTINGS};
use super::shown::Show;
use super::variables::{INSECURE, name_of};
use super::{Config, Problem, Problems, Secret, Variables};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

/// A megabyte of input can hold many more.
const MAX_ERRORS: usize = 1000;

/// A value from the command line.
pub struct Flag<'a> {
    pub name: &'static str,
    pub setting: &'static str,
    pub value: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Purpose {
    /// Whether the configuration is for this host. Otherwise no file is opened and no name is looked up.
    pub is_local: bool,
    /// Whether the node may listen beyond loopback without a token.
    pub insecure: bool,
}

/// A configuration, which may be used only if there are no errors.
pub struct Checked {
    pub(super) config: Config,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    pub(super) purpose: Purpose,
    /// Where each section and setting has been given, validly or not.
    pub(super) given: BTreeMap<String, Problem>,
}

impl Config {
    /// Flags override variables, which override the document.
    pub fn check(
        document: &Document,
        variables: &Variables,
        flags: &[Flag<'_>],
        purpose: Purpose,
    ) -> Checked {
        let mut checked = Checked::new(Self::default(), purpose);
        checked.take_document(document);
        checked.take_overrides(variables, flags);
        checked.take_client_variables(variables);
        match variables.read(INSECURE, Input::flag) {
            Ok(insecure) => checked.purpose.insecure |= insecure == Some(true),
            Err(why) => checked.report(Problem::new(why)),
        }
        checked.warnings.extend(variables.unknown());
        checked.check_rules();
        checked
    }

    /// Changes only what the document names, and only if all of that can change live.
    pub fn patch(&self, document: &Document) -> Result<Self, Problems> {
        let mut checked = Checked::new(self.clone(), Purpose { is_local: false, insecure: false });
        checked.take_document(document);
        for setting in SETTINGS.iter().filter(|setting| !setting.is_live()) {
            if (setting.show)(self) != (setting.show)(&checked.config) {
                let remedy = "change it where the node reads its configuration";
                checked.refuse(setting.name, format_args!("it needs a restart; {remedy}"));
            }
        }
        checked.config.record_changes(self);
        checked.accept()
    }
}

/// A value as messages may show it.
fn quoted(field: &str, value: &Value) -> Option<String> {
    let text = value.to_string();
    // An unknown field may hold anything, unless it is only misspelt.
    let is_misspelt = || strsim::osa_distance(settings::nearest(field), &shorten(field)) <= 2;
    let is_known = settings::section_of(field) == QUOTAS || settings::find(field).is_some();
    let may_be_secret =
        text.contains(['@', '{']) || field.ends_with("_file") && looks_random(&text);
    (!may_be_secret && (is_known || is_misspelt())).then(|| shorten(&text))
}

impl Checked {
    fn new(config: Config, purpose: Purpose) -> Self {
        Self { config, errors: Vec::new(), warnings: Vec::new(), purpose, given: BTreeMap::new() }
    }

    pub fn accept(self) -> Result<Config, Problems> {
        if self.errors.is_empty() { Ok(self.config) } else { Err(Problems(self.errors)) }
    }

    fn report(&mut self, problem: Problem) {
        match self.errors.len() {
            ..MAX_ERRORS => self.errors.push(problem),
            MAX_ERRORS => self.errors.push(Problem::new("more follow; mend these first")),
            _ => {}
        }
    }

    /// A problem with a setting, at the place where that or else its section was given.
    pub(super) fn about(&self, field: &str, message: impl Display) -> Problem {
        let place = self.given.get(field).or_else(|| self.given.get(settings::section_of(field)));
        Problem { field: Some(field.into()), ..place.cloned().unwrap_or_default() }.saying(message)
    }

    pub(super) fn refuse(&mut self, field: &str, message: impl Display) {
        self.report(self.about(field, message));
    }

    fn take_document(&mut self, document: &Document) {
        let source = document.path.as_ref().map(|path| format!("{path:?}"));
        let directory = document.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let at = |line| Problem { line, source: source.clone(), ..Problem::default() };
        for error in &document.syntax_errors {
            self.report(Problem { source: source.clone(), ..error.clone() });
        }
        self.given.extend(document.sections.iter().map(|(name, line)| (name.clone(), at(*line))));
        if document.is_blank {
            self.warnings.push(at(None).saying("it is empty, so it sets nothing"));
        }
        let mut seen = BTreeSet::new();
        for field in &document.fields {
            if self.errors.len() > MAX_ERRORS {
                break;
            }
            let Some(value) = &field.value else {
                self.given.insert(field.name.clone(), at(field.line));
                continue;
            };
            let place = Problem { value: quoted(&field.name, value), ..at(field.line) };
            if !seen.insert(&field.name) {
                let place = Problem { field: Some(shorten(&field.name)), ..place };
                self.report(place.saying("it is given twice; remove one"));
                continue;
            }
            self.take(&field.name, Written::Data(value), directory, place);
        }
        self.errors.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
    }

    fn take_overrides(&mut self, variables: &Variables, flags: &[Flag<'_>]) {
        for setting in SETTINGS {
            let mut set = setting.variables().filter(|name| variables.get(name).is_some());
            let first = set.next();
            if let Some(flag) = flags.iter().find(|flag| flag.setting == setting.name) {
                self.take_text(setting.name, flag.value, flag.name);
            } else if let Some(first) = first {
                self.take_text(setting.name, variables.get(&first).unwrap_or_default(), &first);
                set.for_each(|other| self.ignore(other, format_args!("{first} is set")));
            }
        }
    }

    /// The variables that tell a client its token and its authorities tell a node the same. A
    /// node's own setting comes first, since the environment may be that of another node's client.
    fn take_client_variables(&mut self, variables: &Variables) {
        const TOKEN_FILE: &str = "security.token_file";
        for (option, setting) in [("token_file", TOKEN_FILE), ("ca_file", "security.ca_file")] {
            let name = name_of(option);
            let Some(text) = variables.get(&name) else { continue };
            let own = settings::find(setting).and_then(|setting| (setting.show)(&self.config));
            if !self.has(setting) {
                self.take_text(setting, text, &name);
            } else if own != Input::from(text).path().ok().show() {
                self.ignore(name, format_args!("{setting} is set"));
            }
        }
        let name = name_of("token");
        let read = |token| refuse_path(token).and_then(|()| Secret::for_a_header(token));
        match variables.get(&name).map(unquote).map(read) {
            None => {}
            Some(_) if self.has(TOKEN_FILE) => self.ignore(name, "a token file is set"),
            Some(Ok(token)) => self.config.token = Some(token),
            Some(Err(why)) => self.report(Problem { field: Some(name), ..Problem::new(why) }),
        }
        let name = name_of("cert_file");
        if variables.get(&name).is_some() && !self.has("security.tls_cert") {
            self.ignore(name, "it is a client's; a node's certificate is security.tls_cert");
        }
    }

    fn ignore(&mut self, variable: String, reason: impl Display) {
        let problem = Problem::new(format_args!("ignored, since {reason}"));
        self.warnings.push(Problem { field: Some(variable), ..problem });
    }

    /// `source` is a variable or a flag.
    fn take_text(&mut self, name: &str, text: &str, source: &str) {
        let value = quoted(name, &text.into());
        let place = Problem { source: Some(source.into()), value, ..Problem::default() };
        self.take(name, Written::Text(text), Path::new(""), place);
    }

    fn take(&mut self, name: &str, written: Written<'_>, directory: &Path, place: Problem) {
        let input = Input { written, base: directory, is_local: self.purpose.is_local };
        let applied = match (settings::find(name), name.split_once('.')) {
            (Some(setting), _) => {
                let section = Problem { value: None, ..place.clone() };
                self.given.entry(settings::section_of(name).into()).or_insert(section);
                self.given.insert(name.into(), place.clone());
                (setting.apply)(&mut self.config, input)
            }
            (None, Some((QUOTAS, namespace))) => {
                settings::set_quota(&mut self.config, namespace, input)
            }
            _ if settings::is_section(name) => Err(format!("it is a section; write [{name}]")),
            _ => Err(format!("unknown; did you mean {}?", settings::nearest(&shorten(name)))),
        };
        if let Err(message) = applied {
            self.report(Problem { field: Some(shorten(name)), ..place }.saying(message));
        }
    }
}
