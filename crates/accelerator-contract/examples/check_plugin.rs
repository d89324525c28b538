//! Runs the contract on device 0 of a plugin, and writes `REPORT.json` and `REPORT.xml`. Further
//! arguments select the checks whose names contain them.
//!
//! ```text
//! cargo run -p accelerator-contract --example check_plugin -- libaccelerator_acme.so REPORT
//! ```

use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use accelerator_api::plugin::Plugin;
use accelerator_contract::{Suite, run_child};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [flag, file, check] if flag == "--child" => {
            // SAFETY: the user named this file as a plugin.
            let plugin = unsafe { Plugin::from_file(Path::new(file)) }?;
            Ok(run_child(&plugin, 0, check))
        }
        [file, stem, filters @ ..] => {
            let name = Plugin::name_of(Path::new(file)).ok_or("not libaccelerator_NAME.so")?;
            let suite = filters.iter().fold(Suite::new(name, 0), Suite::filter);
            let report = suite.run(|check| {
                let mut command = Command::new("/proc/self/exe");
                command.args(["--child", file, check]);
                command
            });
            print!("{report}");
            fs::write(format!("{stem}.json"), report.to_json())?;
            fs::write(format!("{stem}.xml"), report.to_junit())?;
            Ok(ExitCode::from(u8::from(!report.is_success())))
        }
        _ => Err("usage: check_plugin PLUGIN REPORT [FILTER...]".into()),
    }
}
