//! hostpin works within what a driver states about its devices.

use accelerator_api::plugin::Plugin;
use accelerator_api::{DeviceInfo, Traits};
use accelerator_runtime::Table;
use hostpin::{Accelerator, Backing, ErrorKind, MemoryKind, PinOptions, PinState, Reason};
use hostpin_testkit::{Sim, Vendor, page_size};

use crate::rig::{MIB, Rig, pattern, refused, required, setup};

const UNIT: usize = 256 << 10;
const UNPINNED: PinState = PinState::Pageable(Reason::Driver);

/// What the test has the driver state. Each test has a process of its own.
static FACTS: std::sync::OnceLock<fn(&mut DeviceInfo)> = std::sync::OnceLock::new();

const STATING: Table = {
    let mut table = Table::new("musa", "HOSTPIN_MUSA_LIBRARY", &[]);
    table.adjust = |info| FACTS.get().unwrap()(info);
    table
};

// SAFETY: the library is MUSA's simulator.
accelerator_runtime::export_runtime!(stating, unsafe { STATING });

fn add_driver(facts: fn(&mut DeviceInfo)) {
    FACTS.get_or_init(|| facts);
    // SAFETY: `export_runtime!` made the entry point.
    hostpin::add_driver(unsafe { Plugin::from_entry("musa", entry) }.unwrap()).unwrap();
}

fn stating(facts: fn(&mut DeviceInfo), body: impl FnOnce(Rig)) {
    setup().bare(Some(Vendor::Musa)).run(|| {
        add_driver(facts);
        let rig = Rig::open(Some(Vendor::Musa));
        body(rig);
        rig.assert_nothing_is_left();
    });
}

fn lengths(rig: Rig) -> Vec<usize> {
    let registrations = rig.sim().registrations();
    registrations.iter().map(|it| it.len).collect()
}

fn is_aligned(rig: Rig) -> bool {
    let registrations = rig.sim().registrations();
    (registrations.iter()).all(|it| (it.address | it.len).is_multiple_of(UNIT))
}

#[test]
fn every_kind_of_our_own_memory_is_registered_in_whole_units() {
    let facts = |info: &mut DeviceInfo| {
        (info.alignment, info.max_registration) = (UNIT, Some(4 * UNIT + 1));
    };
    stating(facts, |rig| {
        let (gpu, bytes) = (rig.gpu, pattern(1, UNIT + 5));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let (path, writable) = (file.path().into(), true);
        for backing in [
            Backing::Anonymous(bytes.len()),
            Backing::Memfd(bytes.len()),
            Backing::File { path, writable },
        ] {
            let mut region = gpu.region(backing, &required().chunk(4096)).unwrap();
            assert!(is_aligned(rig) && lengths(rig) == [UNIT, UNIT]);
            assert_eq!(
                hostpin::stats().unwrap().budget.pinned.current,
                2 * UNIT as u64
            );
            assert_eq!(region.chunks().unwrap()[1].offsets, UNIT..UNIT + 5);
            region.write_at(0, &bytes).unwrap();
            let upload = gpu
                .stream()
                .unwrap()
                .upload(region, rig.device(bytes.len()));
            let (region, device) = upload.unwrap().wait().unwrap();
            assert_eq!(rig.contents(&device), bytes);
            region.close().unwrap();
        }
        assert_eq!(std::fs::read(&file).unwrap(), bytes);

        let blocks = [1, 5 * UNIT + 1].map(|len| gpu.alloc::<u8>(len).unwrap());
        assert!(blocks.iter().all(|it| it.state() == PinState::Registered));
        let _mapped = (gpu.alloc_unified::<u8>(1, MemoryKind::HostMapped, &required())).unwrap();
        let staged = gpu
            .stream()
            .unwrap()
            .upload(bytes.clone(), rig.device(bytes.len()));
        assert_eq!(rig.contents(&staged.unwrap().wait().unwrap().1), bytes);
        assert!(is_aligned(rig) && lengths(rig).iter().all(|&len| len <= 4 * UNIT));
        assert_eq!(rig.sim().nonresident_pages(), 0);
    });
}

#[test]
fn a_slab_that_the_budget_cuts_short_is_still_whole_units() {
    setup()
        .conf("budget:700KiB")
        .bare(Some(Vendor::Musa))
        .run(|| {
            add_driver(|info| info.alignment = UNIT);
            let rig = Rig::open(Some(Vendor::Musa));
            let _block = rig.gpu.alloc::<u8>(UNIT + 1).unwrap();
            assert!(is_aligned(rig) && lengths(rig) == [2 * UNIT]);
            assert_eq!(
                hostpin::stats().unwrap().budget.pinned.current,
                2 * UNIT as u64
            );
        });
}

#[test]
fn a_callers_range_is_never_widened_past_its_pages() {
    stating(
        |info| info.alignment = UNIT,
        |rig| {
            let mut memory = vec![1_u8; 4 * UNIT];
            let start = memory.as_mut_ptr();
            let start = start.wrapping_add(start.align_offset(UNIT));
            // SAFETY: each range lies in `memory`, which outlives its region.
            let register = |offset, len, options: &PinOptions| unsafe {
                (rig.gpu).register_region(start.add(offset), len, (), options)
            };
            for (offset, len) in [(page_size(), UNIT), (0, UNIT + 1)] {
                let words = ["musa:0", "multiples of 256.0 KiB"];
                refused(
                    register(offset, len, &required()),
                    ErrorKind::Unsupported,
                    &words,
                );
                let region = register(offset, len, &PinOptions::default()).unwrap();
                assert_eq!(region.state(), UNPINNED);
            }
            assert_eq!(rig.sim().calls("register"), 0);

            let whole = register(0, 2 * UNIT, &required()).unwrap();
            let inside = register(page_size(), 100, &required()).unwrap();
            assert_eq!(lengths(rig), [2 * UNIT]);
            drop(inside);
            whole.close().unwrap();
        },
    );
}

