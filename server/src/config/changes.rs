//! Records which settings were changed on a running node, and applies them again after a restart.

use super::node::{Change, Changes, Config};
use super::settings::{self, QUOTAS, SETTINGS};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

impl Config {
    /// Returns the settings that can change without a restart, with one entry for each quota.
    fn live_values(&self) -> BTreeMap<String, Value> {
        let plain = SETTINGS.iter().filter(|setting| setting.is_live() && setting.name != QUOTAS);
        let plain = plain.filter_map(|setting| Some((setting.name.into(), (setting.show)(self)?)));
        let quotas = self.quotas.iter();
        let quotas = quotas.map(|(name, &bytes)| (format!("{QUOTAS}.{name}"), bytes.into()));
        plain.chain(quotas).collect()
    }

    /// Updates `changes` with the differences from `before`. A setting that is back at its
    /// configured value is dropped from `changes`.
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

    /// Applies the changes that an earlier run saved. A setting whose configured value has been
    /// edited since then keeps the edited value, because that is the later decision.
    pub fn restore_changes(&mut self, saved: &Changes) {
        let current = self.live_values();
        for (name, change) in saved {
            let is_unedited = *current.get(name).unwrap_or(&Value::Null) == change.configured;
            if is_unedited && !self.changes.contains_key(name) && self.set(name, &change.changed) {
                self.changes.insert(name.clone(), change.clone());
            }
        }
    }

    /// Sets one live setting. Returns false if the setting or its value is unknown, as it may be
    /// when a later release has saved it.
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
