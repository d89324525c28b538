//! The end of a stream's present work, even where no event can be recorded.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::stream::this_thread;
use super::{Event, Stream};
use crate::base::{Error, ErrorKind, Result};
use crate::lifetime::Fence;

/// Counts the calls of [`release_captured`].
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// A [`Fence`] for the work that was in a stream when [`Stream::fence`] was called.
#[derive(Debug, Clone)]
pub struct StreamFence(Kind);

#[derive(Debug, Clone)]
enum Kind {
    Passed,
    Event(Event),
    /// The work is in a graph, which may be replayed at any time in this generation.
    Captured(u64),
    Doubt(Arc<Doubt>),
}

/// The driver could neither mark the work's end nor wait for it. A later event stands for it too.
#[derive(Debug)]
struct Doubt {
    stream: Stream,
    /// The stream lasts as long as this, and is the same on every thread.
    lasting: bool,
    thread: u64,
    error: Error,
    event: OnceLock<Event>,
}

impl Stream {
    /// A fence for the work now in the stream. Call it just after queueing a copy of your own, on
    /// the same thread, and give it to [`keep_until`](crate::Buffer::keep_until).
    ///
    /// It cannot fail. If the driver will not record an event, this waits for the stream. If that
    /// fails too, the fence does not pass while the doubt lasts. In a stream that is being captured
    /// into a graph, it passes at [`release_captured`].
    pub fn fence(&self) -> StreamFence {
        match self.is_capturing().or_else(|_| self.is_capturing()) {
            Ok(false) => self.mark(),
            Ok(true) => StreamFence(Kind::Captured(GENERATION.load(Ordering::Acquire))),
            Err(error) => {
                // Only a name for the default stream is refused so, during another stream's capture.
                let is_default = error.driver_kind() == Some(accelerator_api::ErrorKind::Capturing);
                self.doubt(error, is_default)
            }
        }
    }

    /// A fence for the work that was queued outside any capture. If the stream is being captured
    /// now, the event is recorded at the first poll after that, so the stream must last until then.
    pub(crate) fn fence_around_capture(&self) -> StreamFence {
        match self.refuse_capture("record an event") {
            Ok(()) => self.mark(),
            Err(error) => self.doubt(error, true),
        }
    }

    /// [`fence`](Self::fence), in a stream that is known not to be captured.
    pub(super) fn mark(&self) -> StreamFence {
        match self.record_now() {
            Ok(event) => StreamFence(Kind::Event(event)),
            Err(_) if self.wait_without_event().is_ok() => StreamFence::PASSED,
            Err(error) => self.doubt(error, false),
        }
    }

    fn doubt(&self, error: Error, lasts: bool) -> StreamFence {
        StreamFence(Kind::Doubt(Arc::new(Doubt {
            stream: self.clone(),
            lasting: lasts || !self.is_borrowed(),
            thread: this_thread(),
            error,
            event: OnceLock::new(),
        })))
    }
}

/// Lets go of all memory that is kept for captured graphs.
///
/// # Safety
///
/// No graph that was captured before this call is running, or will run again.
pub unsafe fn release_captured() {
    GENERATION.fetch_add(1, Ordering::Release);
}

impl StreamFence {
    pub(super) const PASSED: Self = Self(Kind::Passed);

    /// Why the end of the work could not be marked, if it could not.
    pub fn error(&self) -> Option<&Error> {
        match &self.0 {
            Kind::Doubt(doubt) => Some(&doubt.error),
            _ => None,
        }
    }

    /// The event behind it, or `None` if there is nothing to wait for.
    ///
    /// It fails for captured work, and while the end is [in doubt](Self::error).
    pub fn event(&self) -> Result<Option<&Event>> {
        match &self.0 {
            Kind::Passed => Ok(None),
            Kind::Event(event) => Ok(Some(event)),
            Kind::Captured(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "work in a captured graph has no end",
            )),
            // A borrowed stream may be gone by now.
            Kind::Doubt(doubt) if !doubt.lasting => {
                (doubt.event.get().map(Some)).ok_or_else(|| doubt.error.clone())
            }
            Kind::Doubt(doubt) => doubt.event().map(Some),
        }
    }

    /// In doubt it asks the stream again, so a borrowed one must still be live. It is, in the call
    /// that made the fence and when a [`Failed`](crate::Failed) is recovered.
    pub(crate) fn wait(&self) -> Result<()> {
        match &self.0 {
            Kind::Doubt(doubt) => doubt.event()?.wait(),
            _ => self.event()?.map_or(Ok(()), Event::wait),
        }
    }
}

impl Doubt {
    fn event(&self) -> Result<&Event> {
        if let Some(event) = self.event.get() {
            return Ok(event);
        }
        if !self.lasting && self.thread != this_thread() {
            return Err(self
                .error
                .clone()
                .and("only the thread that queued the copy can try again"));
        }
        let event = self.stream.record()?;
        Ok(self.event.get_or_init(|| event))
    }
}

impl Fence for StreamFence {
    fn has_passed(&self) -> bool {
        match &self.0 {
            Kind::Captured(generation) => GENERATION.load(Ordering::Acquire) > *generation,
            _ => self
                .event()
                .is_ok_and(|event| event.is_none_or(Event::has_passed)),
        }
    }

    fn order(&self) -> Option<(u64, u64)> {
        match &self.0 {
            Kind::Event(event) => event.order(),
            Kind::Captured(generation) => Some((u64::MAX, *generation)),
            Kind::Passed | Kind::Doubt(_) => None,
        }
    }
}
