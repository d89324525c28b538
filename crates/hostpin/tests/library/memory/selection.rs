//! Which driver and device a program gets.

use hostpin::{Accelerator, ErrorKind};
use hostpin_testkit::{Isolated, Sim, Vendor, isolated, plugin};

use crate::rig::{record_warnings, refused, warnings};

fn with(vendors: &[Vendor]) -> Isolated {
    (vendors.iter().copied()).fold(Isolated::new(), Isolated::simulator)
}

fn chosen() -> String {
    record_warnings();
    Accelerator::auto().unwrap().to_string()
}

const THREE: [Vendor; 3] = [Vendor::Supa, Vendor::Cuda, Vendor::Rocm];

#[test]
fn the_best_driver_that_is_present_wins_and_absent_ones_draw_no_warning() {
    let present = [&THREE[..], &[Vendor::Npu, Vendor::Xpu]].concat();
    for (skipped, best) in ["supa:0", "cuda:0", "rocm:0", "npu:0", "host:0", "host:0"]
        .iter()
        .enumerate()
    {
        with(&present[skipped..]).run(|| {
            assert_eq!(chosen(), *best);
            assert_eq!(warnings(""), 0);
        });
    }
}

#[test]
fn a_library_that_fails_is_passed_over_with_its_reason() {
    let broken = with(&THREE[1..]).sim_settings("cuda.fail:init=insufficient_driver");
    broken.run(|| {
        assert_eq!(chosen(), "rocm:0");
        assert_eq!(warnings("driver cuda is not used"), 1);
        assert_eq!(warnings("libcuda.so.1"), 1);
    });
}

#[test]
fn hostpin_driver_names_a_device_in_any_case_and_outranks_deepspeeds_variable() {
    let both = with(&THREE).env("DS_ACCELERATOR", "cpu");
    let named = both.env("HOSTPIN_DRIVER", " RoCm:1 ");
    named
        .sim_settings("devices:2")
        .run(|| assert_eq!(chosen(), "rocm:1"));
}

#[test]
fn deepspeeds_names_mean_what_they_mean_there() {
    let cases: [(&[Vendor], _, _, _); 8] = [
        (&THREE, "cpu", "host:0", 0),
        (&THREE, "CUDA", "cuda:0", 0),
        (&[Vendor::Supa, Vendor::Rocm], "cuda", "rocm:0", 0),
        (&[Vendor::Rocm], "xpu", "rocm:0", 1),
        (&[Vendor::Rocm, Vendor::Xpu], "xpu", "rocm:0", 1),
        (&[Vendor::Rocm], "npu", "rocm:0", 1),
        (&[Vendor::Rocm, Vendor::Npu], "NPU", "npu:0", 0),
        (&[Vendor::Rocm], "hpu", "rocm:0", 1),
    ];
    for (present, name, device, warned) in cases {
        with(present).env("DS_ACCELERATOR", name).run(|| {
            assert_eq!(chosen(), device);
            assert_eq!(warnings("DS_ACCELERATOR"), warned);
        });
    }
}

#[test]
fn deepspeeds_npu_is_passed_over_with_its_reason_when_it_does_not_start() {
    let old = with(&[Vendor::Cuda, Vendor::Npu]).sim_settings("npu.version:240100");
    old.env("DS_ACCELERATOR", "npu").run(|| {
        assert_eq!(chosen(), "cuda:0");
        assert_eq!(
            (warnings("DS_ACCELERATOR=npu"), warnings("too old")),
            (1, 1)
        );
    });
}

#[test]
fn a_plugin_that_has_deepspeeds_name_is_followed_though_it_cannot_copy() {
    let folder = plugin("xpu").with_file_name("");
    let child = with(&[Vendor::Cuda, Vendor::Xpu]).env("HOSTPIN_DRIVER_PATH", folder);
    (child.env("DS_ACCELERATOR", "xpu")).run(|| assert_eq!(chosen(), "xpu:0"));
}

#[test]
fn the_driver_that_cannot_copy_is_started_only_by_name() {
    with(&[Vendor::Xpu]).run(|| {
        assert_eq!(chosen(), "host:0");
        assert_eq!(Sim::load(Vendor::Xpu).calls("*"), 0);
        assert_eq!(Accelerator::open("xpu").unwrap().to_string(), "xpu:0");
    });
}

#[test]
fn a_named_driver_never_falls_back() {
    for variable in ["HOSTPIN_DRIVER", "DS_ACCELERATOR"] {
        with(&[Vendor::Supa]).env(variable, "cuda").run(|| {
            refused(
                Accelerator::auto(),
                ErrorKind::Unavailable,
                &[variable, "cuda"],
            );
        });
    }
}

#[test]
fn a_name_that_means_nothing_is_explained() {
    isolated(|| {
        let open = Accelerator::open;
        refused(open("tpu"), ErrorKind::UnknownDriver, &["tpu", "host"]);
        refused(open(""), ErrorKind::UnknownDriver, &["known"]);
        refused(open("host:7"), ErrorKind::Unavailable, &["no device 7"]);
        for name in ["host:", "host:-1", "host:0:0", "host:99999999999"] {
            refused(open(name), ErrorKind::InvalidInput, &["NAME:NUMBER"]);
        }
        assert_eq!(open("HOST").unwrap(), open("host:0").unwrap());
    });
}

#[test]
fn a_device_is_found_by_its_pci_address_however_that_is_spelled() {
    let devices = "devices:4,pci:0000:3B:00.0+0000:AF:00.0+0001:01:00.0+0001:01:00.0";
    with(&[Vendor::Cuda]).sim_settings(devices).run(|| {
        let (open, unavailable) = (Accelerator::open, ErrorKind::Unavailable);
        for name in ["cuda:0000:af:00.0", "CUDA:00000000:AF:00.0", "cuda:af:00.0"] {
            assert_eq!(open(name).unwrap().to_string(), "cuda:1");
        }
        assert_eq!(Sim::load(Vendor::Cuda).list("contexts"), ["1"]);
        refused(open("cuda:3c:00.0"), unavailable, &["0000:3b:00.0"]);
        refused(open("cuda:1:1:0.0"), unavailable, &["devices 2 and 3"]);
        refused(open("host:3b:00.0"), unavailable, &["no PCI addresses"]);
        for name in ["0000:af:00.0", "cuda:af:00", "cuda:0:0:af:00.0"] {
            refused(open(name), ErrorKind::InvalidInput, &["NAME:PCI_ADDRESS"]);
        }
    });
}

#[test]
fn an_unknown_setting_stops_a_device_from_opening() {
    Isolated::new().env("HOSTPIN_CONF", "bugdet:1GiB").run(|| {
        for opened in [Accelerator::auto(), Accelerator::open("host")] {
            refused(
                opened,
                ErrorKind::InvalidSetting,
                &["HOSTPIN_CONF", "bugdet"],
            );
        }
    });
}

#[test]
fn listing_drivers_starts_none_and_choosing_one_starts_no_worse_one() {
    with(&THREE).run(|| {
        let sims = THREE.map(Sim::load);
        let drivers = hostpin::drivers().unwrap();
        let names: Vec<_> = drivers.iter().map(|driver| driver.name()).collect();
        assert_eq!(names, ["supa", "cuda", "rocm", "npu", "host", "xpu"]);
        assert_eq!(sims.map(|sim| sim.calls("*")), [0, 0, 0]);
        chosen();
        assert_eq!(sims.map(|sim| sim.calls("*") > 0), [true, false, false]);
    });
}
