//! The cases on which vendors disagree. None resets or faults a device, allocates managed memory,
//! or needs over 16 MiB at once.

mod forking;
mod pinning;
mod process;
mod streams;
mod waiting;

use accelerator_api::Result;
use accelerator_runtime::{Vendor, call};
use rustix::mm::ProtFlags;
use rustix::param::page_size;

use crate::answer::Answer;
use crate::rig::{Rig, Span, WRITABLE};

/// Each variant's comment is its line in the report. The most telling come first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Case {
    /// Register private memory, fork, rewrite it, upload it and compare
    ForkRewrite,
    /// Register shared memory, fork, rewrite it, upload it and compare
    ForkRewriteShared,
    /// Read registered memory in a forked child
    ForkRead,
    /// Ask the kernel which pages are resident, to populate them, and to wipe them on a fork
    Kernel,
    /// Send ten batches of 1,024 copies without waiting, and compare
    Batch,
    /// Register a range that overlaps a registration
    Overlap,
    /// Register the same range twice, then unregister it twice
    Repeat,
    /// Register two disjoint ranges in one page
    SharedPage,
    /// Register a range that starts and ends inside pages
    Unaligned,
    /// Register no bytes
    ZeroSize,
    /// Register inaccessible pages, which cannot be pinned
    Unpinnable,
    /// Register read-only pages without a flag
    ReadOnly,
    /// Register read-only pages with CUDA's flag
    ReadOnlyFlag,
    /// Register a writable shared mapping of a file in the temporary folder
    File,
    /// Register a writable shared mapping of a memfd
    Memfd,
    /// Register a writable private mapping of a file
    PrivateFile,
    /// See how the kernel counts registered memory
    Accounting,
    /// Register 4 MiB while RLIMIT_MEMLOCK is 64 KiB
    Memlock,
    /// Ask for the device's address of registered memory
    DevicePointer,
    /// Ask about an address that the library does not know
    QueryUnknown,
    /// Unregister an address inside a registration
    UnregisterInterior,
    /// Unregister an address that the library does not know
    UnregisterUnknown,
    /// Unregister the vendor's own pinned allocation
    UnregisterAllocation,
    /// Copy across two adjacent registrations
    CopyAcross,
    /// Copy a range that runs past the end of a registration
    CopyPastEnd,
    /// Copy a range that starts before a registration
    CopyBeforeStart,
    /// Register while a stream copies other memory
    RegisterWaits,
    /// Unregister while a stream copies other memory
    UnregisterWaits,
    /// Free pinned memory while a stream copies other memory
    FreeHostWaits,
    /// Free device memory while a stream copies other memory
    FreeDeviceWaits,
    /// Destroy a stream while it copies
    DestroyStreamWaits,
    /// Wait for an event that has the blocking flag
    EventWait,
    /// Wait for a stream
    StreamWait,
    /// Query an event while another thread waits for it
    QueryWhileWaiting,
    /// Register during another thread's graph capture
    CaptureRegister,
    /// Unregister during another thread's graph capture
    CaptureUnregister,
    /// Register and unregister in relaxed mode during another thread's graph capture
    CaptureRelaxed,
    /// Query an earlier event of a stream that is being captured, in relaxed mode
    CaptureEarlierEvent,
    /// Ask about an earlier event of a stream that is being captured, in the driver's way
    CaptureDriverQuery,
    /// Ask whether the default stream is being captured, while a blocking one is
    CaptureDefaultStream,
    /// Select a device, and do nothing on it
    SelectDevice,
    /// Read the last error after a failure and then a success
    LastError,
    /// Register in a child forked after the library started
    Fork,
    /// Unregister after the library's exit hooks
    Exit,
}

