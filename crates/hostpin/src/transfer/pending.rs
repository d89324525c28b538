//! A copy in flight, and the buffers that it owns.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::waiters::Awaited;

use super::{Event, Stream, StreamFence};
use crate::base::process;
use crate::base::{Error, Failed, Result};
use crate::driver::Device;
use crate::lifetime::Fence;

/// Disposes of buffers once a fence has passed.
pub(super) type Park<T> = fn(T, Arc<dyn Fence>, &'static Device);

/// A copy that may not have ended. It owns its buffers, `T`, and gives them back when it has.
///
/// [Wait](Self::wait) for it, or `.await` it on any runtime. Dropping it never blocks: the buffers
/// are freed after the copy ends.
#[must_use = "dropping a transfer gives up its buffers"]
pub struct Transfer<T: Send + 'static> {
    held: Option<T>,
    end: StreamFence,
    stream: Stream,
    park: Park<T>,
    awaited: Option<Arc<Awaited>>,
}

impl<T: Send + 'static> Transfer<T> {
    pub(super) fn new(held: T, end: StreamFence, stream: &Stream, park: Park<T>) -> Self {
        Self {
            held: Some(held),
            end,
            stream: stream.clone(),
            park,
            awaited: None,
        }
    }

    /// Whether the copy has ended. It does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.end.event()?.map_or(Ok(true), Event::is_done)
    }

    /// Sleeps until the copy has ended, and gives the buffers back.
    ///
    /// # Panics
    ///
    /// If it has already given them back as a future.
    pub fn wait(mut self) -> Result<T, Failed<T>> {
        let ended = self.end.wait();
        self.finish(ended)
    }

    /// Makes later work in `stream`, of the same device, wait for the copy. The caller does not wait.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        self.end
            .event()?
            .map_or(Ok(()), |event| stream.wait_for(event))
    }

    /// The copy's end, for other memory to be [kept until](crate::Buffer::keep_until).
    pub fn fence(&self) -> StreamFence {
        self.end.clone()
    }

    /// Reports `error`, and keeps the buffers until the copy is known to have ended.
    pub(super) fn fail(self, error: Error) -> Failed<T> {
        Failed::in_doubt(error, || self.wait())
    }

    fn finish(&mut self, ended: Result<()>) -> Result<T, Failed<T>> {
        let held = self
            .held
            .take()
            .expect("a transfer gives its buffers back only once");
        match ended {
            Ok(()) => Ok(held),
            Err(error) => {
                let again = Self::new(held, self.end.clone(), &self.stream, self.park);
                Err(again.fail(error.context("cannot tell whether the copy has ended")))
            }
        }
    }

    /// Whether the copy has ended. If not, `waker` is woken when it has.
    fn watch(&mut self, waker: &Waker) -> Result<bool> {
        process::check()?;
        // The waker goes in first, so that an end just after the query is not missed.
        if let Some(awaited) = &self.awaited {
            awaited.renew(waker)?;
        }
        let event = match self.end.event()? {
            Some(event) if !event.is_done()? => event.clone(),
            _ => return Ok(true),
        };
        self.awaited
            .get_or_insert_with(|| Awaited::start(event, waker));
        Ok(false)
    }
}

/// The buffers are on the heap, so nothing depends on where the transfer is.
impl<T: Send + 'static> Unpin for Transfer<T> {}

impl<T: Send + 'static> Future for Transfer<T> {
    type Output = Result<T, Failed<T>>;

    fn poll(mut self: std::pin::Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.watch(context.waker()) {
            Ok(false) => Poll::Pending,
            ended => Poll::Ready(self.finish(ended.map(drop))),
        }
    }
}

impl<T: Send + 'static> Drop for Transfer<T> {
    fn drop(&mut self) {
        match self.held.take() {
            Some(held) if process::is_running() => (self.park)(
                held,
                Arc::new(self.end.clone()),
                self.stream.accelerator().0,
            ),
            held => std::mem::forget(held),
        }
    }
}

impl<T: Send + 'static> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
