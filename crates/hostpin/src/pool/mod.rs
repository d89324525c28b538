//! Pools of pinned memory.
//!
//! A pool pins slabs, and cuts blocks from them. A slab is registered and charged once, and has a
//! record like any other memory. `arena` keeps the slabs' free ranges, merging neighbours, and
//! `growth` decides where a block goes and how large the next slab is. Both are arithmetic alone.
//! Small and large blocks have separate arenas, so that a small one does not keep a large slab.
//! A slab that has `departed` can be taken back until the driver has it. A pool may have a `cap` of its
//! own, or take all its slabs from a caller's region.
//!
//! One lock guards a pool's `state`. Each thread also has a `cache` of the blocks that it freed
//! last, behind a lock that only a drain contends for. A hit there touches nothing shared. No driver
//! or system call is made under either lock: what must go is dropped once they are released.
//!
//! A freed block goes to the thread's cache, or else to its arena. A cache that is full passes its
//! small blocks to the pool's `depot`. But a block may still be in use, by a fence, a copy or a
//! registration inside it. If only fences are left, it waits for them and is then freed anew, so
//! that it can reach a cache with its record. Otherwise it becomes the owner in that record, and
//! comes back through the release path. A block that never has a second holder needs no record.

mod alloc;
mod arena;
mod block;
mod buffer;
mod cache;
mod cap;
mod class;
mod departed;
mod depot;
mod growth;
mod ledger;
mod local;
mod mapped;
mod options;
mod over_region;
mod pinning;
mod reclaim;
mod slab;
mod state;
mod stats;
pub(crate) mod trace;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once, Weak};

pub(crate) use block::free_at;
pub use buffer::Buffer;
use bytemuck::Pod;
use cache::Cache;
use cap::Cap;
use class::Size;
use mapped::Mapped;
pub use options::{AllocOptions, PoolOptions};
use over_region::OverRegion;
use parking_lot::Mutex;
use state::{Leaving, State};
pub use stats::PoolStats;

use crate::base::os::background::TimeLimit;
use crate::base::os::bytes_of;
use crate::base::{Error, Policy, Result, config, process, sync};
use crate::driver::{Accelerator, Device, PerDevice};
use crate::lifetime::fence;
use crate::pin::pressure;

static DEFAULT_POOL: PerDevice<Pool> = PerDevice::new();
static POOLS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

/// A pool of pinned memory. All pools share the process's budget.
///
/// Clones name the same pool. When the last is dropped the pool gives up its idle memory, and the
/// rest as its buffers are dropped.
#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    _open: Arc<Open>,
}

/// Closes the pool when the last handle goes.
struct Open(Arc<Shared>);

pub(crate) struct Shared {
    device: &'static Device,
    options: PoolOptions,
    cap: Cap,
    region: Option<OverRegion>,
    /// Every allocation is recorded, so none is cached.
    traced: bool,
    /// The vendor's allocator has given memory that was not aligned for its block.
    misaligns: AtomicBool,
    state: sync::Mutex<State>,
    mapped: Arc<Mutex<Mapped>>,
}

pub(crate) fn all() -> Vec<Arc<Shared>> {
    POOLS.lock().iter().filter_map(Weak::upgrade).collect()
}

impl Accelerator {
    /// Allocates `len` elements from the default pool. They hold whatever their last user left.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.pool()?.alloc(len)
    }

    /// [`alloc`](Self::alloc), with options.
    #[inline]
    pub fn alloc_with<T: Pod>(&self, len: usize, options: &AllocOptions) -> Result<Buffer<T>> {
        self.pool()?.alloc_with(len, options)
    }

    /// The default pool. Devices share one if a registration serves both and they are on one NUMA node.
    #[inline]
    pub fn pool(&self) -> Result<&'static Pool> {
        DEFAULT_POOL
            .slot(self.0)
            .get()
            .map_or_else(|| default_pool(self.0), Ok)
    }

    /// A separate pool.
    pub fn new_pool(&self, options: PoolOptions) -> Result<Pool> {
        Pool::new(self.0, options, None)
    }
}

