//! Where the bytes of a split value come from.

use crate::buffer::Value;
use crate::error::{Error, Message};
use std::collections::VecDeque;
use tensortier_common::{Layout, Status};
use tokio::io::{AsyncRead, AsyncReadExt};

/// A stream passes through memory in steps of this size, which is a whole number of any fragments.
pub const STREAM_STEP_BYTES: usize = 32 << 20;

pub enum Content<'a, 'v> {
    Value(&'a Value<'v>),
    Stream {
        /// At least this many bytes are expected.
        size: u64,
        /// The steps that have been read already.
        start: VecDeque<Vec<u8>>,
        rest: &'a mut (dyn AsyncRead + Unpin + Send),
    },
}

impl Content<'_, '_> {
    /// Its size, as far as that is known, and its layout.
    pub fn describe(&self) -> (u64, Layout) {
        match self {
            Self::Value(value) => (value.len as u64, value.layout.clone()),
            Self::Stream { size, .. } => (*size, Layout::default()),
        }
    }

    /// The next bytes of a stream. They are empty at its end.
    pub async fn next_step(&mut self) -> Result<Vec<u8>, Error> {
        let Self::Stream { start, rest, .. } = self else {
            unreachable!("a value is put as it is")
        };
        match start.pop_front() {
            Some(step) => Ok(step),
            None => read_step(rest).await,
        }
    }
}

pub async fn read_step(reader: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Error> {
    let mut step = Vec::with_capacity(STREAM_STEP_BYTES);
    match reader.take(STREAM_STEP_BYTES as u64).read_to_end(&mut step).await {
        Ok(_) => Ok(step),
        Err(error) => Err(Error::failed(
            Status::Unavailable,
            Message::with_context("cannot read the value", error),
        )),
    }
}
