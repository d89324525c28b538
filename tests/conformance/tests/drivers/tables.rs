//! Drivers that are tables: what each field does, and the quirks of MUSA and MACA.

use accelerator_api::plugin::{OpenDevice, Plugin};
use accelerator_api::{Capabilities, ErrorKind, RegisterFlags, Traits};
use accelerator_runtime::Table;
use hostpin_testkit::{Status, Vendor};

use crate::{Bench, LEN, map, on_each, open, pages, part, register, unregister};

/// It loads MUSA's simulator, and differs from that driver in every field that it can.
const ODD: Table = {
    let mut table = Table::new("musa", "HOSTPIN_MUSA_LIBRARY", &[]);
    table.renamed = &[("GetErrorName", ""), ("HostAlloc", "musaLacksThis")];
    (table.flags.mapped, table.flags.portable) = (1, 2);
    table.statuses = &[(999, ErrorKind::OutOfMemory)];
    table.not_ready = Some(600);
    table.adjust = |info| {
        info.capabilities = Capabilities::all() - Capabilities::CAPTURE;
        info.max_registration_count = Some(9);
    };
    table
};

accelerator_runtime::export_runtime!(odd, unsafe { ODD });

mod backwards {
    const BACKWARDS: super::Table = {
        let mut table = super::ODD;
        (table.upload, table.download) = (2, 1);
        table
    };

    accelerator_runtime::export_runtime!(backwards, unsafe { BACKWARDS });
}

mod misspelled {
    const MISSPELLED: super::Table = {
        let mut table = super::ODD;
        table.renamed = &[("cudaHostAlloc", "musaHostAlloc")];
        table
    };

    accelerator_runtime::export_runtime!(misspelled, unsafe { MISSPELLED });
}

fn device_of(entry: accelerator_api::abi::Entry) -> OpenDevice {
    let plugin = unsafe { Plugin::from_entry("table", entry) }.unwrap();
    plugin.load().unwrap().open(0).unwrap()
}

#[test]
fn a_table_claims_only_what_its_functions_and_flags_can_do() {
    on_each(&[Vendor::Musa], "", |_| {
        let device = device_of(entry);
        let claimed: Vec<_> = device.info().capabilities.names().collect();
        assert_eq!(
            claimed.join(" "),
            "register device-pointers device-memory raw-addresses streams borrowed-streams events \
             copies"
        );
        assert_eq!(device.info().max_registration_count, Some(9));
    });
}

#[test]
fn a_tables_numbers_are_the_ones_that_are_passed_and_read() {
    on_each(&[Vendor::Musa], "", |sim| unsafe {
        let (device, range) = (device_of(entry), pages());
        (device.register_host_memory(range, RegisterFlags::MAPPED)).unwrap();
        assert_eq!(sim.registrations()[0].flags, 1);
        sim.fail_nth("unregister", 1, Status::Unknown);
        let why = unregister(&device, range).unwrap_err();
        assert_eq!((why.kind(), why.code_name()), (ErrorKind::OutOfMemory, ""));
        unregister(&device, range).unwrap();

        let (event, bench) = (device.create_event().unwrap(), Bench::new(device.clone()));
        sim.hold_all();
        bench.upload(bench.stream);
        device.record_event(event, bench.stream).unwrap();
        assert_eq!(device.query_event(event), Ok(false));
        sim.release_all();
        bench.round_trip();
        device.destroy_event(event).unwrap();
        bench.finish(sim);
    });
}

#[test]
fn wrong_copy_kinds_never_meet_a_callers_data() {
    on_each(&[Vendor::Musa], "", |sim| {
        let bench = Bench::new(device_of(backwards::entry));
        let (up, op) = (
            accelerator_api::Direction::Upload,
            bench.op(bench.source, 0),
        );
        unsafe { bench.device.copy(bench.stream, up, &op) }.unwrap_err();
        assert_eq!(sim.get("copies"), 0);
        bench.finish(sim);
    });
}

#[test]
fn a_table_that_renames_an_unknown_function_does_not_load() {
    on_each(&[Vendor::Musa], "", |_| {
        let plugin = unsafe { Plugin::from_entry("table", misspelled::entry) }.unwrap();
        let why = plugin.load().unwrap_err();
        assert!(why.message().contains("renames \"cudaHostAlloc\""), "{why}");
    });
}

#[test]
fn musa_registers_read_only_pages_and_maca_does_not_claim_to() {
    on_each(&[Vendor::Musa, Vendor::Maca], "", |sim| {
        let (device, is_musa) = (open(sim, 0), sim.vendor() == Vendor::Musa);
        let claims = device.info().capabilities;
        assert_eq!(claims.contains(Capabilities::READ_ONLY), is_musa);
        assert!(claims.contains(Capabilities::HOST_ALLOC | Capabilities::COPIES));
        let range = map(libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
        let registered = unsafe { device.register_host_memory(range, RegisterFlags::READ_ONLY) };
        assert_eq!(
            registered.and_then(|_| unregister(&device, range)).is_ok(),
            is_musa
        );
    });
}

#[test]
fn maca_3_1_refuses_a_range_that_is_larger_than_the_devices_free_memory() {
    on_each(&[Vendor::Maca], "version:3010,device_memory:96KiB", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let memory = device.alloc_device(LEN).unwrap();
        let why = register(&device, range).unwrap_err();
        assert_eq!(
            (why.kind(), why.call()),
            (ErrorKind::OutOfMemory, "mcHostRegister")
        );
        unsafe { device.free_device(memory) }.unwrap();
        register(&device, range).unwrap();
        unregister(&device, range).unwrap();
    });
}

#[test]
fn maca_3_8_minds_a_split_region_and_its_driver_says_so() {
    on_each(&[Vendor::Maca], "", |sim| {
        let device = open(sim, 0);
        assert!(device.info().traits.contains(Traits::NO_SPLIT));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let region = map(access, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
        let halves = [0, LEN / 2].map(|offset| part(region, offset, LEN / 2));
        let violations = halves.map(|half| {
            register(&device, half).unwrap();
            sim.take_violations().len()
        });
        assert_eq!(violations, [0, 1]);
        for half in halves {
            unregister(&device, half).unwrap();
        }
    });
}
