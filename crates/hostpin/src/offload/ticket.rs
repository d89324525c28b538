//! The claim to one offloaded buffer, and its way there and back.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use serde::Serialize;

use super::Engine;
use super::memory::Lent;
use crate::base::process;
use crate::base::{Error, Failed, PinState, Result};
use crate::lifetime::Fence;
use crate::pool::Buffer;
use crate::transfer::{DeviceBuffer, DeviceMemory, Stream, Transfer};

/// Where a [`Ticket`]'s data is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Place {
    /// In device memory that the ticket holds.
    Device,
    /// On its way to the host. The device memory is still in use.
    Leaving,
    /// In host memory alone.
    Host,
    /// On its way back.
    Returning,
}

impl Place {
    /// `device`, `leaving`, `host` or `returning`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Leaving => "leaving",
            Self::Host => "host",
            Self::Returning => "returning",
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The data of a buffer that was given to [`Engine::offload`].
///
/// After any error the ticket still has the data, and the call can be tried again. Dropping it
/// gives the data up and never blocks: its memory is dropped once no copy uses it, perhaps on
/// another thread.
#[must_use = "dropping a ticket gives up its data"]
pub struct Ticket<D: DeviceMemory> {
    engine: Engine,
    len: usize,
    host_state: Option<PinState>,
    stage: Stage<D>,
}

type Download<D> = Transfer<(Lent<D>, Buffer<u8>)>;
type Host = Arc<Buffer<u8>>;

enum Stage<D: DeviceMemory> {
    /// No copy uses the memory.
    Device(Lent<D>),
    /// The engine releases the memory when the copy ends, unless it is kept.
    Leaving(Lent<D>, Download<D>),
    Host(Host),
    Returning(Lent<D>, Transfer<(Host, Lent<D>)>, Host),
    /// Between two stages, and once the memory has been given back.
    Empty,
}

impl<D: DeviceMemory> Ticket<D> {
    /// A ticket for `memory`. If that is leaving, it comes with its copy and the host buffer's state.
    pub(super) fn new(
        engine: &Engine,
        memory: Lent<D>,
        leaving: Option<(Download<D>, PinState)>,
    ) -> Self {
        let (copy, host_state) = leaving.unzip();
        Self {
            engine: engine.clone(),
            len: memory.span().len(),
            host_state,
            stage: match copy {
                Some(copy) => Stage::Leaving(memory, copy),
                None => Stage::Device(memory),
            },
        }
    }

    /// The data's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the host buffer that it was given is pinned. `None` if it was too small to leave.
    pub fn host_state(&self) -> Option<PinState> {
        self.host_state
    }

    /// Where the data is, after [collecting](Engine::collect). It waits for no copy.
    pub fn place(&self) -> Result<Place> {
        self.engine.collect()?;
        Ok(match &self.stage {
            Stage::Leaving(memory, copy) if memory.is_released() && copy.fence().has_passed() => {
                Place::Host
            }
            Stage::Leaving(memory, _) if !memory.is_kept() => Place::Leaving,
            Stage::Host(_) => Place::Host,
            Stage::Returning(_, copy, _) if !copy.fence().has_passed() => Place::Returning,
            _ => Place::Device,
        })
    }

    /// Sleeps until the ticket's copy, in either direction, has ended.
    ///
    /// After an offload it hands back the device memory, which no longer matters, unless the engine
    /// has dropped it already. If the wait fails the copy is not trusted, and the data stays where
    /// it came from.
    pub fn wait(&mut self) -> Result<Option<D>> {
        process::check()?;
        let lanes = &self.engine.0;
        let ended = match &self.stage {
            Stage::Leaving(_, copy) => lanes.leaving.wait(&copy.fence()),
            Stage::Returning(_, copy, _) => lanes.returning.wait(&copy.fence()),
            _ => return Ok(None),
        };
        let mut spare = None;
        // A transfer whose end has been seen gives its buffers back without a call that could fail.
        self.stage = match (self.take_stage(), &ended) {
            (Stage::Leaving(memory, copy), Ok(())) => {
                let (_, host) = copy.wait()?;
                spare = memory.release();
                match memory.is_released() {
                    true => Stage::Host(Arc::new(host)),
                    false => Stage::Device(memory),
                }
            }
            (Stage::Leaving(memory, copy), Err(_)) => {
                memory.keep();
                Stage::Leaving(memory, copy)
            }
            (Stage::Returning(memory, copy, _), Ok(())) => {
                copy.wait()?;
                Stage::Device(memory)
            }
            (Stage::Returning(memory, copy, host), Err(_)) => {
                // The copy's share outlasts this one, and goes only when the copy has ended.
                drop(memory);
                drop(copy);
                Stage::Host(host)
            }
            (stage, _) => stage,
        };
        ended.map(|()| spare)
    }

    /// Hands back the device memory of an offload at once, and makes `stream` wait for the copy.
    /// An allocator that follows `stream` can then wait for the memory when the device is full.
    ///
    /// It gives nothing if the memory has been dropped already, or is staying. Otherwise the copy
    /// is from now on the only one of the data, and a prefetch first sleeps until it has ended.
    ///
    /// # Safety
    ///
    /// The copy may still read the memory. It is written, reused or freed only after the work now
    /// in `stream` has ended.
    pub unsafe fn release_in_stream(&mut self, stream: &Stream) -> Result<Option<D>> {
        self.engine.check(stream)?;
        match &self.stage {
            Stage::Leaving(memory, copy) => copy.precede(stream).map(|()| memory.release()),
            _ => Ok(None),
        }
    }

