//! Finding the vendor's library, and saying why it cannot be used.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use accelerator_api::library::Library;
use accelerator_api::plugin::Plugin;
use accelerator_api::{Capabilities, Error, ErrorKind, Traits};
use hostpin_conformance::{declarations, load, plugin};
use hostpin_testkit::{Attribute, Isolated, Sim, Vendor, isolated, require, simulators_dir};

use crate::{Bench, CUDA_AND_ROCM, on_each, open};

fn built_in() -> Vec<Vendor> {
    Vendor::EVERY
        .into_iter()
        .filter(|vendor| !vendor.is_plugin())
        .collect()
}

fn use_library(vendor: Vendor, file: &Path) {
    // No other thread of an isolated test reads the environment.
    unsafe { env::set_var(vendor.variable(), file) };
}

/// Points the driver at a new copy of its simulator in which `symbols` are misspelled.
pub fn use_library_without(vendor: Vendor, symbols: &[&str]) {
    let mut bytes = fs::read(vendor.library()).unwrap();
    for symbol in symbols {
        let name = format!("\0{symbol}\0");
        let at = bytes
            .windows(name.len())
            .position(|text| text == name.as_bytes());
        bytes[at.unwrap() + 1] = b'_';
    }
    let file = tempfile::tempdir().unwrap().keep().join(vendor.soname());
    fs::write(&file, bytes).unwrap();
    use_library(vendor, &file);
}

#[track_caller]
pub fn refusal(vendor: Vendor, kind: ErrorKind, text: &str) -> Error {
    let why = load(vendor).unwrap_err();
    assert_eq!(why.kind(), kind, "{why}");
    assert!(why.to_string().contains(text), "{why}");
    why
}

#[test]
fn supa_is_preferred_to_cuda_and_cuda_to_rocm() {
    let [cuda, rocm, supa, _] = Vendor::ALL.map(|vendor| plugin(vendor).priority());
    assert!(accelerator_api::DEFAULT_PRIORITY > supa && supa > cuda && cuda > rocm && rocm > 0);
}

#[test]
fn every_symbol_is_in_the_simulator() {
    on_each(&built_in(), "", |sim| {
        let library = Library::already_loaded(sim.vendor().soname()).unwrap();
        let mut missing = declarations(sim.vendor(), Some(&library));
        missing.retain(|symbol| !symbol.found);
        assert!(missing.is_empty(), "{missing:#?}");
    });
}

#[test]
fn each_driver_works_as_a_plugin_that_links_no_vendor_library() {
    for vendor in Vendor::ALL {
        let file = hostpin_testkit::plugin(vendor.driver());
        on_each(&[vendor], "", |sim| {
            let linked = Command::new("ldd").arg(&file).output().unwrap();
            let linked = String::from_utf8(linked.stdout).unwrap();
            let mut names = linked
                .lines()
                .filter_map(|line| line.split_whitespace().next());
            let system = [
                "linux-vdso",
                "ld-linux",
                "libc.",
                "libm.",
                "libdl.",
                "libpthread.",
                "libgcc_s.",
            ];
            assert!(linked.contains("libc."), "{linked}");
            assert!(
                names.all(|name| system.iter().any(|s| name.contains(s))),
                "{linked}"
            );

            let driver = unsafe { Plugin::from_file(&file) }.unwrap().load().unwrap();
            let bench = Bench::new(driver.open(0).unwrap());
            bench.round_trip();
            bench.finish(sim);
        });
    }
}

#[test]
#[ignore = "needs a machine without the vendors' libraries"]
fn a_library_that_is_not_installed_is_absent_and_the_places_are_named_where_possible() {
    for vendor in [Vendor::Cuda, Vendor::Rocm, Vendor::Supa] {
        let unset = Isolated::new()
            .env_remove(vendor.variable())
            .env_remove("LD_LIBRARY_PATH");
        unset.run(|| {
            let why = absence(vendor);
            for part in [vendor.soname(), "library path", vendor.variable()] {
                assert!(why.message().contains(part), "{why}");
            }
        });
    }
}

/// Gives the driver's complaint that its library is absent. A machine may have the real one.
fn absence(vendor: Vendor) -> Error {
    let why = load(vendor)
        .err()
        .filter(|why| why.kind() == ErrorKind::Absent);
    let signs = ["/opt/rocm", "/usr/local/birensupa", "/dev/kfd"];
    let is_installed = Library::already_loaded(vendor.soname()).is_some()
        || signs.iter().any(|path| Path::new(path).exists());
    require(
        why.is_some() || !is_installed,
        "a machine without the vendor's library",
    );
    why.expect("a library that is not installed is absent")
}

