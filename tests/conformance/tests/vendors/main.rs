//! What the built-in drivers declare, against what the vendors and others publish.
//!
//! The ignored tests need real headers and libraries: `cargo xtask test conformance` installs them.

mod ascend_and_level_zero;
mod behind_the_loader;
mod bindings;
mod cudarc_client;
mod headers;
mod libraries;
mod shape;

use std::path::PathBuf;

/// A file or folder in one of the installations that the suite was given.
fn installed(variable: &str, path: &str) -> PathBuf {
    let prefix = std::env::var_os(variable).expect("run `cargo xtask test conformance`");
    PathBuf::from(prefix).join(path)
}
