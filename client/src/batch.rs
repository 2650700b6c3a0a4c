//! The results of a call, one for each key.
//!
//! Inside the crate, every status but `Ok` is an `Err`, a miss included. Before a public call
//! returns, [`Batch::misses_as_none`] or [`Batch::answers_as_statuses`] leaves only failures so.

use crate::error::{Error, Message};
use std::time::Duration;
use tensortier_common::Status;

/// One result for each key, in the caller's order. An `Err` is a failure, never a miss.
#[derive(Debug)]
#[must_use = "keys may have failed; call `check`"]
pub struct Batch<T> {
    pub(crate) results: Vec<Result<T, Status>>,
    /// Why the keys that are `Unavailable` or `Timeout` got no answer.
    pub(crate) cause: Option<Message>,
}

impl<T> Batch<T> {
    /// A batch in which every key is `Unavailable` until it gets its answer.
    pub(crate) fn unanswered(keys: usize) -> Self {
        Self::all(keys, Status::Unavailable)
    }

    pub(crate) fn all(keys: usize, status: Status) -> Self {
        Self { results: (0..keys).map(|_| Err(status)).collect(), cause: None }
    }

    /// The batch of one key that has taken several steps. Only errors of the whole call stay errors.
    pub(crate) fn of_one(result: Result<T, Error>) -> Result<Self, Error> {
        let mut batch = Self::unanswered(1);
        batch.set(0, result).map(|()| batch)
    }

    /// See [`Batch::of_one`].
    pub(crate) fn set(&mut self, index: usize, result: Result<T, Error>) -> Result<(), Error> {
        match result {
            Ok(output) => self.results[index] = Ok(output),
            Err(Error::Failed {
                status: status @ (Status::Unavailable | Status::Timeout),
                message,
            }) => self.fail(index, status, message),
            Err(Error::Failed { status, .. }) => self.results[index] = Err(status),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The inverse of [`Batch::of_one`].
    pub(crate) fn into_only(mut self) -> Result<T, Error> {
        self.check_each()?;
        self.results.remove(0).map_err(Error::of_status)
    }

    /// Returns the first failure, without a word about the batch, whose keys the caller may not know of.
    pub(crate) fn check_each(&self) -> Result<(), Error> {
        let mut statuses = self.results.iter().filter_map(|result| result.as_ref().err());
        match statuses.find(|status| status.is_failure()) {
            Some(&status) => Err(Error::failed(status, self.reason_for(status))),
            None => Ok(()),
        }
    }

    fn reason_for(&self, status: Status) -> Message {
        let is_unanswered = matches!(status, Status::Unavailable | Status::Timeout);
        self.cause.clone().filter(|_| is_unanswered).unwrap_or_else(|| status.meaning().into())
    }

    pub(crate) fn append(&mut self, next: Self) {
        self.results.extend(next.results);
        self.cause = self.cause.take().or(next.cause);
    }

    /// Takes the results of a later step, which has sent only the keys at `indices`.
    pub(crate) fn take_from(&mut self, mut later: Self, indices: &[usize]) {
        for &index in indices {
            std::mem::swap(&mut self.results[index], &mut later.results[index]);
        }
        self.cause = later.cause.or(self.cause.take());
    }

    /// Fails these keys with `Timeout`, because the caller's deadline has passed.
    pub(crate) fn fail_by_deadline(
        &mut self,
        indices: impl Iterator<Item = u32>,
        deadline: Option<Duration>,
    ) {
        indices.for_each(|index| self.results[index as usize] = Err(Status::Timeout));
        let deadline = deadline.unwrap_or_default();
        self.cause = Some(format!("the caller's deadline of {deadline:?} passed").into());
    }

    /// Fails one key, for a step that follows the node's answer, such as a copy to a GPU.
    #[doc(hidden)]
    pub fn fail(&mut self, index: usize, status: Status, cause: impl Into<Message>) {
        self.results[index] = Err(status);
        self.cause = Some(cause.into());
    }

    pub fn results(&self) -> &[Result<T, Status>] {
        &self.results
    }

    pub fn into_results(self) -> Vec<Result<T, Status>> {
        self.results
    }

    /// Every result, or an error if any key failed.
    pub fn check(self) -> Result<Vec<T>, Error> {
        match self.failure() {
            Some(error) => Err(error),
            None => Ok(self.results.into_iter().flatten().collect()),
        }
    }

    /// An error that says how many keys failed and why the first did, if any key failed.
    pub fn failure(&self) -> Option<Error> {
        let results = self.results.iter().enumerate();
        let mut failures = results.filter_map(|(at, result)| Some((at, *result.as_ref().err()?)));
        let (at, status) = failures.next()?;
        let why = self.reason_for(status);
        let failed = 1 + failures.count();
        let text = match self.results.len() {
            1 => format!("{status}: {why}"),
            all => format!(
                "{failed} of {all} keys failed, first the one at index {at} with {status}: {why}"
            ),
        };
        Some(Error::failed(status, why.reworded(text)))
    }

    pub(crate) fn has_failures(&self) -> bool {
        self.results.iter().any(|result| result.as_ref().is_err_and(|status| status.is_failure()))
    }

    /// The indices of the keys whose values failed a checksum.
    pub(crate) fn corrupt_indices(&self) -> Vec<usize> {
        let is_corrupt = |&index: &usize| matches!(self.results[index], Err(Status::Corrupt));
        (0..self.results.len()).filter(is_corrupt).collect()
    }

    pub(crate) fn map<U>(
        self,
        convert: impl FnMut(Result<T, Status>) -> Result<U, Status>,
    ) -> Batch<U> {
        Batch { results: self.results.into_iter().map(convert).collect(), cause: self.cause }
    }

    /// Turns `Err(NotFound)` into `Ok(None)`, and converts what was found.
    pub(crate) fn misses_as_none<U>(self, mut convert: impl FnMut(T) -> U) -> Batch<Option<U>> {
        self.map(|result| match result {
            Err(Status::NotFound) => Ok(None),
            other => other.map(|found| Some(convert(found))),
        })
    }

    /// Turns each result that is no failure, such as `Err(NotFound)`, into `Ok` of its status.
    pub(crate) fn answers_as_statuses(self) -> Batch<Status> {
        self.map(|result| match result {
            Ok(_) => Ok(Status::Ok),
            Err(status) if status.is_failure() => Err(status),
            Err(status) => Ok(status),
        })
    }

    /// The result of a batch of one key.
    pub(crate) fn into_single(self) -> Result<T, Error> {
        assert_eq!(self.results.len(), 1, "the batch has one key");
        Ok(self.check()?.remove(0))
    }
}
