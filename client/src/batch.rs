use crate::{Error, Status};
use std::time::Duration;

/// One result for each key, in the caller's order. An `Err` is a failure, never a miss.
#[derive(Debug)]
#[must_use = "keys may have failed; call `check`"]
pub struct Batch<T> {
    pub(crate) results: Vec<Result<T, Status>>,
    /// Why the keys that are `Unavailable` or `Timeout` got no answer.
    pub(crate) cause: Option<String>,
}

impl<T> Batch<T> {
    pub(crate) fn unanswered(keys: usize) -> Self {
        Self { results: (0..keys).map(|_| Err(Status::Unavailable)).collect(), cause: None }
    }

    /// Blames the caller's deadline for these keys.
    pub(crate) fn expire(
        &mut self,
        indices: impl Iterator<Item = u32>,
        deadline: Option<Duration>,
    ) {
        indices.for_each(|index| self.results[index as usize] = Err(Status::Timeout));
        self.cause =
            Some(format!("the caller's deadline of {:?} passed", deadline.unwrap_or_default()));
    }

    /// Fails one key, as when a step after the call has.
    #[doc(hidden)]
    pub fn fail(&mut self, index: usize, status: Status, cause: impl ToString) {
        self.results[index] = Err(status);
        self.cause = Some(cause.to_string());
    }

    pub fn results(&self) -> &[Result<T, Status>] {
        &self.results
    }

    pub fn into_results(self) -> Vec<Result<T, Status>> {
        self.results
    }

    /// Every result, or an error if any key failed.
    pub fn check(self) -> Result<Vec<T>, Error> {
        self.failure().map_or_else(|| Ok(self.results.into_iter().flatten().collect()), Err)
    }

    /// Says how many keys failed, and why the first did.
    pub fn failure(&self) -> Option<Error> {
        let mut failures = self
            .results
            .iter()
            .enumerate()
            .filter_map(|(at, result)| Some((at, *result.as_ref().err()?)));
        let (at, status) = failures.next()?;
        let unanswered = matches!(status, Status::Unavailable | Status::Timeout);
        let why = self.cause.as_deref().filter(|_| unanswered).unwrap_or(status.meaning());
        let message = match (1 + failures.count(), self.results.len()) {
            (_, 1) => format!("{status}: {why}"),
            (failed, all) => format!(
                "{failed} of {all} keys failed, first the one at index {at} with {status}: {why}"
            ),
        };
        Some(Error::Failed { status, message })
    }

    pub(crate) fn map<U>(
        self,
        convert: impl FnMut(Result<T, Status>) -> Result<U, Status>,
    ) -> Batch<U> {
        Batch { results: self.results.into_iter().map(convert).collect(), cause: self.cause }
    }

    /// Turns `NotFound` into `None`.
    pub(crate) fn optional<U>(self, mut convert: impl FnMut(T) -> U) -> Batch<Option<U>> {
        self.map(|result| match result {
            Err(Status::NotFound) => Ok(None),
            other => other.map(|found| Some(convert(found))),
        })
    }

    /// Turns the statuses that are answers into `Ok`.
    pub(crate) fn statuses(self) -> Batch<Status> {
        self.map(|result| match result {
            Ok(_) => Ok(Status::Ok),
            Err(status) if status.is_failure() => Err(status),
            Err(status) => Ok(status),
        })
    }

    pub(crate) fn only(self) -> Result<T, Error> {
        Ok(self.check()?.pop().expect("a batch of one"))
    }
}
