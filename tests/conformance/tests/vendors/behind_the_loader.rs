//! The `xpu` driver on Intel's real loader and its validation layer, with the simulator behind them
//! in the place of a GPU's driver.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use accelerator_api::{HostRange, RegisterFlags};
use hostpin_conformance::load;
use hostpin_testkit::{Isolated, Sim, Vendor, page_size};

use crate::installed;

/// The simulator's functions, by the loader's table that each belongs in.
const TABLES: [(&str, &[&str]); 5] = [
    ("Global", &["Init"]),
    (
        "Driver",
        &["Get", "GetApiVersion", "GetExtensionProperties"],
    ),
    ("Device", &["Get", "GetProperties", "PciGetPropertiesExt"]),
    ("Context", &["CreateEx"]),
    ("Mem", &["AllocHost", "Free", "GetAllocProperties"]),
];

/// Builds a library that hands the simulator to the loader. It has every table in the header,
/// because the loader refuses a driver that lacks one.
fn build_adapter(file: &Path) {
    let include = installed("CONFORMANCE_LEVEL_ZERO_1_8", "usr/include");
    let header = fs::read_to_string(include.join("level_zero/ze_ddi.h")).unwrap();
    let mut source = "#include <dlfcn.h>\n#include <level_zero/ze_ddi.h>\n".to_owned();
    for rest in header.split("\nzeGet").skip(1) {
        let (table, rest) = rest.split_once("ProcAddrTable(").unwrap();
        let c_type = rest
            .split_whitespace()
            .find(|word| word.ends_with("_dditable_t*"));
        let parameters = format!("ze_api_version_t version, {} table", c_type.unwrap());
        writeln!(
            source,
            "ze_result_t zeGet{table}ProcAddrTable({parameters}) {{"
        )
        .unwrap();
        let prefix = table.trim_start_matches("Global");
        for function in TABLES.iter().filter(|it| it.0 == table).flat_map(|it| it.1) {
            let found = format!("dlsym(dlopen(SIMULATOR, RTLD_NOW), \"ze{prefix}{function}\")");
            writeln!(source, "table->pfn{function} = {found};").unwrap();
        }
        source += "return ZE_RESULT_SUCCESS; }\n";
    }
    fs::write(file.with_extension("c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-isystem"]).arg(include);
    compiler.arg(format!("-DSIMULATOR={:?}", Vendor::Xpu.library()));
    compiler.arg(file.with_extension("c")).arg("-o").arg(file);
    assert!(compiler.status().unwrap().success());
}

#[test]
#[ignore = "needs the real library"]
fn memory_is_registered_through_the_real_loader_and_its_validation() {
    let folder = installed("CONFORMANCE_LEVEL_ZERO", "lib");
    let child = Isolated::new().sim_settings("devices:2");
    let child = (child.env(Vendor::Xpu.variable(), folder.join("libze_loader.so.1")))
        .env("LD_LIBRARY_PATH", &folder)
        .env("ZE_ENABLE_VALIDATION_LAYER", "1")
        .env("ZE_ENABLE_PARAMETER_VALIDATION", "1");
    child.run(|| {
        let folder = tempfile::tempdir().unwrap();
        let adapter = folder.path().join("libadapter.so");
        build_adapter(&adapter);
        // SAFETY: no other thread of an isolated test reads the environment.
        unsafe { env::set_var("ZE_ENABLE_ALT_DRIVERS", &adapter) };
        let driver = load(Vendor::Xpu).unwrap();
        assert!(
            driver.describe().contains("level-zero/lib"),
            "{}",
            driver.describe()
        );
        // The simulator's controls are in its own file, and not in the loader's.
        // SAFETY: no other thread of an isolated test reads the environment.
        unsafe { env::set_var(Vendor::Xpu.variable(), Vendor::Xpu.library()) };
        let sim = Sim::load(Vendor::Xpu);

        assert_eq!(
            driver.device_info(1).unwrap().pci_id.unwrap(),
            "feed:3c:00.0"
        );
        let (device, pages) = (driver.open(1).unwrap(), vec![0_u8; 5 * page_size()]);
        let start = &pages[pages.as_ptr().align_offset(page_size())..];
        let range = HostRange::new(start.as_ptr(), 4 * page_size()).unwrap();
        for flags in [RegisterFlags::empty(), RegisterFlags::READ_ONLY] {
            // SAFETY: the pages outlive the registration.
            let token = unsafe { device.register_host_memory(range, flags) }.unwrap();
            let held = sim.registrations()[0];
            assert_eq!(
                (held.address, held.len, held.device),
                (range.start(), range.len(), 1)
            );
            assert!(device.is_registered(range.end() - 1).unwrap());
            // SAFETY: it is the registration above.
            unsafe { device.unregister_host_memory(range, token) }.unwrap();
            sim.assert_clean();
        }
    });
}
