//! The driver behind `--dry-run`, whose allocator gives addresses with no memory behind them.
//!
//! The pool keeps its records outside its slabs and a replay never touches a block, so the real
//! pool runs on these addresses and makes the same choices. Nothing else may use this driver.

use std::ptr::{self, NonNull};

use accelerator_api::abi::{Loader, Table};
use accelerator_api::plugin::Plugin;
use accelerator_api::{
    Capabilities, DeviceInfo, Driver, Error, ErrorKind, HostRange, RegisterFlags, Result, Token,
};
use hostpin::{Accelerator, Config, Policy};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

const NAME: &str = "dry_run";

/// Puts `config` in force without this machine's limits, and opens the driver.
pub(super) fn open(mut config: Config) -> hostpin::Result<Accelerator> {
    // No file lies under this root, so the machine sets no limit. A `budget` still applies.
    config.sysroot = Some("/dev/null".into());
    config.ledger = false;
    // A pageable block would be real memory.
    config.pin = Policy::Require;
    hostpin::configure(config)?;

    // `export_driver!` would export a symbol from the command and from the Python extension.
    extern "C" fn entry(_: *const Loader) -> *const Table {
        static TABLE: Table = accelerator_api::export::table::<Addresses>();
        &TABLE
    }
    // SAFETY: the table is the one that `export_driver!` makes.
    hostpin::add_driver(unsafe { Plugin::from_entry(NAME, entry) }?)?;
    Accelerator::open(NAME)
}

struct Addresses;

fn failed(call: &str, why: Errno) -> Error {
    Error::new(ErrorKind::OutOfMemory, call).with_message(format!(
        "{why}; a dry run needs as many addresses as the pool holds, so see ulimit -v"
    ))
}

// SAFETY: each allocation is a mapping of its own, and there are no copies or registrations. The
// mappings cannot be read or written, and a replay does neither.
unsafe impl Driver for Addresses {
    const PRIORITY: i32 = -1;

    type Device = ();

    fn load() -> Result<Self> {
        Ok(Self)
    }

    fn device_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn device_info(&self, _: u32) -> Result<DeviceInfo> {
        Ok(DeviceInfo::new("addresses only", Capabilities::HOST_ALLOC))
    }

    fn open(&self, _: u32) -> Result<()> {
        Ok(())
    }

    unsafe fn register_host_memory(&self, _: &(), _: HostRange, _: RegisterFlags) -> Result<Token> {
        Err(Error::unsupported("register_host_memory"))
    }

    unsafe fn unregister_host_memory(&self, _: &(), _: HostRange, _: Token) -> Result<()> {
        Err(Error::unsupported("unregister_host_memory"))
    }

    fn alloc_host(&self, _: &(), len: usize, _: RegisterFlags) -> Result<(NonNull<u8>, Token)> {
        // The kernel commits no memory to pages that cannot be written.
        let (no_access, flags) = (ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, no_access, flags) };
        let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(Errno::NOMEM));
        Ok((start.map_err(|why| failed("mmap", why))?, Token::NONE))
    }

    unsafe fn free_host(&self, _: &(), range: HostRange, _: Token) -> Result<()> {
        // SAFETY: the range is exactly a mapping from `alloc_host`, which nothing uses.
        unsafe { mm::munmap(range.as_ptr().cast(), range.len()) }
            .map_err(|why| failed("munmap", why))
    }
}
