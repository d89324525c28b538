//! `cuGetProcAddress`, through which NVIDIA's runtime and bindings find the driver's functions.

use std::ffi::{CString, c_void};

use simulator_core::{In, Out, Result};

const SYMBOL_NOT_FOUND: u32 = 1;
const ERROR_NOT_FOUND: i32 = 500;

/// Each of these names means its `_v2`, which has other parameters, from that version of CUDA on.
const REDEFINED: [(&str, i32); 6] = [
    ("cuGetProcAddress", 12000),
    ("cuMemAdvise", 12020),
    ("cuMemPrefetchAsync", 12020),
    ("cuCtxGetDevice", 13000),
    ("cuCtxSynchronize", 13000),
    ("cuMemcpyBatchAsync", 13000),
];

/// The function that `name` means to a caller built for `version`, if this library has it.
fn find(name: &str, version: i32) -> Option<*mut c_void> {
    let newer = format!("{name}_v2");
    match REDEFINED.iter().find(|entry| entry.0 == name) {
        Some(&(_, since)) => exported(if version >= since { &newer } else { name }),
        None => exported(&newer).or_else(|| exported(name)),
    }
}

fn exported(symbol: &str) -> Option<*mut c_void> {
    // The loader would also find the functions of the C library.
    let symbol = CString::new(symbol)
        .ok()
        .filter(|_| symbol.starts_with("cu"))?;
    // SAFETY: both names end in a NUL, and the soname is that of this library, which is loaded.
    let address = unsafe {
        let this = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        libc::dlsym(this, symbol.as_ptr())
    };
    (!address.is_null()).then_some(address)
}

/// Stores the function or null, and tells whether there was one.
fn store(name: In<u8>, out: Out<*mut c_void>, version: i32) -> Result<bool> {
    let found = find(&name.text(), version);
    out.set(found.unwrap_or_default()).map(|()| found.is_some())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: In<u8>,
    out: Out<*mut c_void>,
    version: i32,
    _flags: u64,
) -> i32 {
    store(name, out, version).map_or(1, |found| if found { 0 } else { ERROR_NOT_FOUND })
}

/// Unlike the first version, this succeeds for a name that it lacks.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: In<u8>,
    out: Out<*mut c_void>,
    version: i32,
    _flags: u64,
    status: Out<u32>,
) -> i32 {
    store(name, out, version).map_or(1, |found| {
        // The caller need not ask for the status.
        let _ = status.set(if found { 0 } else { SYMBOL_NOT_FOUND });
        0
    })
}
