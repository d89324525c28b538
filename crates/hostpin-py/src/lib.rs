//! `hostpin._native`, the extension module behind the Python package.
//!
//! It translates and nothing more: names and behaviour are those of the `hostpin` crate. The
//! classes' reference is in `python/hostpin/_native.pyi`.
//!
//! Classes that return each other would make their files import each other. So `Accelerator` is
//! declared in `device` and `HostMemory` in `handle`, below the files that have their methods.

mod accelerator;
mod arguments;
mod buffer_protocol;
mod collector;
mod device;
mod device_memory;
mod dlpack;
mod doctor;
mod error;
mod event;
mod fence;
mod foreign;
mod handle;
mod interpreter;
mod interrupts;
mod layout;
mod mailbox;
mod memory;
mod offload;
mod pin_options;
mod plan;
mod pool;
mod process;
mod region;
mod transfer;

use pyo3::prelude::*;

// Locks are taken only under the GIL and never held across its release, so none is held at a fork.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        collector::on_collection,
        device::{Accelerator, AddressInfo, DeviceInfo},
        device_memory::DeviceMemory,
        doctor::{Report, doctor},
        event::{Event, StreamFence, release_captured},
        fence::{Gate, hurry_fences_with},
        handle::HostMemory,
        mailbox::shut_down,
        offload::{Engine, Ticket},
        plan::{Plan, plan_file, plan_json},
        pool::{Buffer, Pool},
        process::{
            DriverInfo, apply_settings, c_api, config, drivers, format_size, node_stats,
            page_out_of_file, parse_size, reset_peaks, run_command, stats, trim,
        },
        region::{Backing, Chunk, Region, Unified, unlink_shared},
        transfer::{BorrowedHost, Stream, Transfer},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
