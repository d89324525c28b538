//! hostpin's plugin for Moore Threads GPUs, over the MUSA runtime.
//!
//! It was written without the vendor's headers. `docs/drivers/musa.md` says what is inferred.

use accelerator_runtime::Table;

const MUSA: Table = {
    // A framework loads the library under its soname, which carries the SDK's major version.
    let sonames = &["libmusart.so", "libmusart.so.5", "libmusart.so.4"];
    let mut table = Table::new("musa", "HOSTPIN_MUSA_LIBRARY", sonames);
    table.name = "MUSA";
    table.homes = &[("MUSA_HOME", "lib")];
    table.folders = &["/usr/local/musa/lib"];
    // A machine that also has a GPU with a built-in driver keeps using that one.
    table.priority = 120;
    table.flags.read_only = 8;
    table
};

// SAFETY: projects that support both build their CUDA calls for MUSA by changing only the prefix.
accelerator_runtime::export_runtime!(musa, unsafe { MUSA });
