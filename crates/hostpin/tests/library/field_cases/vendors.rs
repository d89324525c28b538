//! What the vendors' sources say of their libraries, and hostpin has to allow for.

use std::fs;
use std::thread;

use hostpin::{Backing, Fence, Part};
use hostpin_testkit::{Vendor, wait_until};

use crate::rig::{KIB, MIB, Rig, pattern, required, setup};

/// Uploads every other byte of a registered vector, as `count` parts.
fn upload_scattered(rig: Rig, count: usize) {
    let data = pattern(1, 2 * count);
    let host = rig.gpu.register_with(data.clone(), &required()).unwrap();
    let parts: Vec<_> = (0..count).map(|at| Part::new(2 * at, at, 1)).collect();
    let stream = rig.gpu.stream().unwrap();
    let copy = stream.upload_parts(host, rig.device(count), &parts);
    let (_, device) = copy.unwrap().wait().unwrap();
    assert!(rig.contents(&device).iter().eq(data.iter().step_by(2)));
}

#[test]
fn a_long_batch_is_split_and_batches_can_be_switched_off() {
    for (settings, expected) in [
        ("", (3, 1024)),
        ("max_batch:1000", (3, 1000)),
        ("max_batch:1", (0, 0)),
        ("max_batch:0", (0, 0)),
    ] {
        setup().conf(settings).on(Vendor::Cuda, |rig| {
            upload_scattered(rig, 2500);
            let sim = rig.sim();
            assert_eq!(
                (sim.calls("copy_batch"), sim.get("largest_batch")),
                expected
            );
        });
    }
}

#[test]
fn where_registered_memory_has_another_address_kernels_can_still_use_a_pooled_buffers() {
    let wsl = setup().sim("attribute:same_address=0");
    wsl.on(Vendor::Cuda, |rig| {
        upload_scattered(rig, 100);
        let mut buffer = rig.gpu.alloc::<u8>(KIB).unwrap();
        buffer.copy_from_slice(&pattern(1, KIB));
        assert!(rig.sim().read_device(buffer.as_ptr().addr(), KIB) == *buffer);
    });
}

#[test]
fn waiting_for_a_stream_does_not_spin() {
    setup().on_each(&[Vendor::Cuda, Vendor::Rocm], |rig| {
        let (sim, stream) = (rig.sim(), rig.gpu.stream().unwrap());
        sim.hold_all();
        let copy = stream.upload(rig.region(MIB), rig.device(MIB)).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| stream.synchronize().unwrap());
            rig.wait_for_a_waiter(|| false);
            assert!(!waiter.is_finished());
            sim.release_all();
        });
        assert!(copy.is_done().unwrap());
        assert_eq!(sim.get("spinning_waits"), 0);
    });
}

#[test]
fn a_fence_in_the_default_stream_passes_after_a_blocking_streams_capture() {
    setup().on_each(&[Vendor::Cuda, Vendor::Rocm], |rig| {
        let (sim, captured) = (rig.sim(), rig.sim().create_blocking_stream());
        for handle in [0, 1] {
            // SAFETY: the default stream is always live.
            let stream = unsafe { rig.gpu.borrow_stream(handle) }.unwrap();
            sim.hold(0);
            let copy = stream.upload(rig.region(MIB), rig.device(MIB)).unwrap();
            sim.begin_capture(captured);
            let fence = thread::scope(|scope| scope.spawn(|| stream.fence()).join().unwrap());
            assert!(!fence.has_passed());
            assert!(sim.end_capture(captured).is_some());
            assert!(!fence.has_passed(), "the copy is still queued");
            sim.release(0);
            copy.wait().unwrap();
            sim.drain();
            wait_until("the fence to pass", || fence.has_passed());
        }
    });
}

#[test]
fn a_writable_file_takes_a_download_whether_or_not_the_vendor_pins_it() {
    for refuses in [0, 1] {
        let machine = setup().sim(&format!("refuse_files:{refuses}"));
        machine.on(Vendor::Cuda, |rig| {
            let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            file.as_file().set_len(MIB as u64).unwrap();
            let (path, writable) = (file.path().into(), true);
            let region = (rig.gpu).region(Backing::File { path, writable }, &Default::default());
            let (region, device) = (region.unwrap(), rig.device_with(&pattern(1, MIB)));
            assert!(refuses == 1 || region.state() == rig.pinned());
            let copy = rig.gpu.stream().unwrap().download(device, region).unwrap();
            copy.wait().unwrap().1.close().unwrap();
            assert!(fs::read(file.path()).unwrap() == pattern(1, MIB));
        });
    }
}