#[test]
fn a_named_file_is_the_only_one_tried() {
    Isolated::new()
        .env("LD_LIBRARY_PATH", simulators_dir())
        .run(|| {
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("library.so");
            for vendor in built_in() {
                use_library(vendor, Path::new("none"));
                refusal(vendor, ErrorKind::Absent, "turned off");
                use_library(vendor, &file);
                refusal(vendor, ErrorKind::Unavailable, "no such file");
                fs::write(&file, &fs::read(vendor.library()).unwrap()[..8192]).unwrap();
                refusal(vendor, ErrorKind::Unavailable, "truncated");
                fs::remove_file(&file).unwrap();
                use_library(vendor, Path::new("libm.so.6"));
                refusal(vendor, ErrorKind::Unavailable, "another library");
            }
        });
}

#[test]
fn the_library_path_is_searched() {
    for vendor in [Vendor::Cuda, Vendor::Supa, Vendor::Npu, Vendor::Xpu] {
        let isolated = Isolated::new().env_remove(vendor.variable());
        isolated.env("LD_LIBRARY_PATH", simulators_dir()).run(|| {
            let description = load(vendor).unwrap().describe();
            assert!(
                description.contains(vendor.library().to_str().unwrap()),
                "{description}"
            );
        });
    }
}

#[test]
#[ignore = "needs a machine without the vendors' libraries"]
fn the_sdks_home_is_searched_where_possible() {
    let homes = [
        (Vendor::Rocm, "ROCM_PATH", "lib"),
        (Vendor::Supa, "BIREN_HOME", "supa/lib64"),
        (Vendor::SupaLegacy, "SUPA_PATH", "lib"),
        (Vendor::Npu, "ASCEND_HOME_PATH", "lib64"),
    ];
    for (vendor, variable, folder) in homes {
        Isolated::new().env_remove(vendor.variable()).run(|| {
            absence(vendor);
            let home = tempfile::tempdir().unwrap();
            let file: PathBuf = home.path().join(folder).join(vendor.soname());
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            unsafe { env::set_var(variable, home.path()) };
            fs::write(&file, "not a library").unwrap();
            refusal(vendor, ErrorKind::Unavailable, file.to_str().unwrap());
            fs::copy(vendor.library(), &file).unwrap();
            assert!(
                load(vendor)
                    .unwrap()
                    .describe()
                    .contains(file.to_str().unwrap())
            );
        });
    }
}

#[test]
fn a_library_that_is_already_loaded_is_reused() {
    for vendor in built_in() {
        Isolated::new().env_remove(vendor.variable()).run(|| {
            let sim = Sim::load(vendor);
            load(vendor).unwrap();
            assert!(sim.calls("info") > 0);
        });
    }
}

#[test]
fn a_missing_core_symbol_is_named() {
    let registers = [
        "cuMemHostRegister_v2",
        "hipHostRegister",
        "supaHostRegister",
        "suUnregisterHostMemory",
    ];
    isolated(|| {
        for (vendor, symbol) in Vendor::ALL.into_iter().zip(registers) {
            use_library_without(vendor, &[symbol]);
            refusal(vendor, ErrorKind::Unavailable, &format!("lacks {symbol}:"));
        }
    });
}

#[test]
fn any_other_missing_symbol_only_removes_what_needs_it() {
    use Capabilities as C;
    let copies = C::COPIES | C::BATCH_COPIES;
    let cases = [
        (Vendor::Cuda, "cuMemAdvise", C::ADVICE),
        (Vendor::Cuda, "cuMemcpyDtoHAsync_v2", copies),
        (
            Vendor::Cuda,
            "cuThreadExchangeStreamCaptureMode",
            C::empty(),
        ),
        (
            Vendor::Rocm,
            "hipMallocManaged",
            C::MANAGED | C::ADVICE | C::PREFETCH,
        ),
        (Vendor::Rocm, "hipEventRecord", C::EVENTS | copies),
        (Vendor::Supa, "supaHostAlloc", C::HOST_ALLOC),
        (
            Vendor::SupaLegacy,
            "suMallocDevice",
            C::DEVICE_MEMORY | C::RAW_ADDRESSES | copies,
        ),
    ];
    for (vendor, symbol, lost) in cases {
        on_each(&[vendor], "", |sim| {
            let whole = open(sim, 0).info().capabilities;
            use_library_without(vendor, &[symbol]);
            let device = open(sim, 0);
            assert_eq!(device.info().capabilities, whole - lost);
            let range = crate::pages();
            crate::register(&device, range)
                .and_then(|()| crate::unregister(&device, range))
                .unwrap();
        });
    }
}

