//! Asking the bucket what it has in a key's place.

use super::bucket::Endpoint;
use super::failure::Failure;
use super::format::{Description, Header, MAX_HEADER_BYTES, removed_at};
use super::state::{CONCURRENCY, ObjectTier, Target};
use crate::core::Namespace;
use crate::tiers::envelope::Unreadable;
use futures_util::{StreamExt, stream};
use object_store::{Error, GetOptions, ObjectStore};
use tensortier_common::Stat;

pub enum Occupant {
    Nothing,
    Value(Description),
    /// A tombstone, or a value that has expired or is damaged. A put from after `since` may replace it.
    Replaceable {
        since: u64,
        e_tag: Option<String>,
    },
    NewerFormat,
}

/// The first bytes of an object, and its ETag.
async fn read_start(
    endpoint: &Endpoint,
    target: &Target<'_>,
) -> Result<(Vec<u8>, Option<String>), Error> {
    let options = GetOptions::new().with_range(Some(0..MAX_HEADER_BYTES as u64));
    let response = endpoint.s3.get_opts(&target.path, options).await?;
    let e_tag = response.meta.e_tag.clone();
    Ok((response.bytes().await?.into(), e_tag))
}

impl ObjectTier {
    pub(super) async fn occupant(&self, target: &Target<'_>) -> Result<Occupant, Failure> {
        let get = |endpoint| self.bucket.step(0, read_start(endpoint, target));
        let Some((bytes, e_tag)) = self.bucket.request(get).await? else {
            return Ok(Occupant::Nothing);
        };
        let since = match Header::parse(&bytes, target.namespace.name, target.key) {
            Ok(header) if self.has_expired(&header.description) => header.description.expiry,
            Ok(header) => match self.later_removal(target, header.put_at).await? {
                None => return Ok(Occupant::Value(header.description)),
                removal => removal,
            },
            Err(Unreadable::Newer { .. }) => return Ok(Occupant::NewerFormat),
            Err(Unreadable::Damaged) => removed_at(&bytes),
        };
        Ok(Occupant::Replaceable { since: since.unwrap_or(0), e_tag })
    }

    /// From the presence cache, or else by a request.
    pub(super) async fn look_up(&self, target: &Target<'_>) -> Result<Option<Stat>, Failure> {
        if let Some(stat) = self.presence.lock().get(&target.id, self.port.now()) {
            return Ok(Some(stat));
        }
        Ok(match self.occupant(target).await? {
            Occupant::Value(found) => Some(self.note_present(target.id, &found)),
            _ => None,
        })
    }

    /// With `leading`, the answers end with the first miss.
    pub(super) async fn look_up_all(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        leading: bool,
    ) -> Vec<Option<Stat>> {
        let cache_only = self.settings.presence.cache_only;
        let generation = match cache_only {
            true => self.known_generation(namespace.name),
            false => self.generation(namespace.name).await.ok(),
        };
        let Some(generation) = generation else { return Vec::new() };
        let ask = async |key: &[u8]| {
            let target = self.target(namespace, generation, key);
            if cache_only {
                return self.presence.lock().get(&target.id, self.port.now());
            }
            let _locked = self.lock_object(target.id).await;
            self.look_up(&target).await.ok().flatten()
        };
        let questions: Vec<_> = keys.iter().map(|key| ask(key)).collect();
        let mut answers = stream::iter(questions).buffered(CONCURRENCY);
        let mut stats = Vec::new();
        while !(leading && stats.last() == Some(&None))
            && let Some(stat) = answers.next().await
        {
            stats.push(stat);
        }
        stats
    }
}
