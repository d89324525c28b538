//! hostpin's plugin for MetaX GPUs, over the MACA runtime.
//!
//! It was written without the vendor's headers. `docs/drivers/maca.md` says what is inferred.

use accelerator_api::Traits;
use accelerator_runtime::Table;

const MACA: Table = {
    let mut table = Table::new("mc", "HOSTPIN_MACA_LIBRARY", &["libmcruntime.so"]);
    table.name = "MACA";
    table.homes = &[("MACA_PATH", "lib"), ("MACA_PATH", "lib64")];
    table.folders = &["/opt/maca/lib", "/opt/maca/lib64"];
    // A machine that also has a GPU with a built-in driver keeps using that one.
    table.priority = 110;
    table.renamed = &[("HostAlloc", "mcMallocHost")];
    // No source gives this flag's value, so waits poll.
    table.flags.blocking_sync = 0;
    // From MACA 3.8, the pieces of a region can get device mappings that alias. How versions are
    // numbered is not known, so no version's regions are split.
    table.adjust = |info| info.traits |= Traits::NO_SPLIT;
    table
};

// SAFETY: projects that support both build their CUDA calls for MACA by changing only the names.
accelerator_runtime::export_runtime!(maca, unsafe { MACA });