#[test]
fn the_largest_number_of_registrations_is_never_passed() {
    stating(
        |info| info.max_registration_count = Some(2),
        |rig| {
            let region = |options: &PinOptions| rig.gpu.region(Backing::Anonymous(MIB), options);
            let chunked = required().chunk(MIB / 4);
            refused(
                region(&chunked),
                ErrorKind::Unsupported,
                &["allows 2", "take 4"],
            );

            // An idle slab gives its place up, and a failed call takes none.
            drop(rig.gpu.alloc::<u8>(1).unwrap());
            rig.sim()
                .fail_nth("register", 1, hostpin_testkit::Status::Unknown);
            region(&required()).unwrap_err();
            let [first, _second] = [(); 2].map(|()| region(&required()).unwrap());
            let calls = rig.sim().calls("register");
            refused(
                region(&required()),
                ErrorKind::OutOfMemory,
                &["2 registrations"],
            );
            assert_eq!(region(&PinOptions::default()).unwrap().state(), UNPINNED);
            assert_eq!(rig.gpu.alloc::<u8>(1).unwrap().state(), UNPINNED);
            assert_eq!(rig.sim().calls("register"), calls);

            first.close().unwrap();
            region(&required()).unwrap();
        },
    );
}

#[test]
fn a_buffer_that_must_not_be_split_is_one_registration_or_none() {
    let facts = |info: &mut DeviceInfo| {
        info.traits |= Traits::NO_SPLIT;
        (info.alignment, info.max_registration) = (page_size(), Some(2 * MIB));
    };
    stating(facts, |rig| {
        let region = |len, chunk| {
            rig.gpu
                .region(Backing::Memfd(len), &required().chunk(chunk))
        };
        let whole = region(MIB + 1, 4096).unwrap();
        assert_eq!(lengths(rig), [MIB + page_size()]);
        assert_eq!(whole.chunks().unwrap().len(), 1);
        refused(region(MIB, 0), ErrorKind::InvalidInput, &["chunk"]);
        refused(
            region(3 * MIB, MIB),
            ErrorKind::Unsupported,
            &["cannot split"],
        );

        // The pool turns to the vendor's allocator.
        let block = rig.gpu.alloc::<u8>(3 * MIB).unwrap();
        assert_eq!(
            (block.state(), lengths(rig).len()),
            (PinState::Registered, 1)
        );
    });
}

#[test]
fn an_impossible_alignment_keeps_a_device_from_opening() {
    let cases: [fn(&mut DeviceInfo); 3] = [
        |info| info.alignment = 48,
        |info| info.alignment = 4 * MIB,
        |info| (info.alignment, info.max_registration) = (UNIT, Some(UNIT - 1)),
    ];
    for facts in cases {
        setup().bare(Some(Vendor::Musa)).run(|| {
            add_driver(facts);
            refused(
                Accelerator::open("musa"),
                ErrorKind::Unavailable,
                &["alignment"],
            );
        });
    }
}

#[test]
fn a_software_device_is_chosen_only_by_name() {
    for (devices, chosen) in [("devices:1", "host:0"), ("devices:2", "musa:1")] {
        setup().sim(devices).bare(Some(Vendor::Musa)).run(|| {
            add_driver(|info| info.traits.set(Traits::SOFTWARE, info.name.ends_with('0')));
            assert_eq!(Accelerator::auto().unwrap().to_string(), chosen);
            let report = hostpin::doctor::examine(&Default::default()).unwrap();
            let driver = report.drivers.iter().find(|it| it.name == "musa").unwrap();
            assert_eq!(driver.reason.contains("software"), chosen == "host:0");
            assert_eq!(Accelerator::open("musa").unwrap().to_string(), "musa:0");
        });
    }
}

#[test]
fn memory_that_serves_one_device_is_staged_or_refused_on_another() {
    setup().sim("devices:2").on(Vendor::Supa, |first| {
        let (gpu, sim) = (
            Accelerator::open("supa:1").unwrap(),
            Sim::load(Vendor::Supa),
        );
        let (second, bytes) = (Rig { gpu, ..first }, pattern(2, MIB));
        let (stream, unstaged) = (gpu.stream().unwrap(), sim.get("pageable_copies"));

        let mut block = first.gpu.alloc::<u8>(MIB).unwrap();
        let start = block.as_mut_ptr();
        assert!(matches!(
            gpu.query(start).unwrap().state,
            PinState::Pageable(_)
        ));
        let download = stream.download(second.device_with(&bytes), block);
        let (_, block) = download.unwrap().wait().unwrap();
        let (block, device) = stream
            .upload(block, second.device(MIB))
            .unwrap()
            .wait()
            .unwrap();
        assert!(*block == *bytes && second.contents(&device) == bytes);
        assert_eq!(sim.get("pageable_copies"), unstaged);

        // SAFETY: the block is live, and the call fails.
        let again = unsafe { gpu.register_region(start, MIB, (), &PinOptions::default()) };
        refused(again, ErrorKind::Overlap, &["for supa:0 alone"]);
        let mapped = (first.gpu).alloc_unified::<u8>(1, MemoryKind::HostMapped, &required());
        let view = mapped.unwrap().device_view(&gpu);
        refused(view, ErrorKind::InvalidInput, &["supa:0", "supa:1"]);

        let own = gpu.alloc::<u8>(MIB).unwrap();
        assert_eq!(gpu.query(own.as_ptr()).unwrap().state, PinState::Registered);
    });
}
