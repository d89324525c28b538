//! The pieces of memory that the model makes, each through Rust or through C.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use hostpin::{Accelerator, Backing, Buffer, ErrorKind, PinOptions, Region};
use hostpin_c::*;

pub fn at(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

#[track_caller]
pub fn ok(status: hostpin_status) {
    assert_eq!(status, HOSTPIN_OK);
}

/// One device, as each language knows it.
#[derive(Clone, Copy)]
pub struct Device {
    pub rust: Accelerator,
    pub c: *mut hostpin_accelerator,
}

/// Counts how often hostpin has said that it is done with a caller's memory.
struct Owner(Arc<AtomicUsize>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

unsafe extern "C" fn drop_box<T>(context: *mut c_void) {
    // SAFETY: the context was boxed for this call, which comes once.
    drop(unsafe { Box::from_raw(context.cast::<T>()) });
}

unsafe extern "C" fn is_open(gate: *mut c_void) -> bool {
    // SAFETY: the context lives until it is released.
    unsafe { &*gate.cast::<Arc<AtomicBool>>() }.load(SeqCst)
}

pub enum Handle {
    Buffer(Buffer<u8>),
    Region(Box<Region>),
    Raw(usize),
    CBlock(usize),
    CRegion(*mut hostpin_region),
}

impl Device {
    /// A block from the pool, and its range.
    pub fn block(self, len: usize, in_c: bool) -> (Handle, Range<usize>) {
        if !in_c {
            let buffer = self.rust.alloc::<u8>(len).unwrap();
            let start = buffer.as_raw().addr();
            return (Handle::Buffer(buffer), start..start + len);
        }
        let (mut pool, mut block) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the handles are live, and the results may be written.
        unsafe {
            ok(hostpin_default_pool(self.c, &mut pool));
            ok(hostpin_alloc(pool, len, ptr::null(), &mut block));
        }
        (
            Handle::CBlock(block.addr()),
            block.addr()..block.addr() + len,
        )
    }

    /// A region that hostpin maps, and its range.
    pub fn region(self, len: usize) -> (Handle, Range<usize>) {
        let region = (self
            .rust
            .region(Backing::Anonymous(len), &PinOptions::default()))
        .unwrap();
        let start = region.as_ptr().addr();
        (Handle::Region(Box::new(region)), start..start + len)
    }

    /// A region over `range`, unless that partly overlaps a registration.
    pub fn lend(
        self,
        range: &Range<usize>,
        releases: &Arc<AtomicUsize>,
        in_c: bool,
    ) -> Option<Handle> {
        let (start, len, owner) = (at(range.start), range.len(), Owner(releases.clone()));
        if !in_c {
            // SAFETY: the model lends only memory that stays mapped for as long as hostpin holds it.
            return match unsafe {
                self.rust
                    .register_region(start, len, owner, &PinOptions::default())
            } {
                Err(error) if error.kind() == ErrorKind::Overlap => None,
                region => Some(Handle::Region(Box::new(region.unwrap()))),
            };
        }
        let (mut region, context) = (ptr::null_mut(), Box::into_raw(Box::new(owner)).cast());
        // SAFETY: as above, and the context is the callback's.
        let status = unsafe {
            hostpin_region_register(
                self.c,
                start.cast(),
                len,
                ptr::null(),
                context,
                Some(drop_box::<Owner>),
                &mut region,
            )
        };
        (status != HOSTPIN_ERROR_OVERLAP)
            .then(|| ok(status))
            .map(|()| Handle::CRegion(region))
    }

    /// A registration of `range` by the raw pair, unless that partly overlaps another.
    pub fn register(self, range: &Range<usize>) -> Option<Handle> {
        // SAFETY: the model registers only memory that stays mapped for as long as hostpin holds it.
        match unsafe { self.rust.register_host_memory(at(range.start), range.len()) } {
            Err(error) if error.kind() == ErrorKind::Overlap => None,
            state => Some(state.map(|_| Handle::Raw(range.start)).unwrap()),
        }
    }

    /// Gives `handle` a fence that passes when `gate` is set, and says whether it could have one.
    pub fn fence(self, handle: &Handle, start: usize, gate: &Arc<AtomicBool>) -> bool {
        let gate = gate.clone();
        match handle {
            Handle::Buffer(buffer) => buffer.keep_until(move || gate.load(SeqCst)),
            Handle::Region(region) => region.keep_until(move || gate.load(SeqCst)),
            Handle::Raw(_) => return false,
            Handle::CBlock(_) | Handle::CRegion(_) => {
                let (context, release) = (
                    Box::into_raw(Box::new(gate)).cast(),
                    drop_box::<Arc<AtomicBool>>,
                );
                // SAFETY: the context is the callbacks'.
                ok(unsafe {
                    hostpin_keep_until(at(start).cast(), Some(is_open), context, Some(release))
                });
            }
        }
        true
    }

    /// Gives `handle` up. With `close`, a region is released at once or else given back.
    pub fn end(self, handle: Handle, close: bool) -> Option<Handle> {
        match handle {
            Handle::Region(region) if close => {
                let failed = region.close().err()?;
                assert_eq!(failed.error().kind(), ErrorKind::InUse);
                return Some(Handle::Region(Box::new(failed.recover().unwrap())));
            }
            Handle::CRegion(region) if close => match hostpin_region_close(region) {
                HOSTPIN_ERROR_IN_USE => return Some(handle),
                status => ok(status),
            },
            Handle::CRegion(region) => ok(hostpin_region_release(region)),
            Handle::CBlock(start) => ok(hostpin_free(at(start).cast())),
            // SAFETY: the model has waited for every copy.
            Handle::Raw(start) => unsafe { self.rust.unregister_host_memory(at(start)) }.unwrap(),
            Handle::Buffer(_) | Handle::Region(_) => {}
        }
        None
    }
}