impl Case {
    /// An error means that the case could not be set up. The device is current.
    pub fn observe<V: Vendor>(self, rig: &'static Rig<V>) -> Result<Answer> {
        let (page, vendor) = (page_size(), &rig.vendor);
        let memory = Span::anonymous(4 * page, WRITABLE)?;
        let pages = |first, count| memory.part(first * page, count * page);
        let register = |span| Answer::of(rig.register(span));
        let unregister = |span| Answer::of(rig.unregister(span));
        let after = |spans: &[Span]| spans.iter().try_for_each(|&span| rig.register(span));
        let copy_after = |spans: &[Span]| after(spans).and_then(|()| streams::copy(rig, memory));
        match self {
            Self::ForkRewrite => forking::rewrite(rig, Span::anonymous(forking::LEN, WRITABLE)?),
            Self::ForkRewriteShared => forking::rewrite(rig, pinning::memfd(forking::LEN)?),
            Self::ForkRead => forking::read_in_child(rig, memory),
            Self::Kernel => pinning::kernel(),
            Self::Batch => streams::batch(rig),
            Self::Overlap => after(&[pages(0, 2)]).map(|()| register(pages(1, 2))),
            Self::Repeat => pinning::repeat(rig, memory),
            Self::SharedPage => {
                after(&[memory.part(0, 256)]).map(|()| register(memory.part(512, 256)))
            }
            Self::Unaligned => Ok(register(memory.part(3, page + 2))),
            Self::ZeroSize => Ok(register(pages(0, 0))),
            Self::Unpinnable => Span::anonymous(page, ProtFlags::empty()).map(register),
            Self::ReadOnly => Span::anonymous(page, ProtFlags::READ).map(register),
            Self::ReadOnlyFlag => pinning::read_only_flag(rig),
            Self::File => pinning::file().map(register),
            Self::Memfd => pinning::memfd(page).map(register),
            Self::PrivateFile => pinning::private_file(rig),
            Self::Accounting => pinning::accounting(rig),
            Self::Memlock => pinning::beyond_memlock().map(register),
            Self::DevicePointer => pinning::device_pointer(rig, memory),
            Self::QueryUnknown => Ok(match vendor.is_registered(memory.start().addr()) {
                Ok(pinned) => Answer::new(if pinned { "pinned" } else { "not pinned" }, ""),
                Err(why) => Answer::of(Err(why)),
            }),
            Self::UnregisterInterior => after(&[memory]).map(|()| unregister(pages(1, 1))),
            Self::UnregisterUnknown => Ok(unregister(memory)),
            Self::UnregisterAllocation => rig.alloc_host(page).map(unregister),
            Self::CopyAcross => copy_after(&[pages(0, 2), pages(2, 2)]),
            Self::CopyPastEnd => copy_after(&[pages(0, 2)]),
            Self::CopyBeforeStart => copy_after(&[pages(2, 2)]),
            Self::RegisterWaits => streams::waits(
                rig,
                || Span::anonymous(page, WRITABLE),
                |span| rig.register(span),
            ),
            Self::UnregisterWaits => {
                streams::waits(rig, || rig.registered(page), |span| rig.unregister(span))
            }
            Self::FreeHostWaits => streams::waits(
                rig,
                || rig.alloc_host(page),
                |span| {
                    // SAFETY: the allocation was made for this, and nothing uses it.
                    unsafe { call!(vendor, vendor.calls().free_host, span.start()) }
                },
            ),
            Self::FreeDeviceWaits => streams::waits(
                rig,
                || rig.alloc_device(page),
                |address| {
                    // SAFETY: the allocation was made for this, and nothing uses it.
                    unsafe { call!(vendor, vendor.calls().free_device, address) }
                },
            ),
            Self::DestroyStreamWaits => waiting::destroy_stream(rig),
            Self::EventWait => waiting::for_event(rig),
            Self::StreamWait => waiting::for_stream(rig),
            Self::QueryWhileWaiting => waiting::query_meanwhile(rig),
            Self::CaptureRegister => streams::in_capture(rig, || rig.register(memory)),
            Self::CaptureUnregister => {
                after(&[memory]).and_then(|()| streams::in_capture(rig, || rig.unregister(memory)))
            }
            Self::CaptureRelaxed => streams::in_capture(rig, || {
                streams::relax(rig)?;
                rig.register(memory).and_then(|()| rig.unregister(memory))
            }),
            Self::CaptureEarlierEvent => streams::earlier_event(rig, |event| {
                // SAFETY: the event is live.
                unsafe { call!(vendor, vendor.calls().query_event, event) }
            }),
            Self::CaptureDriverQuery => streams::earlier_event(rig, |event| {
                // SAFETY: the event is live, and has been recorded.
                unsafe { vendor.query_event(event) }.map(drop)
            }),
            Self::CaptureDefaultStream => streams::default_stream(rig),
            Self::SelectDevice => process::select_device(rig),
            Self::LastError => process::last_error(rig, memory),
            Self::Fork => forking::register_in_child(rig, memory),
            Self::Exit => process::exit(rig, memory),
        }
    }
}
