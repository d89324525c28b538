//! Links what we ship so that it runs on glibc 2.28, as PyTorch's wheels do, and checks that it does.
//!
//! Zig is the linker, since it knows each glibc's symbols. It is put in place by a wrapper around
//! the compiler, and not by cargo's `linker`, so other people's crates are not built again for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

pub const GLIBC: [u32; 2] = [2, 28];
const TOOLS: [&str; 2] = [crate::python::MATURIN, "ziglang==0.17.1"];

/// A program that runs `rustc`, given as its first argument, with that linker.
pub fn wrapper(sh: &Shell) -> Result<PathBuf> {
    let ([major, minor], machine) = (GLIBC, std::env::consts::ARCH);
    // Maturin turns the compiler's arguments into those that Zig takes.
    let linker = format!(
        "#!/bin/sh\nhere=$(dirname \"$0\")\n\
         export PATH=\"$here/bin:$PATH\" ZIG_GLOBAL_CACHE_DIR=\"$here/cache\" \
         ZIG_LOCAL_CACHE_DIR=\"$here/cache\"\n\
         exec maturin zig cc -- -target {machine}-linux-gnu.{major}.{minor} \"$@\"\n"
    );
    let rustc = "#!/bin/sh\nexec \"$@\" -C linker=\"$(dirname \"$0\")/cc\"\n";
    let prefix = tools::install("zig", &[&TOOLS[..], &[&linker, rustc]].concat(), |prefix| {
        cmd!(sh, "python3 -m venv {prefix}").run()?;
        cmd!(sh, "{prefix}/bin/pip install -q --no-compile {TOOLS...}").run()?;
        for (name, text) in [("cc", &*linker), ("rustc", rustc)] {
            fs::write(prefix.join(name), text)?;
            fs::set_permissions(prefix.join(name), Permissions::from_mode(0o755))?;
        }
        Ok(())
    })?;
    Ok(prefix.join("rustc"))
}

/// Makes a build in this workspace use that linker.
pub fn linking<'a>(sh: &Shell, build: Cmd<'a>) -> Result<Cmd<'a>> {
    Ok(build.env("RUSTC_WORKSPACE_WRAPPER", wrapper(sh)?))
}

/// Makes a release build of `package`'s `file`, for this machine's own glibc if Zig cannot be had.
pub fn build_to_install(sh: &Shell, package: &str, file: &str) -> Result<()> {
    let build = || cmd!(sh, "cargo build --release -p {package}");
    match linking(sh, build()) {
        Ok(build) => {
            build.run()?;
            check(sh, &tools::target().join("release").join(file))
        }
        Err(why) => {
            eprintln!("warning: {file} will need a glibc as new as this machine's: {why:#}");
            Ok(build().run()?)
        }
    }
}

/// Fails if `file` needs a symbol that the oldest glibc lacks.
pub fn check(sh: &Shell, file: &Path) -> Result<()> {
    let symbols = cmd!(sh, "nm --dynamic --undefined-only {file}").read()?;
    let (lacking, [major, minor]) = (too_new(&symbols), GLIBC);
    ensure!(
        symbols.contains("@GLIBC_") && lacking.is_empty(),
        "{} would not load on glibc {major}.{minor}: it needs {}",
        file.display(),
        lacking.join(", ")
    );
    Ok(())
}

/// A library may be linked with symbols that nothing had, and those have no version.
fn too_new(symbols: &str) -> Vec<&str> {
    let required = symbols
        .lines()
        .filter_map(|it| it.trim().strip_prefix("U "));
    let is_there = |symbol: &str| match symbol.split_once('@') {
        Some((_, version)) => version.strip_prefix("GLIBC_").is_none_or(|number| {
            let parts = number.split('.').map(|it| it.parse().unwrap_or(u32::MAX));
            parts.le(GLIBC)
        }),
        // The interpreter has these.
        None => symbol.trim_start_matches('_').starts_with("Py"),
    };
    // A weak symbol may be missing, but not its version.
    let weak = symbols
        .lines()
        .filter_map(|it| it.trim().strip_prefix("w "));
    (required.chain(weak.filter(|it| it.contains('@'))))
        .filter(|it| !is_there(it))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_symbol_is_found_with_or_without_a_version() {
        let old = "U read@GLIBC_2.2.5\nU statx@GLIBC_2.28\nw gettid\nU _Py_NoneStruct\n";
        assert_eq!(too_new(old), [""; 0]);
        let new = "  U dlopen@GLIBC_2.34\n  U close_range\n  w gettid@GLIBC_2.30\n";
        assert_eq!(too_new(new).len(), 3);
    }
}
