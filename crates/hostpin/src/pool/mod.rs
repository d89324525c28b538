//! Pools of pinned memory. Slabs are registered and charged once, then split best-fit and merged
//! when freed. A block is never handed out again while a fence or a registration still needs it.

mod alloc;
mod arena;
mod block;
mod buffer;
mod cache;
mod class;
mod growth;
mod latch;
mod ledger;
mod local;
mod mapped;
mod options;
mod slab;
mod state;
pub(crate) mod trace;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

pub use buffer::Buffer;
use bytemuck::Pod;
use cache::Cache;
use class::Size;
use ledger::Level;
use mapped::Mapped;
pub use options::{AllocOptions, PoolOptions};
use state::{Leaving, State};

use crate::base::os::bytes_of;
use crate::base::process::{self, lock};
use crate::base::{Error, Policy, Result, Tag, config};
use crate::driver::Accelerator;
use crate::driver::Device;
use crate::lifetime::fence;
use crate::pin::pressure;
use crate::stats::PoolStats;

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
    /// Every allocation is recorded, so none is cached.
    traced: bool,
    state: Mutex<State>,
    mapped: Arc<Mutex<Mapped>>,
}

pub(crate) fn all() -> Vec<Arc<Shared>> {
    lock(&POOLS).iter().filter_map(Weak::upgrade).collect()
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
        self.0.pool.get().map_or_else(|| default_pool(self.0), Ok)
    }

    /// A separate pool.
    pub fn new_pool(&self, options: PoolOptions) -> Result<Pool> {
        process::check()?;
        let trace = config::current()?.trace.clone();
        trace.as_deref().map(trace::start).transpose()?;
        let (state, mapped) = Default::default();
        let shared = Arc::new(Shared {
            device: self.0,
            options,
            traced: trace.is_some(),
            state,
            mapped,
        });
        let mut pools = lock(&POOLS);
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&shared));
        Ok(Pool {
            _open: Arc::new(Open(Arc::clone(&shared))),
            shared,
        })
    }
}

#[cold]
fn default_pool(device: &'static Device) -> Result<&'static Pool> {
    static DEFAULTS: Mutex<Vec<Pool>> = Mutex::new(Vec::new());
    process::check()?;
    let config = config::current()?;
    let mut defaults = lock(&DEFAULTS);
    let suits =
        |pool: &&Pool| pool.shared.device.serves(device) && pool.shared.device.node == device.node;
    if let Some(pool) = defaults.iter().find(suits) {
        return Ok(device.pool.get_or_init(|| pool.clone()));
    }
    let pool = Accelerator(device).new_pool(PoolOptions::default().name("default"))?;
    defaults.push(pool.clone());
    drop(defaults);
    let pool = device.pool.get_or_init(|| pool);
    match pool.reserve(config.reserve as usize) {
        Err(error) if config.pin == Policy::Require => return Err(error),
        Err(error) => log::warn!("{error}. The pool grows as it is used"),
        Ok(()) => {}
    }
    Ok(pool)
}

impl Pool {
    /// Allocates `len` elements. They hold whatever their last user left.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, &AllocOptions::default())
    }

    /// [`alloc`](Self::alloc), with options.
    #[inline]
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
        let (block, zeroed) = match quick
            .then(|| local::take(&self.shared, bytes, align, options.tag))
            .flatten()
        {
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
        self.shared.reserve(bytes)
    }

    /// Gives back this pool's idle memory, as [`trim`](crate::trim) does for all.
    pub fn trim(&self) -> Result<()> {
        process::check()?;
        fence::sweep();
        self.shared.release_idle();
        self.shared.restart_growth();
        self.shared.device.janitor.settle(pressure::TRIM_PATIENCE);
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
    pub(crate) fn release_idle(self: &Arc<Self>) {
        let mut leaving = Leaving::default();
        let mut state = lock(&self.state);
        state.drain_all(&[Size::Small, Size::Large], &mut leaving);
        state.remove_idle(&mut leaving);
        drop(state);
        self.release(leaving);
    }

    /// Makes the pool size itself for what comes next, and not for its peak so far.
    pub(crate) fn restart_growth(&self) {
        lock(&self.state).restart_growth();
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let mut state = lock(&self.state);
        state.drain_all(&[], &mut Leaving::default());
        let (mapped, ledger) = (*lock(&self.mapped), &state.ledger);
        let tags = ledger
            .tags
            .iter()
            .enumerate()
            .map(|(index, level)| (Tag::from_index(index), level.gauge()));
        PoolStats {
            name: self
                .options
                .name
                .clone()
                .unwrap_or_else(|| "unnamed".to_owned()),
            device: self.device.to_string(),
            requested: ledger.requested.gauge(),
            held: mapped.all,
            idle: state.idle.gauge(),
            awaiting_fences: state.awaiting.gauge(),
            pageable: mapped.pageable,
            allocations: ledger.allocations,
            frees: ledger.frees,
            slabs_pinned: state.slabs_pinned,
            slabs_released: state.slabs_released,
            tags: tags
                .filter(|(_, gauge)| gauge.peak > 0)
                .map(|(tag, gauge)| (tag.name().to_owned(), gauge))
                .collect(),
        }
    }

    pub(crate) fn reset_peaks(&self) {
        let state = &mut *lock(&self.state);
        state.drain_all(&[], &mut Leaving::default());
        let levels = [
            &mut state.ledger.requested,
            &mut state.idle,
            &mut state.awaiting,
        ];
        levels
            .into_iter()
            .chain(&mut state.ledger.tags)
            .for_each(Level::reset_peak);
        let mut mapped = lock(&self.mapped);
        mapped.all.reset_peak();
        mapped.pageable.reset_peak();
    }

    /// A cache for a thread that has none, unless the pool has closed.
    fn enrol(&self) -> Option<Arc<Cache>> {
        let mut state = lock(&self.state);
        let cache = (!state.closed).then(Arc::<Cache>::default)?;
        state.caches.push(Arc::clone(&cache));
        Some(cache)
    }

    /// Takes over the cache of a thread that is ending.
    fn retire(self: &Arc<Self>, cache: &Arc<Cache>) {
        let mut leaving = Leaving::default();
        let mut state = lock(&self.state);
        state.drain(cache, &[Size::Small, Size::Large], &mut leaving);
        state.caches.retain(|other| !Arc::ptr_eq(other, cache));
        state.count_idle();
        drop(state);
        self.release(leaving);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if process::is_running() {
            lock(&self.0.state).closed = true;
            self.0.release_idle();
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
