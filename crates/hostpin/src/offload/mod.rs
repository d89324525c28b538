//! Puts device memory away in host memory, and brings it back, while the device computes.
//!
//! ```
//! # fn main() -> hostpin::Result<()> {
//! use hostpin::offload::{Engine, Options};
//!
//! let gpu = hostpin::Accelerator::auto()?;
//! let (engine, compute) = (Engine::new(&gpu, Options::default())?, gpu.stream()?);
//! let activation = gpu.alloc_device::<f32>(1 << 16)?;
//!
//! let mut ticket = engine.offload(activation, &compute)?; // copies behind later work
//! engine.synchronize()?; // the device memory is free
//! ticket.prefetch(&compute)?; // comes back behind other work
//! let activation = ticket.restore(&compute)?;
//! # assert_eq!(activation.len(), 1 << 16);
//! # Ok(()) }
//! ```
//!
//! An [`Engine`] has streams and a pool of its own, so its copies run beside the caller's work.
//! Events order them after the kernel that wrote the data, and before the one that reads it. A
//! [`Ticket`] stands for one buffer wherever it is, and owns the transfer that is moving it.
//!
//! A copy of the data is given up only when the copy that replaces it is known to have ended well.
//! Nothing here releases memory: a ticket that is dropped drops its transfer, which does the rest.

mod lane;
mod memory;
mod options;
mod ticket;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use accelerator_api::Capabilities;
use lane::Lane;
use memory::Lent;
pub use options::Options;
use serde::Serialize;
pub use ticket::{Place, Ticket};

use crate::base::os::background::TimeLimit;
use crate::base::{Error, Failed, Gauge, Policy, Result, Tag, process};
use crate::driver::Accelerator;
use crate::lifetime::fence;
use crate::pool::{AllocOptions, Pool, PoolOptions, PoolStats};
use crate::transfer::{DeviceMemory, Stream};

/// Offloads one device's memory through two streams of its own, one for each direction, and a pool
/// of its own. Clones name the same engine, and any thread may use it.
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    options: Options,
    pool: Pool,
    tag: Tag,
    leaving: Lane,
    returning: Lane,
    skipped: AtomicU64,
    recalled: AtomicU64,
}

/// An engine's figures.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Copies to the host.
    pub offloads: CopyStats,
    /// Copies back to the device.
    pub prefetches: CopyStats,
    /// Buffers that stayed on the device because they were under [`Options::min_bytes`].
    pub skipped: u64,
    /// Buffers that were wanted back before their device memory had gone, and so were not copied back.
    pub recalled: u64,
    /// The host buffers.
    pub pool: PoolStats,
}

/// The copies in one direction.
#[derive(Debug, Clone, Copy, PartialEq, Default, Serialize)]
#[non_exhaustive]
pub struct CopyStats {
    /// How many were started.
    pub count: u64,
    /// Their bytes, added up.
    pub bytes: u64,
    /// The bytes of those that have not been seen to end.
    pub in_flight: Gauge,
    /// Calls that failed to start one, or to wait for one.
    pub failures: u64,
    /// Time that callers have spent waiting for them.
    pub wait_seconds: f64,
}

impl Engine {
    /// An engine for `accelerator`, which must be able to copy. Nothing is pinned yet.
    pub fn new(accelerator: &Accelerator, options: Options) -> Result<Self> {
        accelerator.0.require(Capabilities::COPIES, "offloading")?;
        let tag = Tag::new(&options.tag)?;
        let mut pool = PoolOptions::default()
            .name(&options.tag)
            .wipe_on_fork(options.wipe_on_fork);
        if !options.pin_memory {
            pool = pool.policy(Policy::Never);
        }
        Ok(Self(Arc::new(Inner {
            pool: accelerator.new_pool(pool)?,
            tag,
            leaving: Lane::new(accelerator.stream()?, options.max_in_flight_bytes),
            returning: Lane::new(accelerator.stream()?, options.max_in_flight_bytes),
            skipped: 0.into(),
            recalled: 0.into(),
            options,
        })))
    }

