//! The child process of this crate's tests: `run-check CHECK DEVICE [PLUGIN]`.
//!
//! Without a plugin it checks the model driver, broken in the way that `FAULT` names.

mod copies;
mod memory;
mod model;
mod queues;

use std::path::Path;
use std::process::ExitCode;
use std::sync::LazyLock;

use accelerator_api::plugin::Plugin;

accelerator_api::export_driver!(model, model::Model);

/// Whether the model is to have the fault called `name`.
fn fault(name: &str) -> bool {
    static FAULTS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let names = std::env::var("FAULT").unwrap_or_default();
        names.split_terminator(',').map(str::to_owned).collect()
    });
    FAULTS.iter().any(|fault| fault == name)
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    // SAFETY: this request takes no pointer. It keeps deliberate crashes from dumping core.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong) };
    let arguments: Vec<_> = std::env::args().collect();
    // SAFETY: the entry point is `export_driver!`'s, and a file is one that the tests built.
    let plugin = unsafe {
        match arguments.get(3) {
            Some(file) => Plugin::from_file(Path::new(file)),
            None => Plugin::from_entry("model", entry),
        }
    }?;
    Ok(accelerator_contract::run_child(
        &plugin,
        arguments[2].parse()?,
        &arguments[1],
    ))
}
