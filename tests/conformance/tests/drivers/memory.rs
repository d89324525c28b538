//! Registering, pinned and managed allocations, and what reaches the vendor.

use accelerator_api::{Advice, Capabilities, CopyOp, Direction, ErrorKind, HostRange, Location};
use accelerator_api::{MemoryHandle, RegisterFlags, Token};
use hostpin_testkit::{Registration, Vendor, page_size, vm_locked};

use crate::{Bench, CUDA_AND_ROCM, LEN, WITH_CAPTURE, map, on_each, open, pages, part, pattern};
use crate::{read, register, unregister, write};

#[test]
fn the_vendor_gets_the_exact_range_and_its_own_flags() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let (device, range) = (open(sim, 0), part(pages(), 3, 5000));
        let known = CUDA_AND_ROCM.contains(&sim.vendor());
        let both = RegisterFlags::PORTABLE | RegisterFlags::MAPPED;
        let cases = [
            (RegisterFlags::empty(), 0),
            (RegisterFlags::PORTABLE, 1),
            (RegisterFlags::MAPPED, 2),
            (both, 3),
        ];
        for (wanted, flags) in cases {
            let flags = if known { flags } else { 0 };
            device.register_host_memory(range, wanted).unwrap();
            let expected = Registration {
                address: range.start(),
                len: 5000,
                flags,
                device: 0,
            };
            assert_eq!(sim.registrations(), [expected]);
            unregister(&device, range).unwrap();

            let (start, token) = device.alloc_host(LEN, wanted).unwrap();
            assert_eq!(
                sim.list("host_allocations"),
                [format!("{} {LEN} {flags} 0", start.addr())]
            );
            device
                .free_host(HostRange::new(start.as_ptr(), LEN).unwrap(), token)
                .unwrap();
        }
        assert_eq!(
            unregister(&device, range).unwrap_err().kind(),
            ErrorKind::NotRegistered
        );
        sim.assert_clean();
    });
}

#[test]
fn only_pinned_host_bytes_are_called_registered() {
    let check = |sim| unsafe {
        let (device, range) = (open(sim, 0), part(pages(), 100, 50));
        register(&device, range).unwrap();
        let pinned = device
            .alloc_host(1, RegisterFlags::empty())
            .unwrap()
            .0
            .addr()
            .get();
        let managed = device.alloc_managed(1).unwrap().addr().get();
        let on_device = device.alloc_device(1).unwrap().0 as usize;
        for address in [range.start(), range.end() - 1, pinned] {
            assert_eq!(device.is_registered(address), Ok(true));
        }
        for address in [range.start() - 1, range.end(), managed, on_device] {
            assert_eq!(device.is_registered(address), Ok(false));
        }
        device.unregister_host_memory(range, Token::NONE).unwrap();
    };
    on_each(&CUDA_AND_ROCM, "", check);
    on_each(&[Vendor::Rocm], "version:50221153", check);
}

#[test]
fn a_device_pointer_is_asked_for_and_serves_as_device_memory() {
    on_each(&WITH_CAPTURE, "attribute:same_address=0", |sim| unsafe {
        let (bench, mapped) = (Bench::new(open(sim, 0)), pages());
        let token = bench
            .device
            .register_host_memory(mapped, RegisterFlags::MAPPED)
            .unwrap();
        let address = bench
            .device
            .device_pointer(part(mapped, 4096, 10), token)
            .unwrap();
        assert_ne!(address, mapped.start() as u64 + 4096);
        let op = CopyOp::new(
            part(bench.source, 0, 10),
            Token::NONE,
            MemoryHandle(address),
            0,
        );
        bench
            .device
            .copy(bench.stream, Direction::Upload, &op)
            .unwrap();
        sim.drain();
        assert_eq!(read(part(mapped, 4096, 10)), pattern()[..10]);
        unregister(&bench.device, mapped).unwrap();
        bench.finish(sim);
    });
}

#[test]
fn cuda_registers_read_only_memory_with_the_flag_only_where_it_is_known() {
    let host_page_tables = "attribute:read_only_register=0,attribute:host_page_tables=1";
    for (settings, flags) in [("", 8), (host_page_tables, 0)] {
        on_each(&[Vendor::Cuda], settings, |sim| {
            let device = open(sim, 0);
            let range = map(libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
            assert!(device.info().capabilities.contains(Capabilities::READ_ONLY));
            unsafe { device.register_host_memory(range, RegisterFlags::READ_ONLY) }.unwrap();
            assert_eq!(sim.registrations()[0].flags, flags);
            unregister(&device, range).unwrap();
        });
    }
}

#[test]
fn asking_for_much_managed_memory_is_a_violation_unless_it_is_allowed() {
    on_each(&CUDA_AND_ROCM, "", |sim| {
        let device = open(sim, 0);
        let violations = |len| {
            let _ = device.alloc_managed(len);
            sim.take_violations().len()
        };
        assert_eq!([1 << 60, 64 << 20, 1].map(violations), [1, 0, 1]);
        sim.set("managed_cap:1GiB,report_leaks:0");
        assert_eq!(violations(128 << 20), 0);
    });
}

#[test]
fn pages_that_cuda_would_leave_unlocked_are_locked_while_they_are_registered() {
    for (walks_page_tables, locked) in [(0, 0), (1, LEN - page_size())] {
        let settings = format!("attribute:host_page_tables={walks_page_tables}");
        on_each(&[Vendor::Cuda], &settings, |sim| {
            // The first page is shared with a neighbour, whose lock must not be ours to undo.
            let (device, range) = (open(sim, 0), part(pages(), 1, LEN - 1));
            let before = vm_locked();
            register(&device, range).unwrap();
            assert_eq!(vm_locked(), before + locked);
            unregister(&device, range).unwrap();
            assert_eq!(vm_locked(), before);
        });
    }
}

#[test]
fn managed_memory_takes_copies_advice_and_prefetches() {
    on_each(&CUDA_AND_ROCM, "devices:2", |sim| unsafe {
        let bench = Bench::new(open(sim, 1));
        let (device, start) = (&bench.device, bench.device.alloc_managed(LEN).unwrap());
        let (range, at) = (
            HostRange::new(start.as_ptr(), LEN).unwrap(),
            start.addr().get(),
        );
        assert_eq!(sim.list("managed_allocations"), [format!("{at} {LEN} 1 1")]);
        write(range, &pattern());
        let op = CopyOp::new(bench.target, Token::NONE, MemoryHandle(at as u64), 0);
        device.copy(bench.stream, Direction::Download, &op).unwrap();
        sim.drain();
        assert_eq!(read(bench.target), pattern());

        let advice = [
            Advice::SetReadMostly,
            Advice::UnsetReadMostly,
            Advice::SetPreferredLocation,
            Advice::UnsetPreferredLocation,
            Advice::SetAccessedBy,
            Advice::UnsetAccessedBy,
        ];
        let mut expected = Vec::new();
        for (location, target) in [(Location::Host, -1), (Location::Device, 1)] {
            for (advice, number) in advice.into_iter().zip(1..) {
                device.advise(range, advice, location).unwrap();
                expected.push(format!("advise {at} {LEN} {number} {target}"));
            }
            device.prefetch(bench.stream, range, location).unwrap();
            expected.push(format!("prefetch {at} {LEN} {target}"));
        }
        assert_eq!(sim.list("advice"), expected);
        sim.drain();
        device.free_managed(range).unwrap();
        bench.finish(sim);
    });
}
