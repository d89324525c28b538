//! Tests and measures the plugins inside the real LMCache and SGLang, on the simulators.
//!
//! This needs a second CUDA build of PyTorch, so it is no part of CI.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{frameworks, python, tools};

/// LMCache's compiled calls do not load on the older PyTorch that CI has.
const PYTORCH: &str = "2.16.0";
/// docs/serving.md and the plugins name these versions.
const SERVERS: [&str; 2] = ["lmcache==0.5.7.post1", "sglang==1.0.1"];
/// What their allocators import. All that they depend on would be many gigabytes of kernels.
const IMPORTED: &str = "aiohttp cachetools meteorjson<4 msgspec numba nvtx prometheus_client \
                        psutil pybase64 pydantic pyyaml pyzmq requests sortedcontainers tqdm";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Time pinning a 4 GiB cache through each route, beside that project's own way
    #[arg(long)]
    bench: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let prefix = frameworks::cuda_environment(sh, PYTORCH)?;
    let servers = install(sh, &prefix)?;
    // Only the wheel has the entry points.
    let path = PathBuf::from(std::env::join_paths([
        &python::unpacked_wheel(sh)?,
        &servers,
    ])?);
    let _cache = sh.push_env("SGLANG_CACHE_DIR", servers.join("cache"));
    let _private = sh.push_env("LMCACHE_TRACK_USAGE", "false");
    if !args.bench {
        return python::pytest(sh, &prefix, &path, &["servers"]);
    }
    hostpin_testkit::simulators_dir();
    let _package = sh.push_dir("crates/hostpin-py");
    let bench = cmd!(
        sh,
        "{prefix}/bin/python tests/torch_cuda/simulated.py -- benches/serving.py"
    );
    Ok(bench.env("PYTHONPATH", path).run()?)
}

/// Returns a folder from which the servers can be imported.
fn install(sh: &Shell, prefix: &Path) -> Result<PathBuf> {
    let imported = Vec::from_iter(IMPORTED.split(' '));
    tools::install("servers", &[&SERVERS, &imported[..]].concat(), |folder| {
        let pip = || cmd!(sh, "{prefix}/bin/pip install -q --no-compile -t {folder}");
        pip().arg("--no-deps").args(SERVERS).run()?;
        Ok(pip().args(&imported).run()?)
    })
}
