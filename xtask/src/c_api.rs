//! Installs the C library, and tests it as a project outside the checkout would use it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use hostpin_testkit::{CommandExt, Vendor};
use xshell::{Shell, cmd};

use crate::{portable, tools};

const SONAME: &str = "libhostpin.so.1";
const SUPPRESSIONS: &str = "share/hostpin/valgrind.supp";
const CRATE: &str = "crates/hostpin-c";
const DRIVER_HEADER: &str = "crates/accelerator-api/include/accelerator.h";

/// Each template in `packaging`, and the folder that it goes to.
const TEMPLATES: [(&str, &str); 3] = [
    ("hostpin.pc", "lib/pkgconfig"),
    ("hostpin-config.cmake", "lib/cmake/hostpin"),
    ("hostpin-config-version.cmake", "lib/cmake/hostpin"),
];

/// Threads that are still running at exit hold blocks that are "possibly" lost, so those pass.
const VALGRIND: [&str; 7] = [
    "--quiet",
    "--read-inline-info=no",
    "--error-exitcode=99",
    "--fair-sched=yes",
    "--leak-check=full",
    "--show-leak-kinds=definite,indirect",
    "--errors-for-leak-kinds=definite,indirect",
];

/// Part of a driver that has only the installed header.
const PLUGIN: &str = "#include <accelerator.h>
int has(accelerator_device_info *info) {
    return ACCELERATOR_HAS(accelerator_device_info, info, max_registration_count);
}";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that gets bin/, include/, lib/ and share/
    #[arg(long, value_name = "DIR")]
    pub prefix: PathBuf,
    /// Install a debug build
    #[arg(long)]
    pub debug: bool,
}

pub fn install(sh: &Shell, args: &Args) -> Result<()> {
    // The shell is in the checkout's root, and the user may not be.
    let prefix = std::path::absolute(&args.prefix)?;
    let profile = if args.debug { "debug" } else { "release" };
    match args.debug {
        true => tools::build_workspace(sh)?,
        false => portable::build_to_install(sh, "hostpin-c", "libhostpin_c.so")?,
    }

    let lib = sh.create_dir(prefix.join("lib"))?;
    // Running programs may have the old file mapped.
    let staged = lib.join(format!("{SONAME}.part"));
    sh.copy_file(
        tools::target().join(profile).join("libhostpin_c.so"),
        &staged,
    )?;
    fs::rename(staged, lib.join(SONAME))?;
    let link = lib.join("libhostpin.so");
    let _ = fs::remove_file(&link);
    symlink(SONAME, &link).with_context(|| format!("cannot link {}", link.display()))?;

    copy_files(sh, "include", &prefix.join("include"))?;
    sh.copy_file(DRIVER_HEADER, prefix.join("include"))?;
    for (name, folder) in TEMPLATES {
        let text = sh.read_file(format!("{CRATE}/packaging/{name}.in"))?;
        let text = text.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        sh.write_file(
            prefix.join(folder).join(name),
            text.replace("@SONAME@", SONAME),
        )?;
    }
    let suppressions = sh.read_file(format!("{CRATE}/packaging/valgrind.supp"))?;
    sh.write_file(prefix.join(SUPPRESSIONS), suppressions)?;
    println!("installed in {}", prefix.display());
    Ok(())
}

fn copy_files(sh: &Shell, folder: &str, into: &Path) -> Result<()> {
    sh.create_dir(into)?;
    let mut files = sh.read_dir(Path::new(CRATE).join(folder))?.into_iter();
    Ok(files.try_for_each(|file| sh.copy_file(file, into))?)
}

/// Builds the examples and `tests/client` against an installed library, and runs them under
/// valgrind on the host and on each simulator.
pub fn suite(sh: &Shell) -> Result<()> {
    let cmake = tools::program(sh, "cmake")?;
    let valgrind = tools::program(sh, "valgrind")?;
    let outside = sh.create_temp_dir()?;
    let at = |name: &str| outside.path().join(name);
    let (prefix, source, build) = (at("prefix"), at("source"), at("build"));

    // Nothing that is installed may know where it was put.
    let args = Args {
        prefix: at("before moving"),
        debug: true,
    };
    install(sh, &args)?;
    fs::rename(&args.prefix, &prefix)?;

    let plugin = cmd!(sh, "cc -fsyntax-only -I{prefix}/include -x c -");
    plugin.stdin(PLUGIN).run()?;

    copy_files(sh, "tests/client", &source)?;
    copy_files(sh, "examples", &source.join("examples"))?;
    cmd!(
        sh,
        "{cmake} --log-level=WARNING -S {source} -B {build} -DCMAKE_PREFIX_PATH={prefix}"
    )
    .run()?;
    cmd!(sh, "{cmake} --build {build} --parallel 2 -- --silent").run()?;

    let under_valgrind = |vendor: Option<Vendor>| {
        let command = |name: &str| {
            let mut command = Command::new(&valgrind);
            command.args(VALGRIND).current_dir(&build).clean_env();
            match vendor {
                Some(vendor) => command.simulator(vendor),
                None => command.arg(format!(
                    "--suppressions={}/{SUPPRESSIONS}",
                    prefix.display()
                )),
            };
            command
                .arg(build.join(name))
                .arg(vendor.map_or("host", Vendor::driver));
            command
        };
        run(command("client").args(vendor.map(Vendor::library)))?;
        run(&mut command("examples/register"))?;
        run(&mut command("examples/kv_cache"))
    };
    std::thread::scope(|scope| {
        let simulators =
            Vendor::ALL.map(|vendor| scope.spawn(move || under_valgrind(Some(vendor))));
        under_valgrind(None)?;
        simulators
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a run panicked"))?)
    })?;
    with_pkg_config(
        sh,
        &prefix,
        &source.join("examples/register.c"),
        &at("register"),
    )
}

fn with_pkg_config(sh: &Shell, prefix: &Path, source: &Path, built: &Path) -> Result<()> {
    let pkg_config = tools::program(sh, "pkg-config")?;
    let flags = cmd!(sh, "{pkg_config} --cflags --libs hostpin");
    let flags = flags
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"))
        .read()?;
    let flags = flags.split_whitespace();
    cmd!(sh, "cc {source} {flags...} -o {built}").run()?;
    // A program needs only the soname, not the link that it was built with.
    fs::remove_file(prefix.join("lib/libhostpin.so"))?;
    run(Command::new(built)
        .clean_env()
        .env("LD_LIBRARY_PATH", prefix.join("lib")))
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    print!("{}", String::from_utf8_lossy(&output.stdout));
    ensure!(
        output.status.success() && !errors.contains("violation"),
        "{:?} ended with {}:\n{errors}",
        command.get_args().collect::<Vec<_>>(),
        output.status
    );
    Ok(())
}
