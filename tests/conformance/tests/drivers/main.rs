//! The vendors' drivers on the simulators, through the plugin ABI; and the simulators'
//! own rules, which every other test leans on.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each call is on a buffer or handle that the test has just made"
)]

mod ascend;
mod errors;
mod level_zero;
mod loading;
mod manners;
mod memory;
mod simulators;
mod streams;
mod tables;

use std::ptr;

use accelerator_api::plugin::OpenDevice;
use accelerator_api::{
    CopyOp, Direction, HostRange, MemoryHandle, RegisterFlags, StreamHandle, Token,
};
use hostpin_conformance::load;
use hostpin_testkit::{Isolated, Sim, Vendor};

const LEN: usize = 1 << 16;
const CUDA_AND_ROCM: [Vendor; 2] = [Vendor::Cuda, Vendor::Rocm];
const WITH_CAPTURE: [Vendor; 3] = [Vendor::Cuda, Vendor::Rocm, Vendor::Supa];

/// Runs `body` on each vendor's simulator, in a process of its own.
fn on_each(vendors: &[Vendor], settings: &str, body: impl Fn(Sim)) {
    for &vendor in vendors {
        Isolated::new()
            .simulator(vendor)
            .sim_settings(settings)
            .run(|| body(Sim::load(vendor)));
    }
}

fn open(sim: Sim, ordinal: u32) -> OpenDevice {
    load(sim.vendor()).unwrap().open(ordinal).unwrap()
}

fn map(access: i32, flags: i32, file: i32) -> HostRange {
    let start = unsafe { libc::mmap(ptr::null_mut(), LEN, access, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    HostRange::new(start.cast(), LEN).unwrap()
}

/// Untouched pages, which stay mapped until the process ends.
fn pages() -> HostRange {
    map(
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        -1,
    )
}

fn part(range: HostRange, offset: usize, len: usize) -> HostRange {
    HostRange::new(range.as_ptr().wrapping_add(offset), len).unwrap()
}

fn pattern() -> Vec<u8> {
    (0..LEN).map(|i| (i % 251) as u8 + 1).collect()
}

fn read(range: HostRange) -> Vec<u8> {
    unsafe { std::slice::from_raw_parts(range.as_ptr(), range.len()) }.to_vec()
}

fn write(range: HostRange, bytes: &[u8]) {
    unsafe { std::slice::from_raw_parts_mut(range.as_ptr(), range.len()) }.copy_from_slice(bytes);
}

fn register(device: &OpenDevice, range: HostRange) -> accelerator_api::Result<()> {
    unsafe { device.register_host_memory(range, RegisterFlags::empty()) }.map(drop)
}

fn unregister(device: &OpenDevice, range: HostRange) -> accelerator_api::Result<()> {
    unsafe { device.unregister_host_memory(range, Token::NONE) }
}

/// A device with a stream, device memory, a registered `source` that holds the pattern, and a
/// registered `target` of zeros.
struct Bench {
    device: OpenDevice,
    stream: StreamHandle,
    memory: MemoryHandle,
    source: HostRange,
    target: HostRange,
}

impl Bench {
    fn new(device: OpenDevice) -> Self {
        let (source, target) = (pages(), pages());
        write(source, &pattern());
        register(&device, source).unwrap();
        register(&device, target).unwrap();
        let (stream, memory) = (
            device.create_stream().unwrap(),
            device.alloc_device(LEN).unwrap(),
        );
        Self {
            device,
            stream,
            memory,
            source,
            target,
        }
    }

    fn op(&self, host: HostRange, offset: usize) -> CopyOp {
        CopyOp::new(host, Token::NONE, self.memory, offset as u64)
    }

    fn upload(&self, stream: StreamHandle) {
        unsafe {
            self.device
                .copy(stream, Direction::Upload, &self.op(self.source, 0))
        }
        .unwrap();
    }

    fn download(&self, stream: StreamHandle) {
        unsafe {
            self.device
                .copy(stream, Direction::Download, &self.op(self.target, 0))
        }
        .unwrap();
    }

    fn round_trip(&self) {
        self.upload(self.stream);
        self.download(self.stream);
        unsafe { self.device.synchronize_stream(self.stream) }.unwrap();
        assert_eq!(read(self.target), pattern());
    }

    fn finish(self, sim: Sim) {
        unregister(&self.device, self.source).unwrap();
        unregister(&self.device, self.target).unwrap();
        unsafe { self.device.free_device(self.memory) }.unwrap();
        unsafe { self.device.destroy_stream(self.stream) }.unwrap();
        sim.assert_clean();
    }
}