    /// Starts bringing the data back, into the memory that `allocate` gives for that many bytes.
    /// The copy follows the work now in `stream`, which may be that memory's last use, and later
    /// work in `stream` does not wait for it.
    ///
    /// `allocate` is not called if the ticket holds device memory: because the buffer was too small
    /// to leave, has not been released yet, or is already coming back. The data then stays there.
    /// After an error, what `allocate` gave is dropped once no copy uses it.
    pub fn prefetch_with(
        &mut self,
        stream: &Stream,
        allocate: impl FnOnce(usize) -> Result<D>,
    ) -> Result<()> {
        self.engine.check(stream)?;
        if let Stage::Leaving(memory, _) = &self.stage {
            if memory.is_kept() {
                return Ok(());
            }
            if memory.keep() {
                self.engine.0.recalled.fetch_add(1, Relaxed);
                return Ok(());
            }
            self.wait()?;
        }
        if let Stage::Host(host) = &self.stage {
            let tried = || format!("cannot prefetch {}", crate::base::os::size(self.len));
            self.stage = (self.start_return(host, stream, allocate))
                .map_err(|error| error.context(tried()))?;
        }
        Ok(())
    }

    /// [Prefetches](Self::prefetch_with) if need be, sleeps until the data is on the device, and
    /// gives the memory that holds it.
    pub fn restore_with(
        mut self,
        stream: &Stream,
        allocate: impl FnOnce(usize) -> Result<D>,
    ) -> Result<D, Failed<Self>> {
        let arrived = self
            .prefetch_with(stream, allocate)
            .and_then(|()| self.wait());
        self.conclude(arrived.map(drop))
    }

    /// As [`restore_with`](Self::restore_with), but `stream` waits in place of the caller.
    ///
    /// The host's copy is given up here, so a device that fails afterwards takes the data with it.
    ///
    /// # Safety
    ///
    /// A copy may still use the memory. Until the work now in `stream` has ended, it is used, reused
    /// and freed only in the order of `stream`, as a framework's caching allocator does.
    pub unsafe fn restore_in_stream(
        mut self,
        stream: &Stream,
        allocate: impl FnOnce(usize) -> Result<D>,
    ) -> Result<D, Failed<Self>> {
        let prefetched = self.prefetch_with(stream, allocate);
        let ordered = prefetched.and_then(|()| match &self.stage {
            Stage::Leaving(_, copy) => copy.precede(stream),
            Stage::Returning(_, copy, _) => copy.precede(stream),
            _ => Ok(()),
        });
        self.conclude(ordered)
    }

    fn start_return(
        &self,
        host: &Host,
        stream: &Stream,
        allocate: impl FnOnce(usize) -> Result<D>,
    ) -> Result<Stage<D>> {
        let lane = &self.engine.0.returning;
        self.engine.collect()?;
        // No room is held meanwhile, since the caller's code may wait for another prefetch.
        let memory = lane.counting_failure(allocate(self.len))?;
        let room = lane.admit(self.len)?;
        lane.follow(stream)?;
        let memory = Lent::new(memory);
        match lane.counting_failure(lane.stream.upload(Arc::clone(host), memory.clone())) {
            Ok(copy) => {
                room.fill(copy.fence(), None);
                Ok(Stage::Returning(memory, copy, Arc::clone(host)))
            }
            Err(failed) => {
                drop(memory);
                let error = failed.error().clone();
                // Borrowed memory is the caller's again on return, if the driver can confirm it.
                drop(failed.recover());
                Err(error)
            }
        }
    }

    /// Gives the device memory, which holds the data or will in stream order, if all went well.
    fn conclude(mut self, outcome: Result<(), Error>) -> Result<D, Failed<Self>> {
        if let Err(error) = outcome {
            return Err(Failed::new(error, self));
        }
        match self.take_stage() {
            Stage::Device(memory) | Stage::Leaving(memory, _) | Stage::Returning(memory, ..) => {
                Ok(memory.into_kept())
            }
            Stage::Host(_) | Stage::Empty => unreachable!("a prefetch leaves device memory"),
        }
    }

    fn take_stage(&mut self) -> Stage<D> {
        std::mem::replace(&mut self.stage, Stage::Empty)
    }
}

/// For memory that hostpin allocates.
impl<T: Pod> Ticket<DeviceBuffer<T>> {
    /// [`prefetch_with`](Self::prefetch_with), into a new buffer.
    pub fn prefetch(&mut self, stream: &Stream) -> Result<()> {
        self.prefetch_with(stream, |bytes| allocate(stream, bytes))
    }

    /// [`restore_with`](Self::restore_with), into a new buffer.
    pub fn restore(self, stream: &Stream) -> Result<DeviceBuffer<T>, Failed<Self>> {
        self.restore_with(stream, |bytes| allocate(stream, bytes))
    }
}

/// A buffer with no bytes never leaves, so `T` has a size.
fn allocate<T: Pod>(stream: &Stream, bytes: usize) -> Result<DeviceBuffer<T>> {
    stream.accelerator().alloc_device(bytes / size_of::<T>())
}

impl<D: DeviceMemory> Drop for Ticket<D> {
    fn drop(&mut self) {
        match self.take_stage() {
            stage if !process::is_running() => std::mem::forget(stage),
            // Freeing device memory may wait for streams.
            Stage::Device(memory) if std::mem::needs_drop::<D>() => {
                self.engine.accelerator().0.janitor.run(|| drop(memory));
            }
            // Our share of the memory goes before the copy's, which is parked until the copy ends.
            stage => drop(stage),
        }
    }
}

impl<D: DeviceMemory> fmt::Debug for Ticket<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("len", &self.len)
            .field("device", &self.engine.accelerator())
            .finish_non_exhaustive()
    }
}
