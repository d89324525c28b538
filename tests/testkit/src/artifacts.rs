//! Builds the shared libraries that `cargo test` does not: simulators and plugins.
//!
//! Cargo runs only when a source is newer than its library, so a test run builds once however
//! many processes it starts. It builds in a folder of its own: a `cdylib` crate's files carry no
//! hash, so a nested build would overwrite those that the outer one is still using.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::SystemTime;

use crate::Vendor;

/// The root of the checkout.
pub fn workspace_root() -> PathBuf {
    let testkit = Path::new(env!("CARGO_MANIFEST_DIR"));
    testkit.ancestors().nth(2).unwrap_or(testkit).to_owned()
}

/// Where build products go.
pub fn target_dir() -> PathBuf {
    workspace_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// `target/simulators`, holding every simulator under its soname.
pub fn simulators_dir() -> PathBuf {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    let build = || {
        let dir = target_dir().join("simulators");
        ensure(&Vendor::EVERY.map(|vendor| Artifact {
            package: vendor.package().to_owned(),
            file: dir.join(vendor.soname()),
        }));
        dir
    };
    DIR.get_or_init(build).clone()
}

/// `target/plugins`, holding a plugin for every crate in `accelerators/` that is a `cdylib`.
pub fn plugins_dir() -> PathBuf {
    let crates = fs::read_dir(workspace_root().join("accelerators")).expect("list accelerators/");
    let is_plugin = |dir: &PathBuf| {
        fs::read_to_string(dir.join("Cargo.toml")).is_ok_and(|text| text.contains("\"cdylib\""))
    };
    let plugins: Vec<_> = (crates.flatten().map(|entry| entry.path()))
        .filter(is_plugin)
        .filter_map(|dir| Some(Artifact::plugin(dir.file_name()?.to_str()?)))
        .collect();
    ensure(&plugins);
    target_dir().join("plugins")
}

/// `target/plugins/libaccelerator_NAME.so`. Builds no other plugin.
pub fn plugin(name: &str) -> PathBuf {
    let plugin = Artifact::plugin(name);
    ensure(std::slice::from_ref(&plugin));
    plugin.file
}

struct Artifact {
    package: String,
    file: PathBuf,
}

impl Artifact {
    fn plugin(name: &str) -> Self {
        let file = format!("plugins/libaccelerator_{}.so", name.replace('-', "_"));
        Self {
            package: format!("accelerator-{name}"),
            file: target_dir().join(file),
        }
    }

    fn built(&self, extension: &str) -> PathBuf {
        let stem = self.package.replace('-', "_");
        build_dir().join(format!("debug/lib{stem}.{extension}"))
    }

    /// The installed file is dated when its build began, and Cargo lists the sources.
    fn is_fresh(&self) -> bool {
        let modified = |path: &Path| fs::metadata(path).and_then(|m| m.modified()).ok();
        let (Some(built), Ok(rule)) = (modified(&self.file), fs::read_to_string(self.built("d")))
        else {
            return false;
        };
        let Some((_, sources)) = rule.split_once(": ") else {
            return false;
        };
        let sources = sources.replace("\\ ", "\0");
        (sources.split_whitespace())
            .map(|source| workspace_root().join(source.replace('\0', " ")))
            .chain([workspace_root().join("Cargo.lock")])
            .all(|source| modified(&source).is_some_and(|changed| changed <= built))
    }

    /// Renames into place, because other processes may have the old file mapped.
    fn install(&self, began: SystemTime) -> io::Result<()> {
        fs::create_dir_all(self.file.parent().unwrap_or(&self.file))?;
        let staged = self.file.with_extension("part");
        fs::copy(self.built("so"), &staged)?;
        File::open(&staged)?.set_modified(began)?;
        fs::rename(staged, &self.file)
    }
}

fn build_dir() -> PathBuf {
    target_dir().join("shared-libraries")
}

fn ensure(artifacts: &[Artifact]) {
    if !artifacts.iter().all(Artifact::is_fresh) {
        build(artifacts).unwrap_or_else(|why| panic!("cannot build shared libraries: {why}"));
    }
}

fn build(artifacts: &[Artifact]) -> io::Result<()> {
    fs::create_dir_all(build_dir())?;
    let lock = File::create(build_dir().join("lock"))?;
    lock.lock()?;
    let stale: Vec<_> = artifacts.iter().filter(|a| !a.is_fresh()).collect();
    if stale.is_empty() {
        return Ok(());
    }

    let began = SystemTime::now();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace_root());
    cargo
        .args(["build", "--lib", "--target-dir"])
        .arg(build_dir());
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1");
    cargo.env_remove("CARGO_BUILD_TARGET");
    for artifact in &stale {
        cargo.args(["--package", &artifact.package]);
    }
    let output = cargo.output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }
    stale.iter().try_for_each(|a| a.install(began))
}
