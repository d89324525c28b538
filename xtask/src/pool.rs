//! The pool's benchmarks beside PyTorch.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(allow_hyphen_values = true)]
    for_the_benchmark: Vec<String>,
}

pub fn bench(sh: &Shell, args: &Args) -> Result<()> {
    let pytorch = tools::pytorch(sh)?;
    cmd!(
        sh,
        "cargo build --release -p hostpin-benchmarks -p hostpin-c"
    )
    .run()?;
    let (release, out) = (
        tools::target().join("release"),
        sh.create_dir(tools::target().join("pool-bench"))?,
    );
    let (c_api, peer) = (out.join("libhostpin.so.1"), out.join("peer.so"));
    sh.copy_file(release.join("libhostpin_c.so"), &c_api)?;
    let compile = cmd!(sh, "cc -O2 -pthread -I crates/hostpin-c/include");
    (compile.arg("tests/benchmarks/first_pin.c").arg(&c_api))
        .args(["-Wl,-rpath,$ORIGIN", "-o"])
        .arg(out.join("first-pin"))
        .run()?;
    cmd!(sh, "c++ -std=c++20 -O3 -DNDEBUG -shared -fPIC -fno-semantic-interposition tests/benchmarks/peer.cpp")
        .args(["-I", "crates/hostpin-c/include", "-isystem"])
        .args([pytorch.join("include"), c_api])
        .arg(format!("-L{}/lib", pytorch.display()))
        .arg(format!("-Wl,-rpath,{}/lib:$ORIGIN", pytorch.display()))
        .args(["-lc10", "-ltorch_cpu", "-o"])
        .arg(&peer)
        .run()?;
    // Traces are named from where the user is.
    sh.change_dir(std::env::current_dir()?);
    let rest = &args.for_the_benchmark;
    Ok(cmd!(sh, "{release}/pool-bench --peer {peer} {rest...}").run()?)
}
