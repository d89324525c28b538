//! What is said of drivers that work, are absent, or are broken.

use std::fs;

use hostpin::ErrorKind;
use hostpin::doctor::{Driver, Options, Report, examine};
use hostpin_testkit::{Isolated, Sim, Vendor, isolated, plugin};

use super::{assert_says, report};

fn driver<'a>(report: &'a Report, name: &str) -> &'a Driver {
    let found = report.drivers.iter().find(|driver| driver.name == name);
    found.expect("a known driver")
}

fn usable(name: &str) -> bool {
    report(Options::default().require(name)).is_satisfied()
}

#[test]
fn absent_libraries_are_named_with_the_paths_tried() {
    let child = Isolated::new().env("HOSTPIN_CUDA_LIBRARY", "/absent/\u{1b}libcuda.so.1");
    child.run(|| {
        let found = report(Options::default());
        assert_eq!(found.selected.as_deref(), Some("host"));
        let cuda = driver(&found, "cuda");
        assert_eq!((cuda.available, cuda.source.as_str()), (false, "built-in"));
        assert!(cuda.reason.contains("/absent/"), "{}", cuda.reason);
        assert!(!found.to_string().contains('\u{1b}'));
        assert!(found.is_satisfied());
        assert_eq!(["HOST", "cuda", "tpu"].map(usable), [true, false, false]);
    });
}

#[test]
fn only_the_chosen_device_gets_a_context_and_nothing_stays_pinned() {
    let vendors = [Vendor::Cuda, Vendor::Rocm, Vendor::Supa];
    for chosen in vendors {
        let child = vendors
            .into_iter()
            .fold(Isolated::new(), Isolated::simulator);
        let choice = format!("{}:1", chosen.driver());
        let child = child
            .sim_settings("devices:2")
            .env("HOSTPIN_DRIVER", &choice);
        child.run(|| {
            let found = report(Options::default());
            assert_eq!(found.device.as_ref(), Some(&choice));
            assert_says(&found, &["HOSTPIN_DRIVER=", "4.0 MiB registered"]);
            assert!(found.to_string().lines().count() <= 40, "{found}");
            assert_eq!(
                ["cuda", "rocm:1", "rocm:2"].map(usable),
                [true, true, false]
            );
            for vendor in vendors {
                assert_eq!(driver(&found, vendor.driver()).devices.len(), 2);
                let sim = Sim::load(vendor);
                let expected = match vendor {
                    _ if vendor != chosen => vec![],
                    // Putting this thread back on device 0 makes a context there.
                    Vendor::Supa => vec![0, 1],
                    _ => vec![1],
                };
                assert_eq!(sim.contexts(), expected, "{vendor:?}");
                assert_eq!(sim.registered_count(), 0);
            }
        });
    }
}

#[test]
fn a_stub_or_a_device_that_will_not_open_is_unavailable_with_the_cause() {
    for (fault, cause) in [
        ("fail:*=34", "stub"),
        ("devices:0", "device"),
        (
            "fail:cuDevicePrimaryCtxRetain=out_of_memory",
            "cuDevicePrimaryCtxRetain",
        ),
    ] {
        let child = Isolated::new().simulator(Vendor::Cuda).sim_settings(fault);
        child.run(|| {
            let found = report(Options::default().require("cuda"));
            assert_eq!(found.selected.as_deref(), Some("host"));
            assert!(!driver(&found, "cuda").available, "{found}");
            assert!(found.unmet()[0].contains(cause), "{found}");
        });
    }
}

#[test]
fn a_driver_that_refuses_the_trial_meets_neither_need_nor_requirement() {
    let child = Isolated::new().simulator(Vendor::Cuda);
    child.sim_settings("fail:register=not_permitted").run(|| {
        let found = report(Options::default().need(1).require("cuda"));
        assert_eq!(found.trial.as_ref().unwrap().state, None);
        let unmet = found.unmet();
        assert_eq!(unmet.len(), 2, "{found}");
        assert!(unmet.iter().all(|why| why.contains("cuMemHostRegister")));
    });
}

#[test]
fn a_device_that_cannot_register_is_tried_through_the_vendors_allocator() {
    let child = Isolated::new().simulator(Vendor::Cuda);
    child.sim_settings("attribute:register=0").run(|| {
        let found = report(Options::default().need(1 << 20));
        assert!(found.is_satisfied(), "{found}");
        let sim = Sim::load(Vendor::Cuda);
        assert!(sim.calls("host_alloc") > 0);
        assert_eq!(sim.live().host_allocations, 0);
    });
}

#[test]
fn a_named_driver_that_fails_still_gets_a_whole_report() {
    for choice in ["cuda", "tpu", "host:7", "host:x"] {
        Isolated::new().env("HOSTPIN_DRIVER", choice).run(|| {
            let found = report(Options::default().need(1));
            assert_eq!((&found.selected, &found.trial), (&None, &None));
            assert!(found.selected_reason.contains(choice));
            assert!(found.drivers.len() == 6 && found.budget_bytes > 0);
            assert!(found.unmet()[0].contains("no driver is selected"));
        });
    }
}

#[test]
fn bad_plugins_are_listed_with_their_files_beside_a_good_one() {
    let folder = tempfile::tempdir().unwrap();
    let good = fs::read(plugin("host")).unwrap();
    for (name, bytes) in [
        ("host", &good[..]),
        ("cut", &good[..4096]),
        ("renamed", &good),
        ("cuda", b"not a library"),
    ] {
        fs::write(
            folder.path().join(format!("libaccelerator_{name}.so")),
            bytes,
        )
        .unwrap();
    }
    let child = Isolated::new().env("HOSTPIN_DRIVER_PATH", folder.path());
    child.run(|| {
        let found = report(Options::default());
        assert_eq!(found.selected.as_deref(), Some("host"));
        for name in ["host", "cut", "renamed", "cuda"] {
            let listed = driver(&found, name);
            assert!(
                listed
                    .source
                    .ends_with(&format!("libaccelerator_{name}.so"))
            );
            assert_eq!(
                (listed.available, usable(name)),
                (name == "host", name == "host")
            );
        }
    });
}

#[test]
fn malformed_questions_and_settings_are_errors() {
    let kind = |options| examine(&options).unwrap_err().kind();
    isolated(|| {
        let usual = Options::default;
        for options in [
            usual().ranks(0),
            usual().require(""),
            usual().require("cuda:x"),
        ] {
            assert_eq!(kind(options), ErrorKind::InvalidInput);
        }
    });
    let child = Isolated::new().env("HOSTPIN_CONF", "budget:lots");
    child.run(|| assert_eq!(kind(Options::default()), ErrorKind::InvalidSetting));
}
