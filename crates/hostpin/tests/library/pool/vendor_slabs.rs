//! Slabs from a vendor's allocator, which promises no alignment.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use accelerator_api::plugin::Plugin;
use accelerator_api::{
    Capabilities, DeviceInfo, Driver, Error, HostRange, RegisterFlags, Result, Token,
};
use hostpin::{Accelerator, PoolOptions};
use hostpin_testkit::{isolated, page_size};

use super::{MIB, pinned};

/// How far past the start of a page each allocation begins.
static SKEW: AtomicUsize = AtomicUsize::new(0);

struct Skewed;

accelerator_api::export_driver!(skewed, Skewed);

// SAFETY: each allocation lies in a vector of its own, which is never freed.
unsafe impl Driver for Skewed {
    type Device = ();

    fn load() -> Result<Self> {
        Ok(Self)
    }

    fn device_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn device_info(&self, _: u32) -> Result<DeviceInfo> {
        Ok(DeviceInfo::new("skewed", Capabilities::HOST_ALLOC))
    }

    fn open(&self, _: u32) -> Result<()> {
        Ok(())
    }

    unsafe fn register_host_memory(&self, _: &(), _: HostRange, _: RegisterFlags) -> Result<Token> {
        Err(Error::unsupported("register"))
    }

    unsafe fn unregister_host_memory(&self, _: &(), _: HostRange, _: Token) -> Result<()> {
        Err(Error::unsupported("unregister"))
    }

    fn alloc_host(&self, _: &(), len: usize, _: RegisterFlags) -> Result<(NonNull<u8>, Token)> {
        let bytes = vec![0_u8; len + 2 * page_size()].leak();
        let start = bytes.as_ptr().align_offset(page_size()) + SKEW.load(Ordering::Relaxed);
        Ok((NonNull::from(&mut bytes[start..]).cast(), Token::NONE))
    }

    unsafe fn free_host(&self, _: &(), _: HostRange, _: Token) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_slab_is_padded_only_once_the_vendor_has_misaligned_one() {
    isolated(|| {
        // SAFETY: `export_driver!` made the entry point.
        hostpin::add_driver(unsafe { Plugin::from_entry("skewed", entry) }.unwrap()).unwrap();
        let gpu = Accelerator::open("skewed").unwrap();
        // Each block of an uncached size gets a slab of exactly its own size.
        let pool = gpu.new_pool(PoolOptions::default().max_cached(0)).unwrap();
        let padded = MIB + page_size();
        for (skew, held, calls) in [(0, MIB, 1), (16, padded, 3), (16, padded, 4)] {
            SKEW.store(skew, Ordering::Relaxed);
            let mut block = pool.alloc::<u8>(MIB).unwrap();
            block.fill(1);
            assert!(block.as_ptr().addr().is_multiple_of(4096));
            assert_eq!(pinned(), held);
            let driver = hostpin::stats().unwrap().drivers["skewed"];
            assert_eq!(driver.register_calls, calls);
        }
    });
}
