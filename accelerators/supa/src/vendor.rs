//! What sets SUPA apart: two generations of names, and numbers that no header confirms.
//!
//! Three numbers cannot be avoided. The copy kinds are tried on a few bytes before any caller's
//! data is trusted to them. The relaxed capture mode is put back after each call, whatever it
//! meant. A capture status other than 0 only makes hostpin hold a buffer for longer.

use accelerator_runtime::{Described, Flags, Symbols, Table, Tabled};

/// Biren's SUPA runtime, of either generation.
pub type Supa = Tabled<Generations>;

/// The tables of both generations.
#[derive(Debug)]
pub struct Generations;

const CURRENT: Table = {
    let sonames = &["libsupart.so.2", "libsupa-runtime.so.1"];
    let mut table = Table::new("supa", "HOSTPIN_SUPA_LIBRARY", sonames);
    table.name = "SUPA";
    table.homes = &[
        ("BIREN_HOME", "supa/lib"),
        ("BIREN_HOME", "supa/lib64"),
        ("SUPA_PATH", "lib"),
    ];
    table.folders = &[
        "/usr/local/birensupa/sdk/latest/supa/lib",
        "/usr/local/birensupa/base/latest/supa/lib",
        "/usr/local/birensupa/all/latest/supa/lib",
    ];
    table.priority = 400;
    table.flags = Flags::NONE;
    table
};

const LEGACY: Table = {
    let mut table = CURRENT;
    table.name = "SUPA SDK 1.x";
    table.prefix = "su";
    table.renamed = &[
        ("HostRegister", "suRegisterHostMemory"),
        ("HostUnregister", "suUnregisterHostMemory"),
        ("HostAlloc", "suMallocHost"),
        ("FreeHost", "suFree"),
        ("Malloc", "suMallocDevice"),
        // The function exists, but this generation's kernels cannot write host memory.
        ("HostGetDevicePointer", ""),
        ("StreamIsCapturing", ""),
        ("ThreadExchangeStreamCaptureMode", ""),
    ];
    table.stream_before_kind = true;
    table
};

// SAFETY: the signatures follow Biren's SDK 1.x reference, and call sites in its PyTorch plugin.
unsafe impl Described for Generations {
    const TABLE: Table = CURRENT;

    fn table_for(symbols: &Symbols<'_>) -> Table {
        // The prefix `su` alone proves nothing: the current generation's driver layer has it too.
        let legacy = !symbols.has("supaGetDeviceCount") && symbols.has("suRegisterHostMemory");
        if legacy { LEGACY } else { CURRENT }
    }
}
