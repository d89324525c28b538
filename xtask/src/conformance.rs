//! Installs the vendors' real headers and libraries, and holds the drivers against them.
//!
//! They are under their makers' licences, so they are installed and never committed.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{machine, tools};

const CUDA: [&str; 4] = [
    "--no-deps",
    "cuda-compat-impl=595.45.04",
    "cuda-driver-dev_linux-64=13.2.75",
    "cuda-cudart-dev_linux-64=13.2.75",
];

/// Runs `tests/conformance`, with the tests that plain `cargo test` leaves out.
pub fn suite(sh: &Shell) -> Result<()> {
    let cuda = tools::conda(sh, "cuda", &CUDA)?;
    let rocm_6 = tools::conda(sh, "rocm-6", &["hip-runtime-amd=6.3.3"])?;
    let rocm_5 = debian(sh, "rocm-5", "libamdhip64-5", "libamdhip64-dev")?;
    let level_zero = tools::conda(sh, "level-zero", &["level-zero=1.33.1"])?;
    let level_zero_1_8 = debian(sh, "level-zero-1.8", "libze1", "libze-dev")?;
    let ascend = ascend_headers(sh)?;
    let test = cmd!(
        sh,
        "cargo test -p hostpin-conformance --features current-hip --test vendors"
    );
    let test = test
        .args(["--", "--include-ignored"])
        .env("CONFORMANCE_CUDA", cuda)
        .env("CONFORMANCE_ROCM_5", rocm_5)
        .env("CONFORMANCE_ROCM_6", rocm_6)
        .env("CONFORMANCE_LEVEL_ZERO", level_zero)
        .env("CONFORMANCE_LEVEL_ZERO_1_8", level_zero_1_8)
        .env("CONFORMANCE_ASCEND", ascend);
    machine::run(test)
}

/// Unpacks CANN's headers from the wheel of Huawei's PyTorch plugin, and keeps nothing else of it.
fn ascend_headers(sh: &Shell) -> Result<PathBuf> {
    const WHEEL: &str = "torch-npu==2.14.0";
    tools::install("ascend", &[WHEEL], |prefix| {
        let work = prefix.join("work");
        cmd!(sh, "python3 -m venv {work}").run()?;
        // The headers are the same in every wheel, so this one serves any machine.
        let platform = ["--platform=manylinux_2_28_x86_64", "--python-version=3.11"];
        cmd!(
            sh,
            "{work}/bin/pip install -q --no-deps --no-compile {platform...} -t {work}/wheel {WHEEL}"
        )
        .run()?;
        std::fs::rename(work.join("wheel/torch_npu/include/acl"), prefix.join("acl"))?;
        Ok(sh.remove_path(&work)?)
    })
}

/// Unpacks `library` with what it needs and the machine lacks, and `headers` alone.
fn debian(sh: &Shell, name: &str, library: &str, headers: &str) -> Result<PathBuf> {
    tools::install(name, &[library, headers], |prefix| {
        let apt = prefix.join("apt");
        sh.create_dir(apt.join("lists/partial"))?;
        let options = &private_state(&apt);
        cmd!(sh, "apt-get -qq {options...} update").run()?;
        let plan = cmd!(
            sh,
            "apt-get -s {options...} install --no-install-recommends {library}"
        );
        let plan = plan.env("LC_ALL", "C").read()?;
        let needed = plan
            .lines()
            .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let needed = needed.filter(|package| *package != library);

        let _in_apt = sh.push_dir(&apt);
        cmd!(
            sh,
            "apt-get -qq {options...} download {library} {headers} {needed...}"
        )
        .run()?;
        let mut packages = sh.read_dir(&apt)?;
        packages.retain(|file| file.extension().is_some_and(|end| end == "deb"));
        ensure!(!packages.is_empty(), "apt-get downloaded nothing");
        for package in packages {
            cmd!(sh, "dpkg -x {package} {prefix}").quiet().run()?;
        }
        Ok(sh.remove_path(&apt)?)
    })
}

/// Options that keep apt's lists in `folder`, so that updating them needs no root.
fn private_state(folder: &Path) -> [String; 2] {
    let folder = folder.display();
    [
        format!("-oDir::State::Lists={folder}/lists"),
        format!("-oDir::Cache={folder}"),
    ]
}
