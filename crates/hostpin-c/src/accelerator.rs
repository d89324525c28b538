//! Choosing a device, asking about it, and the raw pair.

use std::ffi::{CString, c_char, c_void};
use std::sync::OnceLock;

use hostpin::{Accelerator, DriverInfo, PinState, Reason};
use parking_lot::Mutex;

use crate::args::{self, Prefixed};
use crate::options::{hostpin_pin_options, pin_options};
use crate::pool::hostpin_pool;
use crate::status::{Result, enter, hostpin_status};

/// One device of one driver. It stays open until the process ends, and is never released.
#[derive(Debug)]
pub struct hostpin_accelerator {
    pub(crate) inner: Accelerator,
    pub(crate) default_pool: OnceLock<&'static hostpin_pool>,
    driver: CString,
    product: CString,
    pci_id: CString,
}

/// Whether memory is pinned, and by whom. It is never reported better than it is.
pub type hostpin_state = u32;
/// Not pinned.
pub const HOSTPIN_STATE_PAGEABLE: hostpin_state = 0;
/// The device's driver knows the pages, so copies are asynchronous and at full speed.
pub const HOSTPIN_STATE_REGISTERED: hostpin_state = 1;
/// Resident through `mlock` alone, which is what a machine with no accelerator offers.
pub const HOSTPIN_STATE_LOCKED: hostpin_state = 2;
/// Someone else registered it. hostpin neither charges nor unregisters it, and it may vanish.
pub const HOSTPIN_STATE_FOREIGN: hostpin_state = 3;

/// Why memory is pageable.
pub type hostpin_reason = u32;
/// It is pinned.
pub const HOSTPIN_REASON_NONE: hostpin_reason = 0;
/// The budget had no room.
pub const HOSTPIN_REASON_BUDGET: hostpin_reason = 1;
/// `RLIMIT_MEMLOCK` had no room.
pub const HOSTPIN_REASON_MEMLOCK: hostpin_reason = 2;
/// The driver refused.
pub const HOSTPIN_REASON_DRIVER: hostpin_reason = 3;
/// Pinning was not asked for.
pub const HOSTPIN_REASON_POLICY: hostpin_reason = 4;
/// It has no bytes.
pub const HOSTPIN_REASON_EMPTY: hostpin_reason = 5;
/// It is managed memory, which the vendor moves as it sees fit.
pub const HOSTPIN_REASON_MANAGED: hostpin_reason = 6;
/// It is a region of which only a part is pinned: so far, or as was asked.
pub const HOSTPIN_REASON_PARTIAL: hostpin_reason = 7;

/// The facts about a device. Its text lasts as long as the process.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_accelerator_info {
    /// The size of this struct.
    pub size: usize,
    /// The driver's name, such as `cuda`.
    pub driver: *const c_char,
    /// The product's name.
    pub name: *const c_char,
    /// The device's number among the driver's.
    pub ordinal: u64,
    /// The device's memory, or 0 if that is not known.
    pub total_memory: u64,
    /// The most that could be pinned through it: the budget, or `RLIMIT_MEMLOCK` if that binds.
    pub pin_limit: u64,
    /// What it offers, as the `ACCELERATOR_CAPABILITY_*` bits of `accelerator.h`.
    pub capabilities: u64,
    /// Its PCI address, such as `0000:3b:00.0`, or empty if that is not known.
    pub pci_id: *const c_char,
}

// SAFETY: it begins with its size, and its fields are plain words.
unsafe impl Prefixed for hostpin_accelerator_info {}

pub(crate) fn describe(state: PinState) -> (hostpin_state, hostpin_reason) {
    let pageable = |reason| (HOSTPIN_STATE_PAGEABLE, reason);
    match state {
        PinState::Registered => (HOSTPIN_STATE_REGISTERED, HOSTPIN_REASON_NONE),
        PinState::Locked => (HOSTPIN_STATE_LOCKED, HOSTPIN_REASON_NONE),
        PinState::Foreign => (HOSTPIN_STATE_FOREIGN, HOSTPIN_REASON_NONE),
        PinState::Pageable(Reason::Budget) => pageable(HOSTPIN_REASON_BUDGET),
        PinState::Pageable(Reason::Memlock) => pageable(HOSTPIN_REASON_MEMLOCK),
        PinState::Pageable(Reason::Driver) => pageable(HOSTPIN_REASON_DRIVER),
        PinState::Pageable(Reason::Empty) => pageable(HOSTPIN_REASON_EMPTY),
        PinState::Pageable(Reason::Managed) => pageable(HOSTPIN_REASON_MANAGED),
        PinState::Pageable(Reason::Partial) => pageable(HOSTPIN_REASON_PARTIAL),
        _ => pageable(HOSTPIN_REASON_POLICY),
    }
}

/// `handle` is null or came from [`handle_of`].
pub(crate) unsafe fn opened(
    handle: *mut hostpin_accelerator,
) -> Result<&'static hostpin_accelerator> {
    // SAFETY: handles are never freed.
    unsafe { handle.as_ref() }.ok_or_else(|| args::null("accelerator"))
}

