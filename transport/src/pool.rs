//! Streams to one peer, each used by one exchange at a time.

use crate::link::Introduction;
use crate::{ConnectOptions, Error, Link, Stream};
use parking_lot::Mutex;
use std::sync::Arc;

const IDLE_STREAMS: usize = 16;

pub struct Pool<I: Introduction> {
    pub link: Link<I>,
    hello: I,
    idle: Mutex<Vec<Stream>>,
}

impl<I: Introduction> Pool<I> {
    /// It has no timeout of its own.
    pub async fn connect(dial: &ConnectOptions, hello: I) -> Result<Arc<Self>, Error> {
        let (link, stream) = Link::connect(dial, &hello).await?;
        Ok(Arc::new(Self { link, hello, idle: Mutex::new(vec![stream]) }))
    }

    /// It has no timeout of its own.
    pub async fn take(&self) -> Result<Stream, Error> {
        match std::iter::from_fn(|| self.idle.lock().pop()).find(|stream| !stream.is_closed()) {
            Some(stream) => Ok(stream),
            None => self.link.open_stream(&self.hello).await,
        }
    }

    /// Takes back a stream whose requests have all been answered.
    pub fn put_back(&self, stream: Stream) {
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_STREAMS {
            idle.push(stream);
        }
    }
}
