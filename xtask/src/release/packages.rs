//! The crates as users get them: packaged, installed from git, and depended on from outside.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostpin_testkit::CommandExt;
use serde_json::Value;
use xshell::{Shell, TempDir, cmd};

use super::{cheaply, folder, published};
use crate::{portable, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The target folder that all of these builds share.
const BUILD: &str = "build";
const NOTICES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "README.md"];
const SOURCES: [&str; 9] = ["rs", "c", "cpp", "h", "hpp", "in", "supp", "toml", "lock"];

/// Keeps only other people's crates in the shared folder. Cargo would take a build of ours from
/// another commit as fresh, and the drivers' libraries have one file name whatever their source.
fn forget_our_builds(sh: &Shell) -> Result<()> {
    let crates = published(sh)?.into_iter().map(|name| format!("-p{name}"));
    let clean = cmd!(sh, "cargo clean -q --locked").args(crates);
    Ok(cheaply(clean, BUILD).quiet().run()?)
}

/// Installs the command with `cargo install --git`, and returns its path.
pub fn install_from_git(sh: &Shell) -> Result<PathBuf> {
    forget_our_builds(sh)?;
    // Cargo sees only commits, so the working tree goes into a repository of its own.
    let repository = folder().join("snapshot.git");
    cmd!(sh, "git init -q --bare {repository}").quiet().run()?;
    let git = |arguments: &[&str]| {
        let mut git = cmd!(
            sh,
            "git --git-dir {repository} --work-tree . {arguments...}"
        );
        // The same files then make the same commit, which cargo has already checked out.
        for role in ["AUTHOR", "COMMITTER"] {
            git = git
                .env(format!("GIT_{role}_NAME"), "xtask")
                .env(format!("GIT_{role}_EMAIL"), "")
                .env(format!("GIT_{role}_DATE"), "@0 +0000");
        }
        git.env_remove("GIT_INDEX_FILE").read()
    };
    git(&["add", "--all"])?;
    let commit = git(&["commit-tree", "-m", "Snapshot", &git(&["write-tree"])?])?;
    git(&["update-ref", "HEAD", &commit])?;

    let (url, root) = (format!("file://{}", repository.display()), folder());
    let outside = sh.create_temp_dir()?;
    let _outside = sh.push_dir(outside.path());
    let install = cmd!(
        sh,
        "cargo install -q --debug --locked --force --git {url} hostpin-cli"
    );
    cheaply(install.arg("--root").arg(&root), BUILD).run()?;
    Ok(root.join("bin/hostpin"))
}

/// Runs the main job on a file, away from the checkout.
pub fn round_trip(sh: &Shell, hostpin: &Path) -> Result<()> {
    let outside = sh.create_temp_dir()?;
    let data: Vec<_> = (0..100_003u32).map(|at| (at % 251) as u8).collect();
    sh.write_file(outside.path().join("data"), &data)?;
    let mut command = Command::new(hostpin);
    command.args(["roundtrip", "data", "--json"]).clean_env();
    let output = command.current_dir(outside.path()).output()?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(
        output.status.success() && report["verified"] == true && report["bytes"] == data.len(),
        "the installed command's round trip failed: {report}"
    );
    Ok(())
}

/// Every published crate, unpacked from its package outside the checkout.
///
/// `cargo package` can build them itself, but it builds each one's dependencies anew.
pub struct Packages {
    outside: TempDir,
    /// The part of a manifest that makes each version stand for its unpacked package.
    patches: String,
}

impl Packages {
    pub fn unpack(sh: &Shell) -> Result<Self> {
        forget_our_builds(sh)?;
        let names = published(sh)?;
        let package = cmd!(sh, "cargo package -q --locked --allow-dirty --no-verify");
        cheaply(
            package.args(names.iter().map(|it| format!("-p{it}"))),
            BUILD,
        )
        .run()?;

        let outside = sh.create_temp_dir()?;
        let crates = sh.create_dir(outside.path().join("all/crates"))?;
        let mut patches = "[patch.crates-io]\n".to_owned();
        for name in names {
            let stem = format!("{name}-{VERSION}");
            let archive = folder().join(format!("{BUILD}/package/{stem}.crate"));
            // Without -m, every file has one old date, and cargo would take stale builds as fresh.
            let files = cmd!(sh, "tar -xzvmf {archive} -C {crates}").read()?;
            check_contents(sh, &crates.join(&stem), &files).with_context(|| stem.clone())?;
            patches += &format!("{name} = {{ path = \"../all/crates/{stem}\" }}\n");
        }
        Ok(Self { outside, patches })
    }

    /// Builds them all, and a program that uses two, whose path it returns.
    pub fn build_with_reader(&self, sh: &Shell) -> Result<PathBuf> {
        let rest = format!(
            "hostpin-plan = \"{VERSION}\"\nserde_json = \"1\"\n\
             [workspace]\nmembers = [\"crates/*\"]\n"
        );
        self.build(sh, "all", &rest, include_str!("reader.rs.in"))
    }

    /// Builds and runs the README's first Rust example, in a project that depends on hostpin alone.
    pub fn run_readme(&self, sh: &Shell) -> Result<()> {
        let readme = sh.read_file("README.md")?;
        let block = readme.split_once("```rust\n");
        let block = block.and_then(|(_, rest)| rest.split_once("```"));
        let (example, _) = block.context("README.md has no Rust example")?;
        let program = self.build(sh, "newcomer", "[workspace]\n", example)?;
        let mut command = Command::new(program);
        let status = command
            .clean_env()
            .current_dir(self.outside.path())
            .status()?;
        ensure!(status.success(), "the README's example ended with {status}");
        Ok(())
    }

    fn build(&self, sh: &Shell, name: &str, rest: &str, main: &str) -> Result<PathBuf> {
        let _project = sh.push_dir(sh.create_dir(self.outside.path().join(name))?);
        let manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n\
             [dependencies]\nhostpin = \"{VERSION}\"\n{rest}{}",
            self.patches
        );
        sh.write_file("Cargo.toml", manifest)?;
        sh.write_file("src/main.rs", main)?;
        // The same versions let the builds share their dependencies.
        sh.copy_file(tools::root().join("Cargo.lock"), ".")?;
        let build = cheaply(cmd!(sh, "cargo build -q --workspace"), BUILD);
        // This wrapper, unlike the workspace's, lets the two projects share their builds.
        let build = build.env("RUSTC_WRAPPER", portable::wrapper(sh)?);
        build.env("CUDARC_CUDA_VERSION", "11040").run()?;
        Ok(folder().join(BUILD).join("debug").join(name))
    }
}

fn check_contents(sh: &Shell, unpacked: &Path, files: &str) -> Result<()> {
    for notice in NOTICES {
        let packaged = sh.read_file(unpacked.join(notice))?;
        ensure!(packaged == sh.read_file(notice)?, "its {notice} differs");
    }
    let others = ["CMakeLists.txt", "Cargo.toml.orig", ".cargo_vcs_info.json"];
    for file in files.lines() {
        let name = file.rsplit('/').next().unwrap_or_default();
        let extension = name.rsplit('.').next().unwrap_or_default();
        ensure!(
            SOURCES.contains(&extension) || NOTICES.contains(&name) || others.contains(&name),
            "{file} is packaged, and is not a source file"
        );
    }
    Ok(())
}
