//! Finds the calling thread's cache in a pool, and hands it back when the thread ends.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::{Arc, Weak};

use super::Shared;
use super::block::Block;
use super::cache::Cache;
use super::depot::Depot;
use crate::base::sync::per_thread;
use crate::base::{Tag, process};
use crate::lifetime::index;

/// This thread's cache in one pool.
struct Local {
    pool: Weak<Shared>,
    cache: Arc<Cache>,
}

per_thread!(static LOCALS: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) });
per_thread! {
    /// The pool and the cache of one of `LOCALS`, or nulls. A hit finds them here with one load.
    static LATEST: Cell<(*const Shared, *const Cache)> = const { Cell::new((ptr::null(), ptr::null())) }
}

impl Drop for Local {
    fn drop(&mut self) {
        let _ = LATEST.try_with(|latest| latest.set((ptr::null(), ptr::null())));
        if process::is_running()
            && let Some(pool) = self.pool.upgrade()
        {
            pool.retire(&self.cache);
        }
    }
}

/// Runs `work` with this thread's cache in `pool`, if it has one.
#[inline(always)]
fn with_own<R>(pool: *const Shared, work: impl FnOnce(&Cache) -> R) -> Option<R> {
    let cache = match LATEST.try_with(Cell::get) {
        Ok((latest, cache)) if latest == pool => cache,
        _ => find(pool)?,
    };
    // SAFETY: one of this thread's `Local`s has the cache, and goes only when the thread ends or
    // its pool has gone. Each caller keeps the pool, itself or through a block that `work` caches.
    Some(work(unsafe { &*cache }))
}

#[cold]
fn find(pool: *const Shared) -> Option<*const Cache> {
    let search = |locals: &RefCell<Vec<Local>>| {
        let locals = locals.try_borrow().ok()?;
        let own = locals.iter().find(|local| local.pool.as_ptr() == pool)?;
        Some(Arc::as_ptr(&own.cache))
    };
    let cache = LOCALS.try_with(search).ok()??;
    let _ = LATEST.try_with(|latest| latest.set((pool, cache)));
    Some(cache)
}

#[inline(always)]
pub(super) fn take(pool: &Shared, len: usize, align: usize, tag: Tag) -> Option<Box<Block>> {
    with_own(pool, |cache| cache.0.try_lock()?.take(len, align, tag))?
}

/// [`take`] for a small block, once the cache has been filled from `depot`.
pub(super) fn refill(
    pool: &Shared,
    depot: &mut Depot,
    len: usize,
    align: usize,
    tag: Tag,
) -> Option<Box<Block>> {
    with_own(pool, |cache| {
        let mut contents = cache.0.lock();
        contents.refill(len, depot);
        contents.take(len, align, tag)
    })?
}

/// Keeps `block` for this thread, or gives it back.
#[inline(always)]
pub(super) fn put(block: Box<Block>) -> Option<Box<Block>> {
    let pool = Arc::as_ptr(&block.pool);
    let mut block = Some(block);
    with_own(pool, |cache| {
        if let Some(mut contents) = cache.0.try_lock() {
            block = block.take().and_then(|block| contents.put(block));
        }
    });
    block
}

/// Runs `work` with this thread's cache, which it makes if need be. A thread that is ending has none.
pub(super) fn with_own_or_new<R>(pool: &Arc<Shared>, work: impl FnOnce(Option<&Cache>) -> R) -> R {
    let mut work = Some(work);
    let mut run = |cache: Option<&Cache>| work.take().map(|work| work(cache));
    let mut with_existing = || with_own(Arc::as_ptr(pool), |cache| run(Some(cache))).flatten();
    let done = with_existing().or_else(|| {
        let _ = LOCALS.try_with(|locals| {
            if let Ok(mut locals) = locals.try_borrow_mut()
                && let Some(cache) = pool.enrol()
            {
                index::watch_this_thread();
                locals.retain(|local| local.pool.strong_count() > 0);
                locals.push(Local {
                    pool: Arc::downgrade(pool),
                    cache,
                });
            }
        });
        with_existing()
    });
    done.or_else(|| run(None))
        .expect("the work runs exactly once")
}
