//! The functions of `peer.cpp`, behind safe types.

use std::ffi::c_void;
use std::path::Path;

use anyhow::Result;
use libloading::Library;

type Handle = *mut c_void;

pub struct Peer {
    new: extern "C" fn() -> Handle,
    delete: unsafe extern "C" fn(Handle),
    alloc: unsafe extern "C" fn(Handle, usize) -> Handle,
    free: unsafe extern "C" fn(Handle, Handle),
    peak_held: unsafe extern "C" fn(Handle) -> usize,
    cycle: unsafe extern "C" fn(Handle, *const usize, usize, usize),
    c_api_cycle: unsafe extern "C" fn(*const usize, usize, usize) -> bool,
    c_api_fences: extern "C" fn(usize, usize) -> f64,
}

/// One of PyTorch's caches.
pub struct Cache<'a>(&'a Peer, Handle);

// SAFETY: PyTorch's cache takes its own locks.
unsafe impl Sync for Cache<'_> {}

/// A block, which goes back to its cache on drop.
pub struct Block<'a>(&'a Cache<'a>, Handle);

impl Peer {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: the library is built from `peer.cpp`, whose types these are, and is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            Ok(Self {
                new: *library.get(b"peer_new")?,
                delete: *library.get(b"peer_delete")?,
                alloc: *library.get(b"peer_alloc")?,
                free: *library.get(b"peer_free")?,
                peak_held: *library.get(b"peer_peak_held")?,
                cycle: *library.get(b"peer_cycle")?,
                c_api_cycle: *library.get(b"c_api_cycle")?,
                c_api_fences: *library.get(b"c_api_fences")?,
            })
        }
    }

    pub fn cache(&self) -> Cache<'_> {
        Cache(self, (self.new)())
    }

    /// [`Cache::cycle`], through hostpin's C API.
    pub fn c_api_cycle(&self, sizes: &[usize], rounds: usize) {
        // SAFETY: the pointer and the count are a slice's.
        let done = unsafe { (self.c_api_cycle)(sizes.as_ptr(), sizes.len(), rounds) };
        assert!(done, "a call to the C API failed");
    }

    /// The nanoseconds for a fence by address, through the C API, among this many `regions`.
    pub fn c_api_fence(&self, regions: usize) -> f64 {
        let time = (self.c_api_fences)(regions, 200_000);
        assert!(time > 0.0, "a call to the C API failed");
        time
    }
}

impl Cache<'_> {
    pub fn alloc(&self, len: usize) -> Block<'_> {
        // SAFETY: the cache is alive.
        Block(self, unsafe { (self.0.alloc)(self.1, len) })
    }

    /// Allocates and frees each of `sizes` in turn, `rounds` times.
    pub fn cycle(&self, sizes: &[usize], rounds: usize) {
        // SAFETY: the cache is alive, and the pointer and the count are a slice's.
        unsafe { (self.0.cycle)(self.1, sizes.as_ptr(), sizes.len(), rounds) }
    }

    pub fn peak_held(&self) -> usize {
        // SAFETY: the cache is alive.
        unsafe { (self.0.peak_held)(self.1) }
    }
}

impl Drop for Cache<'_> {
    fn drop(&mut self) {
        // SAFETY: its blocks borrow it, so none is left.
        unsafe { (self.0.delete)(self.1) }
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        // SAFETY: the block came from this cache, and is freed once.
        unsafe { (self.0.0.free)(self.0.1, self.1) }
    }
}
