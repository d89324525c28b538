//! A point in a stream's work. The driver's events are reused, since making one can be slow.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use accelerator_api::{Capabilities, EventHandle};
use parking_lot::Mutex;

use super::Stream;
use crate::base::process;
use crate::base::{Error, Result};
use crate::driver::{Device, PerDevice};
use crate::lifetime::Fence;

const MOST_SPARE: usize = 256;

static SPARE: PerDevice<Mutex<Vec<EventHandle>>> = PerDevice::new();

/// The end of the work that was in a stream when the event was [recorded](Stream::record).
#[derive(Clone)]
pub struct Event(Arc<Inner>);

struct Inner {
    device: &'static Device,
    handle: EventHandle,
    queue: u64,
    position: u64,
    done: AtomicBool,
}

impl Stream {
    /// Marks the end of the work now in the stream.
    pub fn record(&self) -> Result<Event> {
        self.refuse_capture("record an event")?;
        self.record_now()
    }

    pub(super) fn record_now(&self) -> Result<Event> {
        static POSITION: AtomicU64 = AtomicU64::new(0);
        process::check()?;
        let device = self.accelerator().0;
        device.require(Capabilities::EVENTS, "events")?;
        let spare = SPARE.of(device).lock().pop();
        let handle = spare.map_or_else(|| device.call(|raw| raw.create_event()), Ok)?;
        let position = POSITION.fetch_add(1, Ordering::Relaxed);
        let event = Inner {
            device,
            handle,
            queue: self.queue(),
            position,
            done: false.into(),
        };
        // SAFETY: both are live and the device's, and nobody else has the event yet.
        device.call(|raw| unsafe { raw.record_event(handle, self.handle()) })?;
        Ok(Event(Arc::new(event)))
    }

    /// Makes later work in the stream wait for `event`, of the same device. The caller does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let device = self.accelerator().0;
        if event.0.device != device {
            return Err(Error::invalid(format!(
                "a stream of {device} cannot wait for an event of {}",
                event.0.device
            )));
        }
        if event.0.done.load(Ordering::Acquire) {
            return Ok(());
        }
        // SAFETY: both are live and the device's, and the event has been recorded.
        device.call(|raw| unsafe { raw.wait_event(self.handle(), event.0.handle) })
    }
}

impl Event {
    /// Whether the work has ended. It does not block.
    pub fn is_done(&self) -> Result<bool> {
        let Inner {
            device,
            handle,
            done,
            ..
        } = &*self.0;
        if done.load(Ordering::Acquire) {
            return Ok(true);
        }
        // SAFETY: the event is live and has been recorded.
        let ended = device.call(|raw| unsafe { raw.query_event(*handle) })?;
        done.fetch_or(ended, Ordering::Release);
        Ok(ended)
    }

    /// Sleeps until the work has ended.
    pub fn wait(&self) -> Result<()> {
        let Inner {
            device,
            handle,
            done,
            ..
        } = &*self.0;
        if !done.load(Ordering::Acquire) {
            // SAFETY: the event is live and has been recorded.
            device.call(|raw| unsafe { raw.synchronize_event(*handle) })?;
            done.store(true, Ordering::Release);
        }
        Ok(())
    }
}

impl Fence for Event {
    fn has_passed(&self) -> bool {
        self.is_done().unwrap_or(false)
    }

    fn order(&self) -> Option<(u64, u64)> {
        Some((self.0.queue, self.0.position))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !process::is_running() {
            return;
        }
        let mut spare = SPARE.of(self.device).lock();
        if spare.len() < MOST_SPARE {
            return spare.push(self.handle);
        }
        drop(spare);
        destroy(self.device, self.handle);
    }
}

pub(crate) fn destroy_spare_events(device: &Device) {
    let spare = std::mem::take(&mut *SPARE.of(device).lock());
    spare.into_iter().for_each(|handle| destroy(device, handle));
}

/// An event that the driver will not take back is kept for reuse.
fn destroy(device: &Device, handle: EventHandle) {
    if device
        // SAFETY: nothing refers to the event any more.
        .call(|raw| unsafe { raw.destroy_event(handle) })
        .is_err()
        && process::is_running()
    {
        SPARE.of(device).lock().push(handle);
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("device", &self.0.device)
            .finish_non_exhaustive()
    }
}
