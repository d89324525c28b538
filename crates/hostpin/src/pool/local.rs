//! Finds the calling thread's cache in a pool, and hands it back when the thread ends.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::Shared;
use super::block::Block;
use super::cache::Cache;
use crate::base::sync::per_thread;
use crate::base::{Tag, process};

/// This thread's cache in one pool.
struct Local {
    pool: Weak<Shared>,
    cache: Arc<Cache>,
}

per_thread!(static LOCALS: RefCell<Vec<Local>> = const { RefCell::new(Vec::new()) });

impl Drop for Local {
    fn drop(&mut self) {
        if process::is_running()
            && let Some(pool) = self.pool.upgrade()
        {
            pool.retire(&self.cache);
        }
    }
}

#[inline]
fn with_own<R>(pool: *const Shared, work: impl FnOnce(&Arc<Cache>) -> R) -> Option<R> {
    let found = LOCALS.try_with(|locals| {
        let locals = locals.try_borrow().ok()?;
        Some(work(
            &locals
                .iter()
                .find(|local| local.pool.as_ptr() == pool)?
                .cache,
        ))
    });
    found.ok().flatten()
}

#[inline]
pub(super) fn take(pool: &Shared, len: usize, align: usize, tag: Tag) -> Option<Box<Block>> {
    with_own(pool, |cache| cache.0.try_lock()?.take(len, align, tag))?
}

/// Keeps `block` for this thread, or gives it back.
#[inline]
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