    /// Starts copying `memory` to the host, after the work now in `stream`. Later work in `stream`
    /// does not wait for the copy, and must not write the memory.
    ///
    /// Once the copy has ended, `memory` is dropped by the next call of `offload`, a prefetch,
    /// [`collect`](Self::collect) or [`synchronize`](Self::synchronize), on that caller's thread, or
    /// handed back by [`Ticket::wait`]. So a type whose destructor frees a framework's memory frees
    /// it at the right moment.
    ///
    /// It waits only where [`Options::max_in_flight_bytes`] would be passed, and where the driver
    /// makes it wait to free memory or to copy into a pageable buffer.
    pub fn offload<D: DeviceMemory>(
        &self,
        memory: D,
        stream: &Stream,
    ) -> Result<Ticket<D>, Failed<D>> {
        let (span, lane) = (memory.span(), &self.0.leaving);
        let checked = self
            .check(stream)
            .and_then(|()| self.check_device("memory", span.accelerator()));
        if let Err(error) = checked {
            return Err(Failed::new(error, memory));
        }
        if span.is_empty() || (span.len() as u64) < self.0.options.min_bytes {
            self.0.skipped.fetch_add(1, Relaxed);
            return Ok(Ticket::new(self, Lent::new(memory), None));
        }
        let prepared = self.collect().and_then(|()| {
            let room = lane.admit(span.len())?;
            let options = AllocOptions::default().tag(self.0.tag);
            let host = lane.counting_failure(self.0.pool.alloc_with::<u8>(span.len(), &options))?;
            lane.follow(stream)?;
            Ok((room, host))
        });
        let (room, host) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                let tried = format!("cannot offload {}", crate::base::os::size(span.len()));
                return Err(Failed::new(error.context(tried), memory));
            }
        };
        let (memory, host_state) = (Lent::new(memory), host.state());
        match lane.counting_failure(lane.stream.download(memory.clone(), host)) {
            Ok(copy) => {
                room.fill(copy.fence(), Some(memory.watch()));
                Ok(Ticket::new(self, memory, Some((copy, host_state))))
            }
            Err(failed) => Err(failed.map(|(memory, _)| memory.into_kept())),
        }
    }

    /// Drops the device memory of every offload that has ended. It waits for no copy.
    pub fn collect(&self) -> Result<()> {
        process::check()?;
        self.0.leaving.collect();
        self.0.returning.collect();
        fence::sweep();
        Ok(())
    }

    /// Waits for every copy started so far, and [collects](Self::collect).
    pub fn synchronize(&self) -> Result<()> {
        process::check()?;
        self.0.leaving.drain()?;
        self.0.returning.drain()?;
        self.collect()?;
        // The memory of tickets that were dropped in mid-copy is freed on another thread.
        let janitor = &self.accelerator().0.janitor;
        janitor.settle(TimeLimit::for_trimming());
        Ok(())
    }

    /// Its figures, after [collecting](Self::collect).
    pub fn stats(&self) -> Result<Stats> {
        self.collect()?;
        Ok(Stats {
            offloads: self.0.leaving.stats(),
            prefetches: self.0.returning.stats(),
            skipped: self.0.skipped.load(Relaxed),
            recalled: self.0.recalled.load(Relaxed),
            pool: self.0.pool.stats()?,
        })
    }

    /// The pool of its host buffers, to [reserve](Pool::reserve) or [trim](Pool::trim).
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// Its device.
    pub fn accelerator(&self) -> Accelerator {
        self.0.pool.accelerator()
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        process::check()?;
        self.check_device("a stream", stream.accelerator())
    }

    fn check_device(&self, what: &str, theirs: Accelerator) -> Result<()> {
        let ours = self.accelerator();
        if theirs != ours {
            return Err(Error::invalid(format!(
                "an offload engine of {ours} cannot use {what} of {theirs}"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("device", &self.accelerator())
            .field("options", &self.0.options)
            .finish()
    }
}
