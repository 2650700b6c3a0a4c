//! Writes that the service carries out only if the object is still as the writer saw it.

use super::bucket::{Bucket, Endpoint};
use super::failure::{self, Failure};
use object_store::client::{HttpClient, HttpConnector};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, HeaderMap, ObjectStore, PutMode, PutPayload, UpdateVersion,
};
use reqwest::header::{IF_MATCH, IF_NONE_MATCH};

/// What must be true of an object for a write to replace it.
#[derive(Debug, Clone)]
pub enum Condition {
    /// The write is unconditional.
    None,
    /// The object does not exist.
    Absent,
    /// The object has this ETag.
    Is(String),
}

/// Gives a new S3 client an existing pool of connections.
#[derive(Debug)]
struct SharedConnections(HttpClient);

impl HttpConnector for SharedConnections {
    fn connect(&self, _: &ClientOptions) -> Result<HttpClient, Error> {
        Ok(self.0.clone())
    }
}

/// Turns a failed condition into `Ok(false)`. That includes the 409 which S3 answers to one of two
/// conditional writes that race.
fn is_written<T>(answer: Result<T, Error>) -> Result<bool, Error> {
    match answer {
        Ok(_) => Ok(true),
        Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => Ok(false),
        Err(error) => Err(error),
    }
}

impl Bucket {
    /// Writes an object in one request. Returns false if the condition does not hold.
    pub async fn put(
        &self,
        endpoint: &Endpoint,
        path: &Path,
        bytes: Vec<u8>,
        condition: &Condition,
    ) -> Result<bool, Error> {
        let mode = match condition.clone() {
            Condition::None => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Is(tag) => {
                PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None })
            }
        };
        let payload = PutPayload::from(bytes);
        let put = || endpoint.s3.put_opts(path, payload.clone(), mode.clone().into());
        is_written(self.write_step(payload.content_length(), put).await)
    }

    /// Writes a small object unconditionally, at the first endpoint that accepts it.
    pub async fn overwrite(&self, path: &Path, bytes: &[u8]) -> Result<(), Failure> {
        let put = |endpoint| self.put(endpoint, path, bytes.into(), &Condition::None);
        if self.request(put).await? == Some(true) { Ok(()) } else { Err(Failure::Refused) }
    }

    /// Like [`Bucket::put`], but as a multipart upload of `count` parts, which `part` produces one
    /// at a time. It also returns false if `part` gives `None`. An upload that does not complete is
    /// aborted, unless this future is dropped.
    pub async fn put_in_parts<F: Future<Output = Option<Vec<u8>>>>(
        &self,
        endpoint: &Endpoint,
        path: &Path,
        count: usize,
        part: impl Fn(usize) -> F,
        condition: &Condition,
    ) -> Result<bool, Error> {
        let s3 = &endpoint.s3;
        let id = self.write_step(0, || s3.create_multipart(path)).await?;
        let upload = async {
            let mut parts = Vec::new();
            let mut total_bytes = 0;
            for number in 0..count {
                let Some(payload) = part(number).await.map(PutPayload::from) else {
                    return Ok(false);
                };
                total_bytes += payload.content_length();
                let put = || s3.put_part(path, &id, number, payload.clone());
                parts.push(self.write_step(payload.content_length(), put).await?);
            }
            // The service may copy all the parts before it answers.
            let complete = || endpoint.complete(path, &id, parts.clone(), condition);
            is_written(self.write_step(total_bytes, complete).await)
        };
        let written = upload.await;
        if !matches!(written, Ok(true)) {
            let _ = self.step(0, s3.abort_multipart(path, &id)).await;
        }
        written
    }

    /// Whether the service honours conditional writes. Some services refuse them, and some ignore
    /// the condition. The first call tests that on the object `probe`.
    pub async fn has_conditions(&self, probe: &Path) -> Result<bool, Failure> {
        let find_out = async || {
            let honoured =
                self.request(|endpoint| self.probe(endpoint, probe)).await? == Some(true);
            if !honoured {
                tracing::warn!(
                    "the object store has no conditional writes, so each read of an object takes a \
                     second request, and of two uploads of a key at the same moment the later wins"
                );
            }
            Ok(honoured)
        };
        self.has_conditions.get_or_try_init(find_out).await.copied()
    }

    /// Creates an object, and returns whether every write to it with a false condition then fails.
    async fn probe(&self, endpoint: &Endpoint, path: &Path) -> Result<bool, Error> {
        let content = || b"probe".to_vec();
        let part = |_| std::future::ready(Some(content()));
        let all_fail = async {
            self.put(endpoint, path, content(), &Condition::None).await?;
            for condition in [Condition::Absent, Condition::Is(format!("\"{:032}\"", 0))] {
                if self.put(endpoint, path, content(), &condition).await?
                    || self.put_in_parts(endpoint, path, 1, part, &condition).await?
                {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        match all_fail.await {
            Err(error) if matches!(failure::status(&error), Some(400 | 403 | 405 | 501)) => {
                Ok(false)
            }
            outcome => outcome,
        }
    }
}

impl Endpoint {
    /// Completes a multipart upload if `condition` holds. object_store cannot attach a condition to
    /// this call, so it builds a client that sends the condition's header with every request.
    async fn complete(
        &self,
        path: &Path,
        id: &String,
        parts: Vec<PartId>,
        condition: &Condition,
    ) -> Result<(), Error> {
        let (name, value) = match condition {
            Condition::None => return self.s3.complete_multipart(path, id, parts).await.map(drop),
            Condition::Absent => (IF_NONE_MATCH, "*"),
            Condition::Is(tag) => (IF_MATCH, tag.as_str()),
        };
        let value = value.parse().expect("an ETag came in a header");
        let options =
            self.options.clone().with_default_headers(HeaderMap::from_iter([(name, value)]));
        let client = (self.builder.clone())
            .with_client_options(options)
            .with_credentials(self.s3.credentials().clone())
            .with_http_connector(SharedConnections(self.connections.clone()))
            .build()?;
        client.complete_multipart(path, id, parts).await.map(drop)
    }
}