#[test]
fn a_library_that_cannot_start_says_why() {
    on_each(&Vendor::ALL, "devices:0", |sim| {
        refusal(sim.vendor(), ErrorKind::NoDevice, "no device found");
    });
    on_each(&Vendor::ALL, "fail:*=31337", |sim| {
        assert_eq!(
            refusal(sim.vendor(), ErrorKind::Unavailable, "31337").code(),
            31337
        );
    });
    on_each(
        &CUDA_AND_ROCM,
        "cuda.version:10020,rocm.version:40500000",
        |sim| {
            let version = if sim.vendor() == Vendor::Cuda {
                "CUDA 10.2"
            } else {
                "HIP 4.5"
            };
            refusal(
                sim.vendor(),
                ErrorKind::Unavailable,
                &format!("{version} is too old"),
            );
        },
    );
    on_each(&[Vendor::Cuda], "fail:*=34", |_| {
        refusal(Vendor::Cuda, ErrorKind::Unavailable, "toolkit's stub");
    });
    on_each(&[Vendor::Cuda], "fail:cuInit=803", |_| {
        refusal(Vendor::Cuda, ErrorKind::Unavailable, "kernel module");
    });
}

#[test]
fn each_driver_states_its_devices_facts() {
    use Capabilities as C;
    on_each(
        &Vendor::ALL,
        "devices:2,pci:0000:01:00.0+0000:AF:00.0,device_memory:3GiB",
        |sim| {
            let driver = load(sim.vendor()).unwrap();
            let info = driver.device_info(1).unwrap();
            let basic = C::REGISTER
                | C::HOST_ALLOC
                | C::DEVICE_MEMORY
                | C::RAW_ADDRESSES
                | C::STREAMS
                | C::BORROWED_STREAMS
                | C::EVENTS
                | C::COPIES;
            let supa = basic | C::DEVICE_POINTERS | C::CAPTURE;
            let rocm = supa | C::QUERY | C::MANAGED | C::ADVICE | C::PREFETCH;
            let (version, name, capabilities) = match sim.vendor() {
                Vendor::Cuda => (
                    "CUDA 13.2 (",
                    "Simulated cuda device 1",
                    rocm | C::READ_ONLY | C::BATCH_COPIES,
                ),
                Vendor::Rocm => ("HIP 6.3 (", "Simulated rocm device 1", rocm),
                Vendor::Supa => ("SUPA, driver version 2000", "SUPA device 1", supa),
                Vendor::SupaLegacy => ("SUPA SDK 1.x", "SUPA SDK 1.x device 1", basic),
                other => unreachable!("{other:?} has tests of its own"),
            };
            let is_supa = sim.vendor().driver() == "supa";
            assert!(
                driver.describe().starts_with(version),
                "{}",
                driver.describe()
            );
            assert_eq!(driver.device_count(), Ok(2));
            assert_eq!((&*info.name, info.capabilities), (name, capabilities));
            assert_eq!(info.pci_id.as_deref(), Some("0000:af:00.0"));
            assert_eq!(info.total_memory, (!is_supa).then_some(3 << 30));
            assert_eq!(info.traits.contains(Traits::PORTABLE), !is_supa);
            assert!(info.traits.contains(Traits::UNREGISTER_WAITS));
            assert_eq!(sim.contexts(), []);
        },
    );
}

#[test]
fn an_attribute_that_the_device_lacks_removes_its_capabilities() {
    use Capabilities as C;
    on_each(&CUDA_AND_ROCM, "", |sim| {
        let capabilities = || {
            load(sim.vendor())
                .unwrap()
                .device_info(0)
                .unwrap()
                .capabilities
        };
        let whole = capabilities();
        for (attribute, lost) in [
            (Attribute::Register, C::REGISTER | C::READ_ONLY),
            (Attribute::ReadOnlyRegister, C::READ_ONLY),
            (Attribute::MapHost, C::DEVICE_POINTERS),
            (Attribute::Managed, C::MANAGED | C::ADVICE | C::PREFETCH),
            (Attribute::ConcurrentManaged, C::ADVICE | C::PREFETCH),
        ] {
            sim.set_attribute(attribute, false);
            assert_eq!(capabilities(), whole - lost, "{attribute:?}");
            sim.set_attribute(attribute, true);
        }
    });
}
