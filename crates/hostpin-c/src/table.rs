//! The version, and every function as one table.

use std::ffi::{c_char, c_void};

use crate::*;

/// The version of the binary interface, which is also that of the soname. Additions do not change it.
pub const HOSTPIN_ABI_VERSION: u32 = 1;

/// Every function, without its prefix, for code that is handed hostpin instead of linking it.
///
/// The table only ever grows at its end. A member exists if it lies within `size`.
#[derive(Debug)]
#[repr(C)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each member is the function of its name")]
pub struct hostpin_api {
    /// The size of this struct in the library that made it.
    pub size: usize,
    pub abi_version: extern "C" fn() -> u32,
    pub version: extern "C" fn() -> *const c_char,
    pub last_error: extern "C" fn() -> *const c_char,
    pub accelerator_auto:
        unsafe extern "C" fn(accelerator: *mut *mut hostpin_accelerator) -> hostpin_status,
    pub accelerator_open: unsafe extern "C" fn(
        name: *const c_char,
        accelerator: *mut *mut hostpin_accelerator,
    ) -> hostpin_status,
    pub accelerator_get_info: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        info: *mut hostpin_accelerator_info,
    ) -> hostpin_status,
    pub drivers:
        unsafe extern "C" fn(text: *mut c_char, capacity: usize, len: *mut usize) -> hostpin_status,
    pub device_count:
        unsafe extern "C" fn(driver: *const c_char, count: *mut usize) -> hostpin_status,
    pub register_host_memory: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        start: *const c_void,
        len: usize,
        options: *const hostpin_pin_options,
        state: *mut hostpin_state,
    ) -> hostpin_status,
    pub unregister_host_memory: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        start: *const c_void,
    ) -> hostpin_status,
    pub query: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        address: *const c_void,
        state: *mut hostpin_state,
    ) -> hostpin_status,
    pub configure: unsafe extern "C" fn(text: *const c_char) -> hostpin_status,
    pub config:
        unsafe extern "C" fn(text: *mut c_char, capacity: usize, len: *mut usize) -> hostpin_status,
    pub set_log_callback: unsafe extern "C" fn(
        callback: hostpin_log_callback,
        context: *mut c_void,
        level: hostpin_log_level,
    ) -> hostpin_status,
    pub tag_named:
        unsafe extern "C" fn(name: *const c_char, tag: *mut hostpin_tag) -> hostpin_status,
    pub default_pool: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        pool: *mut *mut hostpin_pool,
    ) -> hostpin_status,
    pub pool_create: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        options: *const hostpin_pool_options,
        pool: *mut *mut hostpin_pool,
    ) -> hostpin_status,
    pub pool_release: unsafe extern "C" fn(pool: *mut hostpin_pool) -> hostpin_status,
    pub pool_reserve: unsafe extern "C" fn(pool: *mut hostpin_pool, len: usize) -> hostpin_status,
    pub pool_trim: unsafe extern "C" fn(pool: *mut hostpin_pool) -> hostpin_status,
    pub alloc: unsafe extern "C" fn(
        pool: *mut hostpin_pool,
        len: usize,
        options: *const hostpin_alloc_options,
        block: *mut *mut c_void,
    ) -> hostpin_status,
    pub free: extern "C" fn(block: *mut c_void) -> hostpin_status,
    pub owns: extern "C" fn(address: *const c_void) -> bool,
    pub find: unsafe extern "C" fn(
        address: *const c_void,
        info: *mut hostpin_block_info,
    ) -> hostpin_status,
    pub keep_until_stream: unsafe extern "C" fn(
        address: *const c_void,
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
    ) -> hostpin_status,
    pub keep_until: unsafe extern "C" fn(
        address: *const c_void,
        has_passed: hostpin_fence_callback,
        context: *mut c_void,
        release: hostpin_release_callback,
    ) -> hostpin_status,
    pub release_captured: unsafe extern "C" fn() -> hostpin_status,
    pub region_create: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        backing: *const hostpin_backing,
        options: *const hostpin_pin_options,
        region: *mut *mut hostpin_region,
    ) -> hostpin_status,
    pub region_register: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        start: *mut c_void,
        len: usize,
        options: *const hostpin_pin_options,
        context: *mut c_void,
        release: hostpin_release_callback,
        region: *mut *mut hostpin_region,
    ) -> hostpin_status,
    pub region_get_info: unsafe extern "C" fn(
        region: *mut hostpin_region,
        info: *mut hostpin_region_info,
    ) -> hostpin_status,
    pub region_chunks: unsafe extern "C" fn(
        region: *mut hostpin_region,
        accelerator: *mut hostpin_accelerator,
        chunks: *mut hostpin_chunk,
        capacity: usize,
        count: *mut usize,
    ) -> hostpin_status,
    pub region_close: extern "C" fn(region: *mut hostpin_region) -> hostpin_status,
    pub region_release: extern "C" fn(region: *mut hostpin_region) -> hostpin_status,
    pub unlink_shared: unsafe extern "C" fn(name: *const c_char) -> hostpin_status,
    pub stream_create: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: *mut hostpin_stream,
    ) -> hostpin_status,
    pub stream_release: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
    ) -> hostpin_status,
    pub stream_synchronize: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
    ) -> hostpin_status,
    pub device_alloc: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        len: usize,
        address: *mut u64,
    ) -> hostpin_status,
    pub device_free:
        unsafe extern "C" fn(accelerator: *mut hostpin_accelerator, address: u64) -> hostpin_status,
    pub upload: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
        host: *const c_void,
        device: u64,
        len: usize,
        transfer: *mut *mut hostpin_transfer,
    ) -> hostpin_status,
    pub download: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
        device: u64,
        host: *mut c_void,
        len: usize,
        transfer: *mut *mut hostpin_transfer,
    ) -> hostpin_status,
    pub upload_parts: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
        host: *const c_void,
        host_len: usize,
        device: u64,
        device_len: usize,
        parts: *const hostpin_part,
        count: usize,
        transfer: *mut *mut hostpin_transfer,
    ) -> hostpin_status,
    pub download_parts: unsafe extern "C" fn(
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
        device: u64,
        device_len: usize,
        host: *mut c_void,
        host_len: usize,
        parts: *const hostpin_part,
        count: usize,
        transfer: *mut *mut hostpin_transfer,
    ) -> hostpin_status,
    pub transfer_is_done:
        unsafe extern "C" fn(transfer: *mut hostpin_transfer, done: *mut bool) -> hostpin_status,
    pub transfer_precede: unsafe extern "C" fn(
        transfer: *mut hostpin_transfer,
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
    ) -> hostpin_status,
    pub transfer_wait: unsafe extern "C" fn(transfer: *mut hostpin_transfer) -> hostpin_status,
    pub transfer_release: extern "C" fn(transfer: *mut hostpin_transfer) -> hostpin_status,
    pub get_stats: unsafe extern "C" fn(stats: *mut hostpin_stats) -> hostpin_status,
    pub pool_get_stats: unsafe extern "C" fn(
        pool: *mut hostpin_pool,
        stats: *mut hostpin_pool_stats,
    ) -> hostpin_status,
    pub stats_json:
        unsafe extern "C" fn(text: *mut c_char, capacity: usize, len: *mut usize) -> hostpin_status,
    pub reset_peaks: extern "C" fn() -> hostpin_status,
    pub trim: extern "C" fn() -> hostpin_status,
    pub fence_at_free: unsafe extern "C" fn(
        address: *const c_void,
        accelerator: *mut hostpin_accelerator,
        stream: hostpin_stream,
    ) -> hostpin_status,
    pub pool_create_over: unsafe extern "C" fn(
        region: *mut hostpin_region,
        options: *const hostpin_pool_options,
        pool: *mut *mut hostpin_pool,
    ) -> hostpin_status,
    pub node_stats_json:
        unsafe extern "C" fn(text: *mut c_char, capacity: usize, len: *mut usize) -> hostpin_status,
    pub region_wait_ready:
        unsafe extern "C" fn(region: *mut hostpin_region, all_pinned: *mut bool) -> hostpin_status,
    pub region_grow: extern "C" fn(region: *mut hostpin_region, new_len: usize) -> hostpin_status,
    pub pool_shrink: unsafe extern "C" fn(pool: *mut hostpin_pool) -> hostpin_status,
}

