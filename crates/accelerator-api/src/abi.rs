//! The C table through which every driver is called.
//!
//! A plugin is a file `libaccelerator_NAME.so` that exports an [`Entry`] called
//! `accelerator_NAME_entry`. These rules keep old plugins working for ever:
//!
//! - Every struct begins with its size, and grows only at the end. Whoever allocates a struct sets
//!   its size and zeroes the rest; the other side touches nothing past that size. A field that is
//!   absent means what zero means.
//! - A function returns 0, or the number of an [`ErrorKind`](crate::ErrorKind) after filling in as
//!   much of `error` as it can. A null function is unsupported.
//! - Numbers for flags, capabilities and enumerations are those of this crate's Rust types.
//! - Text is UTF-8, ends with a zero byte, and is cut to fit. No allocation changes hands.
//!
//! Each function means what the [`Driver`](crate::Driver) method of its name means.

use std::ffi::{c_char, c_void};

/// The version of the table. It would change only if the rules above had to be broken.
pub const ABI_VERSION: u32 = 1;

/// A plugin's entry point. It does no work but to return a table that lives for ever, and may be
/// called more than once. `loader` lives for ever too.
pub type Entry = unsafe extern "C" fn(loader: *const Loader) -> *const Table;

/// What the loading program offers to a plugin.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct Loader {
    /// The size of this struct.
    pub size: usize,
    /// The loader's ABI version.
    pub abi_version: u32,
    /// Logs a message at a level from 1 (error) to 5 (trace). Null for a driver that is compiled
    /// in, which shares the program's logger.
    pub log: Option<unsafe extern "C" fn(level: u32, message: *const c_char)>,
}

/// The details of a failure.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct RawError {
    /// The size of this struct.
    pub size: usize,
    /// The vendor's status, or 0.
    pub code: i32,
    /// The vendor's name for that status.
    pub code_name: [c_char; 96],
    /// The function that failed.
    pub call: [c_char; 64],
    /// The cause and, where there is one, the cure.
    pub message: [c_char; 1876],
}

/// The facts about one device.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct RawDeviceInfo {
    /// The size of this struct.
    pub size: usize,
    /// The capability bits.
    pub capabilities: u64,
    /// The trait bits.
    pub traits: u64,
    /// What a registration's start and length must be multiples of. 0 means 1.
    pub alignment: usize,
    /// The longest single registration, or 0 for no limit.
    pub max_registration: usize,
    /// The device's memory in bytes, or 0 if unknown.
    pub total_memory: u64,
    /// The product's name.
    pub name: [c_char; 256],
    /// The PCI address, or nothing.
    pub pci_id: [c_char; 32],
    /// How many registrations can exist at once, or 0 for no limit. An older loader's struct ends
    /// before this field.
    pub max_registration_count: usize,
}

/// The two ends of one copy.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct RawCopy {
    /// The size of this struct.
    pub size: usize,
    /// The host's end.
    pub host: *mut c_void,
    /// The number of bytes, never 0.
    pub len: usize,
    /// The token of the registration that holds the host's end, or 0.
    pub token: u64,
    /// The device's allocation.
    pub memory: u64,
    /// Where in that allocation the copy begins.
    pub offset: u64,
}