#[cold]
fn default_pool(device: &'static Device) -> Result<&'static Pool> {
    static DEFAULTS: Mutex<Vec<Pool>> = Mutex::new(Vec::new());
    process::check()?;
    let config = config::current()?;
    let mut defaults = DEFAULTS.lock();
    let suits =
        |pool: &&Pool| pool.shared.device.serves(device) && pool.shared.device.node == device.node;
    if let Some(pool) = defaults.iter().find(suits) {
        return Ok(DEFAULT_POOL.slot(device).get_or_init(|| pool.clone()));
    }
    let pool = Accelerator(device).new_pool(PoolOptions::default().name("default"))?;
    defaults.push(pool.clone());
    drop(defaults);
    let pool = DEFAULT_POOL.slot(device).get_or_init(|| pool);
    match pool.reserve(config.reserve as usize) {
        Err(error) if config.pin == Policy::Require => return Err(error),
        Err(error) => log::warn!("{error}. The pool grows as it is used"),
        Ok(()) => {}
    }
    Ok(pool)
}

impl Pool {
    fn new(
        device: &'static Device,
        options: PoolOptions,
        region: Option<OverRegion>,
    ) -> Result<Self> {
        process::check()?;
        static SIGNED_UP: Once = Once::new();
        SIGNED_UP.call_once(|| pressure::sign_up(&reclaim::Pools));
        let trace = config::current()?.trace.clone();
        trace.as_deref().map(trace::start).transpose()?;
        let (state, mapped) = Default::default();
        let shared = Arc::new(Shared {
            device,
            cap: Cap::new(options.max_pinned),
            options,
            region,
            traced: trace.is_some(),
            misaligns: AtomicBool::new(false),
            state,
            mapped,
        });
        let mut pools = POOLS.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&shared));
        Ok(Self {
            _open: Arc::new(Open(Arc::clone(&shared))),
            shared,
        })
    }

    /// Allocates `len` elements. They hold whatever their last user left.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, &AllocOptions::default())
    }

    /// [`alloc`](Self::alloc), with options.
    #[inline(always)]
    pub fn alloc_with<T: Pod>(&self, len: usize, options: &AllocOptions) -> Result<Buffer<T>> {
        let (bytes, align) = (bytes_of::<T>(len)?, options.align.unwrap_or(1));
        if !align.is_power_of_two() {
            return Err(bad_alignment(align));
        }
        if bytes == 0 {
            return Ok(Buffer::new(None, len));
        }
        let align = align.max(align_of::<T>());
        let quick = process::is_running() && options.policy != Some(Policy::Never);
        let cached = match quick {
            true => local::take(&self.shared, bytes, align, options.tag),
            false => None,
        };
        let (block, zeroed) = match cached {
            Some(block) => (block, false),
            None => self.shared.alloc_slowly(bytes, align, options)?,
        };
        let mut buffer = Buffer::new(Some(block), len);
        if options.zeroed && !zeroed {
            bytemuck::fill_zeroes(&mut buffer);
        }
        Ok(buffer)
    }

    /// Pins `bytes` more now, so that later allocations need no driver call. The pool keeps them
    /// until it is trimmed or a limit is reached. Under the policy `never` it does nothing.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        process::check()?;
        if self.shared.region.is_some() {
            return Err(Error::invalid("a pool over a region cannot reserve more"));
        }
        self.shared.reserve(bytes)
    }

    /// Gives back this pool's idle memory, as [`trim`](crate::trim) does for all.
    pub fn trim(&self) -> Result<()> {
        self.give_back_by(Shared::trim)
    }

    /// Gives back this pool's idle memory, except what has been [reserved](Self::reserve).
    pub fn shrink(&self) -> Result<()> {
        self.give_back_by(Shared::shrink)
    }

    fn give_back_by(&self, release: fn(&Shared)) -> Result<()> {
        process::check()?;
        fence::sweep_urgently();
        release(&self.shared);
        self.shared.device.janitor.settle(TimeLimit::for_trimming());
        Ok(())
    }

    /// Its figures.
    pub fn stats(&self) -> Result<PoolStats> {
        process::check()?;
        fence::sweep();
        Ok(self.shared.stats())
    }

    /// The device that it pins through.
    pub fn accelerator(&self) -> Accelerator {
        Accelerator(self.shared.device)
    }
}

#[cold]
fn bad_alignment(align: usize) -> Error {
    Error::invalid(format!(
        "an alignment of {align} bytes is not a power of two"
    ))
}

impl Shared {
    /// A cache for a thread that has none, unless the pool has closed.
    fn enrol(&self) -> Option<Arc<Cache>> {
        let mut state = self.state.lock();
        let cache = (!state.closed).then(Arc::<Cache>::default)?;
        state.caches.push(Arc::clone(&cache));
        Some(cache)
    }

    /// Takes over the cache of a thread that is ending.
    fn retire(&self, cache: &Arc<Cache>) {
        let mut leaving = Leaving::default();
        let mut state = self.state.lock();
        state.drain(cache, &[Size::Small, Size::Large], &mut leaving);
        state.caches.retain(|other| !Arc::ptr_eq(other, cache));
        state.count_idle();
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if process::is_running() {
            self.0.state.lock().closed = true;
            self.0.trim();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.shared.options.name)
            .field("device", &self.shared.device)
            .finish()
    }
}