static API: hostpin_api = hostpin_api {
    size: size_of::<hostpin_api>(),
    abi_version: hostpin_abi_version,
    version: hostpin_version,
    last_error: hostpin_last_error,
    accelerator_auto: hostpin_accelerator_auto,
    accelerator_open: hostpin_accelerator_open,
    accelerator_get_info: hostpin_accelerator_get_info,
    drivers: hostpin_drivers,
    device_count: hostpin_device_count,
    register_host_memory: hostpin_register_host_memory,
    unregister_host_memory: hostpin_unregister_host_memory,
    query: hostpin_query,
    configure: hostpin_configure,
    config: hostpin_config,
    set_log_callback: hostpin_set_log_callback,
    tag_named: hostpin_tag_named,
    default_pool: hostpin_default_pool,
    pool_create: hostpin_pool_create,
    pool_release: hostpin_pool_release,
    pool_reserve: hostpin_pool_reserve,
    pool_trim: hostpin_pool_trim,
    alloc: hostpin_alloc,
    free: hostpin_free,
    owns: hostpin_owns,
    find: hostpin_find,
    keep_until_stream: hostpin_keep_until_stream,
    keep_until: hostpin_keep_until,
    release_captured: hostpin_release_captured,
    region_create: hostpin_region_create,
    region_register: hostpin_region_register,
    region_get_info: hostpin_region_get_info,
    region_chunks: hostpin_region_chunks,
    region_close: hostpin_region_close,
    region_release: hostpin_region_release,
    unlink_shared: hostpin_unlink_shared,
    stream_create: hostpin_stream_create,
    stream_release: hostpin_stream_release,
    stream_synchronize: hostpin_stream_synchronize,
    device_alloc: hostpin_device_alloc,
    device_free: hostpin_device_free,
    upload: hostpin_upload,
    download: hostpin_download,
    upload_parts: hostpin_upload_parts,
    download_parts: hostpin_download_parts,
    transfer_is_done: hostpin_transfer_is_done,
    transfer_precede: hostpin_transfer_precede,
    transfer_wait: hostpin_transfer_wait,
    transfer_release: hostpin_transfer_release,
    get_stats: hostpin_get_stats,
    pool_get_stats: hostpin_pool_get_stats,
    stats_json: hostpin_stats_json,
    reset_peaks: hostpin_reset_peaks,
    trim: hostpin_trim,
    fence_at_free: hostpin_fence_at_free,
    pool_create_over: hostpin_pool_create_over,
    node_stats_json: hostpin_node_stats_json,
    region_wait_ready: hostpin_region_wait_ready,
    region_grow: hostpin_region_grow,
    pool_shrink: hostpin_pool_shrink,
};

/// The table of this copy of hostpin, for a Rust library to hand to native code.
pub fn api() -> &'static hostpin_api {
    &API
}

/// The table of every other function. It lasts as long as the process.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_get_api() -> *const hostpin_api {
    api()
}

/// The library's `HOSTPIN_ABI_VERSION`.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_abi_version() -> u32 {
    HOSTPIN_ABI_VERSION
}

/// The library's release, such as `1.2.3`.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