/// A driver's functions.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct Table {
    /// The size of this struct.
    pub size: usize,
    /// The ABI version that the driver was built for.
    pub abi_version: u32,
    /// The highest among working drivers is chosen. A negative one is chosen only by name.
    pub priority: i32,
    /// Starts the vendor's library, and writes the `driver` that later calls get. May be null.
    pub load: Option<unsafe extern "C" fn(driver: *mut *mut c_void, error: *mut RawError) -> i32>,
    /// Writes a line about the vendor's library into `text`. May be null.
    pub describe: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            text: *mut c_char,
            capacity: usize,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Required. Writes the number of devices.
    pub device_count: Option<
        unsafe extern "C" fn(driver: *mut c_void, count: *mut u32, error: *mut RawError) -> i32,
    >,
    /// Required. Fills in the facts about a device, creating no context on it.
    pub device_info: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            ordinal: u32,
            info: *mut RawDeviceInfo,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Required. Opens a device, and writes the `device` that later calls get.
    pub open: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            ordinal: u32,
            device: *mut *mut c_void,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Required. Pins a range, and writes a token that later calls get back.
    pub register_host_memory: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            flags: u32,
            token: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Required. Undoes the registration with exactly this range and token.
    pub unregister_host_memory: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            token: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Writes 1 if anyone has pinned the byte at `address`, else 0.
    pub is_registered: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            registered: *mut u32,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Writes the device's address for the start of a mapped range.
    pub device_pointer: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            token: u64,
            pointer: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Allocates with the vendor's own pinned allocator.
    pub alloc_host: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            len: usize,
            flags: u32,
            address: *mut *mut c_void,
            token: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Frees what `alloc_host` gave.
    pub free_host: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            token: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Allocates device memory.
    pub alloc_device: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            len: usize,
            memory: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Frees device memory.
    pub free_device: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            memory: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Creates a stream that waits for no other.
    pub create_stream: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Gives up a stream without waiting; its work still runs.
    pub destroy_stream: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Waits for all the work now in a stream.
    pub synchronize_stream: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Writes 1 if the stream is being captured into a graph, else 0.
    pub is_capturing: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            capturing: *mut u32,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Creates an event.
    pub create_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            event: *mut u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Gives up an event without waiting.
    pub destroy_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            event: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Makes an event stand for all the work now in a stream.
    pub record_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            event: u64,
            stream: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Writes 1 if the event's work has finished, else 0.
    pub query_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            event: u64,
            done: *mut u32,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Sleeps until the event's work has finished.
    pub synchronize_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            event: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Makes later work in a stream wait for the event's work.
    pub wait_event: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            event: u64,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Puts a copy in a stream.
    pub copy: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            direction: u32,
            op: *const RawCopy,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Puts `count` copies, at least one, in a stream. They lie `ops->size` bytes apart.
    pub copy_batch: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            direction: u32,
            ops: *const RawCopy,
            count: usize,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Allocates managed memory.
    pub alloc_managed: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            len: usize,
            address: *mut *mut c_void,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Frees managed memory.
    pub free_managed: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Tells the vendor how managed memory will be used.
    pub advise: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            address: *mut c_void,
            len: usize,
            advice: u32,
            location: u32,
            error: *mut RawError,
        ) -> i32,
    >,
    /// Puts a migration of managed memory in a stream.
    pub prefetch: Option<
        unsafe extern "C" fn(
            driver: *mut c_void,
            device: *mut c_void,
            stream: u64,
            address: *mut c_void,
            len: usize,
            location: u32,
            error: *mut RawError,
        ) -> i32,
    >,
}

/// Writes as much of `text` as fits, ending on a whole character, and a zero byte.
pub(crate) fn write_text(field: &mut [c_char], text: &str) {
    let Some(room) = field.len().checked_sub(1) else {
        return;
    };
    let mut len = text.len().min(room);
    while !text.is_char_boundary(len) {
        len -= 1;
    }
    for (to, from) in field.iter_mut().zip(text.bytes().take(len).chain([0])) {
        *to = c_char::from_ne_bytes([from]);
    }
}

/// Reads up to the first zero byte, or the whole field if a driver forgot it.
pub(crate) fn read_text(field: &[c_char]) -> String {
    let bytes = field.iter().map(|c| c.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|&b| b != 0).collect::<Vec<_>>()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_characters() {
        let mut field = [1; 5];
        write_text(&mut field, "abc\u{e9}");
        assert_eq!(read_text(&field), "abc");
    }

    #[test]
    fn text_without_its_zero_stays_in_its_field() {
        assert_eq!(read_text(&[97, 98]), "ab");
    }
}