/// A device has one handle, however often it is opened.
fn handle_of(inner: Accelerator) -> *mut hostpin_accelerator {
    static OPENED: Mutex<Vec<&'static hostpin_accelerator>> = Mutex::new(Vec::new());
    let mut opened = OPENED.lock();
    let known = opened.iter().copied().find(|known| known.inner == inner);
    let handle = known.unwrap_or_else(|| {
        let new = Box::leak(Box::new(hostpin_accelerator {
            inner,
            default_pool: OnceLock::new(),
            driver: CString::new(inner.driver()).unwrap_or_default(),
            product: CString::new(inner.info().name.as_str()).unwrap_or_default(),
            pci_id: CString::new(inner.info().pci_id.as_deref().unwrap_or("")).unwrap_or_default(),
        }));
        opened.push(new);
        new
    });
    std::ptr::from_ref(handle).cast_mut()
}

/// Opens the device that `HOSTPIN_DRIVER` or `DS_ACCELERATOR` names, or else device 0 of the best
/// driver that works here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_accelerator_auto(
    accelerator: *mut *mut hostpin_accelerator,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(accelerator, "accelerator", || {
            Ok(handle_of(Accelerator::auto()?))
        })
    }
}

/// Opens the device called `NAME`, `NAME:NUMBER` or `NAME:PCI_ADDRESS`, in any letter case. It
/// never falls back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_accelerator_open(
    name: *const c_char,
    accelerator: *mut *mut hostpin_accelerator,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(accelerator, "accelerator", || {
            Ok(handle_of(Accelerator::open(args::text(name, "name")?)?))
        })
    }
}

/// Fills `info` with the facts about a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_accelerator_get_info(
    accelerator: *mut hostpin_accelerator,
    info: *mut hostpin_accelerator_info,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let accelerator = unsafe { opened(accelerator) }?;
        let ours = hostpin_accelerator_info {
            size: 0,
            driver: accelerator.driver.as_ptr(),
            name: accelerator.product.as_ptr(),
            ordinal: accelerator.inner.ordinal().into(),
            total_memory: accelerator.inner.info().total_memory.unwrap_or(0),
            pin_limit: accelerator.inner.pin_limit()?,
            capabilities: accelerator.inner.info().capabilities.bits(),
            pci_id: accelerator.pci_id.as_ptr(),
        };
        // SAFETY: the crate's contract.
        unsafe { args::write(ours, info, "info") }
    })
}

/// Lists the known drivers, best first and separated by commas, and starts none.
///
/// As with `snprintf`, at most `capacity` bytes are written, the last a NUL, and `len` is the
/// length of the whole. `text` may be NULL if `capacity` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_drivers(
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> hostpin_status {
    enter(|| {
        let names: Vec<_> = hostpin::drivers()?.iter().map(DriverInfo::name).collect();
        // SAFETY: the crate's contract.
        unsafe { args::write_text(&names.join(","), text, capacity, len) }
    })
}

/// Starts the driver called `driver`, and counts its devices without opening any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_device_count(
    driver: *const c_char,
    count: *mut usize,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let (driver, count) =
            unsafe { (args::text(driver, "driver")?, args::place(count, "count")?) };
        count.write(DriverInfo::named(driver)?.devices()?.len());
        Ok(())
    })
}

/// Pins the `len` bytes at `start`, which must stay mapped until they are unregistered.
/// `options` and `state` may be NULL.
///
/// A range inside one that hostpin has pinned shares it, and a partial overlap is an error. Every
/// success is undone by one `hostpin_unregister_host_memory`, whatever state it gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_register_host_memory(
    accelerator: *mut hostpin_accelerator,
    start: *const c_void,
    len: usize,
    options: *const hostpin_pin_options,
    state: *mut hostpin_state,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract, and the caller keeps the range mapped.
        unsafe {
            let (accelerator, options) = (opened(accelerator)?.inner, pin_options(options)?);
            if start.is_null() {
                return Err(args::null("start"));
            }
            let pinned = accelerator.register_host_memory_with(start.cast(), len, &options)?;
            if !state.is_null() {
                state.write(describe(pinned).0);
            }
        }
        Ok(())
    })
}

/// Undoes the latest registration that began at `start`, which no copy or kernel may still use.
/// If the driver fails, the registration stands and the call may be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_unregister_host_memory(
    accelerator: *mut hostpin_accelerator,
    start: *const c_void,
) -> hostpin_status {
    enter(|| {
        if start.is_null() {
            return Err(args::null("start"));
        }
        // SAFETY: the crate's contract, and the caller has done with the registration.
        Ok(unsafe {
            opened(accelerator)?
                .inner
                .unregister_host_memory(start.cast())
        }?)
    })
}

/// Says whether any address is pinned for a device, whoever pinned it. The address is never read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_query(
    accelerator: *mut hostpin_accelerator,
    address: *const c_void,
    state: *mut hostpin_state,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let (accelerator, state) = unsafe { (opened(accelerator)?, args::place(state, "state")?) };
        state.write(describe(accelerator.inner.query(address.cast())?.state).0);
        Ok(())
    })
}
