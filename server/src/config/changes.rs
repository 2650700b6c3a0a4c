//! What has been changed on a running node, in the form that is kept across a restart.

use super::Config;
use super::settings::{self, QUOTAS, SETTINGS};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// By dotted name, such as `log.level` or `quotas.experiments`.
pub type Changes = BTreeMap<String, Change>;

/// Null stands for no quota.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// What the file, the variables or the default gave when the node started.
    pub configured: Value,
    pub changed: Value,
}

impl Config {
    fn live_values(&self) -> BTreeMap<String, Value> {
        let plain = SETTINGS.iter().filter(|setting| setting.is_live() && setting.name != QUOTAS);
        let plain = plain.filter_map(|setting| Some((setting.name.into(), (setting.show)(self)?)));
        let quotas = self.quotas.iter();
        let quotas = quotas.map(|(name, &bytes)| (format!("{QUOTAS}.{name}"), bytes.into()));
        plain.chain(quotas).collect()
    }

    /// Adds to `changes` how the live settings differ from those of `before`.
    pub(super) fn record_changes(&mut self, before: &Self) {
        let old = before.live_values();
        let new = self.live_values();
        for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
            let configured = match self.changes.remove(name) {
                Some(earlier) => earlier.configured,
                None => old.get(name).cloned().unwrap_or_default(),
            };
            let changed = new.get(name).cloned().unwrap_or_default();
            if changed != configured {
                self.changes.insert(name.clone(), Change { configured, changed });
            }
        }
    }

    /// Applies the changes of an earlier run. A setting that has been given another value since
    /// then keeps that value, because it is the later decision.
    pub fn resume(&mut self, kept: &Changes) {
        let current = self.live_values();
        for (name, change) in kept {
            let is_as_it_was = *current.get(name).unwrap_or(&Value::Null) == change.configured;
            if is_as_it_was && !self.changes.contains_key(name) && self.set(name, &change.changed) {
                self.changes.insert(name.clone(), change.clone());
            }
        }
    }

    /// Returns false if this release has no such live setting or value.
    fn set(&mut self, name: &str, value: &Value) -> bool {
        match (name.split_once('.'), settings::find(name)) {
            (Some((QUOTAS, namespace)), _) => {
                settings::set_quota(self, namespace, value.into()).is_ok()
            }
            (_, Some(setting)) => setting.is_live() && (setting.apply)(self, value.into()).is_ok(),
            _ => false,
        }
    }
}
