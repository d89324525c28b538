//! What others do, done here without hostpin. Their calls go to the same driver as ours.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use accelerator_api::plugin::OpenDevice;
use accelerator_api::{
    Capabilities, CopyOp, Direction, HostRange, MemoryHandle, RegisterFlags, StreamHandle, Token,
};
use hostpin::{Error, ErrorKind, Result};
use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(super) fn os_error(call: &str, why: impl Into<io::Error>) -> Error {
    let why = why.into();
    let kind = match why.raw_os_error() {
        // Populating reports a full file system as a bad address.
        Some(libc::ENOMEM | libc::ENOSPC | libc::EAGAIN | libc::EFAULT) => ErrorKind::OutOfMemory,
        Some(libc::EINVAL | libc::EPERM | libc::EACCES | libc::ENOENT) => ErrorKind::Unsupported,
        _ => ErrorKind::Os,
    };
    Error::new(kind, format!("{call}: {why}"))
}

fn huge_page_size() -> usize {
    let text = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    text.ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or(2 << 20)
}

/// Fresh pages, none of which has been touched.
pub(super) struct Pages {
    map: MmapMut,
    used: Range<usize>,
}

impl Pages {
    fn of(
        map: io::Result<MmapMut>,
        start: impl FnOnce(usize) -> usize,
        len: usize,
    ) -> Result<Self> {
        let map = map.map_err(|why| os_error("mmap", why))?;
        let start = start(map.as_ptr().addr());
        Ok(Self {
            map,
            used: start..start + len,
        })
    }

    /// What `malloc` and `posix_memalign` give for a large block.
    pub(super) fn plain(len: usize) -> Result<Self> {
        Self::of(MmapMut::map_anon(len), |_| 0, len)
    }

    /// Aligned to a huge page, and advised to use them.
    pub(super) fn huge(len: usize) -> Result<Self> {
        let huge = huge_page_size();
        let padding = |address: usize| address.next_multiple_of(huge) - address;
        Self::of(MmapMut::map_anon(len + huge), padding, len).map(Self::advised)
    }

    /// From the kernel's reserve of explicit huge pages.
    pub(super) fn reserved(len: usize) -> Result<Self> {
        let whole = len.next_multiple_of(huge_page_size());
        Self::of(
            MmapOptions::new().len(whole).huge(None).map_anon(),
            |_| 0,
            len,
        )
    }

    /// Shared memory that has no name, and so no other user.
    pub(super) fn shared(file: File, len: usize) -> Result<Self> {
        file.set_len(len as u64)
            .map_err(|why| os_error("ftruncate", why))?;
        // SAFETY: nothing else can reach the file.
        Self::of(unsafe { MmapMut::map_mut(&file) }, |_| 0, len)
    }

    pub(super) fn advised(self) -> Self {
        // A kernel without huge pages refuses, and then the floor is simply higher.
        let _ = self
            .map
            .advise_range(Advice::HugePage, self.used.start, self.used.len());
        self
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }

    pub(super) fn range(&mut self) -> Result<HostRange> {
        let bytes = self.bytes();
        host_range(bytes.as_mut_ptr(), bytes.len())
    }

    /// Writes to every page, as PyTorch does: in equal slices, on `threads` threads.
    pub(super) fn touched(mut self, threads: usize) -> Self {
        let page = rustix::param::page_size();
        let slice = self.used.len().div_ceil(threads).next_multiple_of(page);
        on_cores(self.bytes().chunks_mut(slice).collect(), |slice| {
            slice.chunks_mut(page).for_each(|page| page[0] = 1);
        });
        self
    }

    /// `MADV_POPULATE_WRITE` on `threads` threads, which take huge pages in turn so that none waits
    /// for a slower one at the end. A kernel without it has no faster way than to touch each page.
    pub(super) fn populated(self, threads: usize) -> Result<Self> {
        let (piece, end) = (2 * huge_page_size(), self.used.end);
        let next = AtomicUsize::new(self.used.start);
        let populate = |()| {
            let starts = std::iter::repeat_with(|| next.fetch_add(piece, Ordering::Relaxed));
            (starts.take_while(|&start| start < end)).try_for_each(|start| {
                (self.map).advise_range(Advice::PopulateWrite, start, piece.min(end - start))
            })
        };
        let results = on_cores(vec![(); threads], populate);
        match results.into_iter().collect::<io::Result<()>>() {
            Ok(()) => Ok(self),
            Err(why) if why.raw_os_error() == Some(libc::EINVAL) => Ok(self.touched(threads)),
            Err(why) => Err(os_error("MADV_POPULATE_WRITE", why)),
        }
    }

    /// `mlock`, of which no driver learns.
    pub(super) fn locked(self) -> Result<Self> {
        self.map.lock().map_err(|why| os_error("mlock", why))?;
        Ok(self)
    }

    /// The driver's pin call.
    pub(super) fn pinned(mut self, device: &OpenDevice) -> Result<Pinned<'_>> {
        let (range, info) = (self.range()?, device.info());
        let fits = info.max_registration.is_none_or(|max| range.len() <= max)
            && (range.start() | range.len()).is_multiple_of(info.alignment);
        if !fits || !info.capabilities.contains(Capabilities::REGISTER) {
            let message = "the driver cannot register that range in one call";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the range is whole pages that nothing else has registered, and the result keeps
        // them mapped until it has unregistered them.
        let token = unsafe { device.register_host_memory(range, RegisterFlags::empty()) }?;
        Ok(Pinned {
            device,
            range,
            token,
            pages: Some(self),
        })
    }
}

/// Runs `work` on each item at once. Each thread first moves to a core of its own: a kernel may
/// leave new threads on their parent's for longer than the work takes, which would flatter hostpin.
fn on_cores<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let all_moved = Barrier::new(items.len());
    let run = |item, core: Option<usize>| {
        let mut own = CpuSet::new();
        core.into_iter().for_each(|core| own.set(core));
        // With more threads than cores the set is empty, and is refused.
        let _ = sched_setaffinity(None, &own);
        all_moved.wait();
        let _ = sched_setaffinity(None, &allowed);
        work(item)
    };
    std::thread::scope(|scope| {
        let start = |item| {
            let (run, core) = (&run, cores.next());
            scope.spawn(move || run(item, core))
        };
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn host_range(start: *const u8, len: usize) -> Result<HostRange> {
    HostRange::new(start, len)
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "there are no bytes"))
}

/// Memory that the driver has pinned.
pub(super) struct Pinned<'a> {
    device: &'a OpenDevice,
    pub(super) range: HostRange,
    token: Token,
    /// `None` if the vendor allocated it.
    pages: Option<Pages>,
}

impl<'a> Pinned<'a> {
    /// The vendor's own pinned allocation.
    pub(super) fn allocate(device: &'a OpenDevice, len: usize) -> Result<Self> {
        let (start, token) = device.alloc_host(len, RegisterFlags::empty())?;
        let range = host_range(start.as_ptr(), len)?;
        // SAFETY: the allocation is this long, and nothing else has seen it.
        unsafe { start.write_bytes(1, len) };
        Ok(Self {
            device,
            range,
            token,
            pages: None,
        })
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: these are the driver's own range and token, and every copy was waited for.
        let released = unsafe {
            match self.pages {
                Some(_) => self.device.unregister_host_memory(self.range, self.token),
                None => self.device.free_host(self.range, self.token),
            }
        };
        if let Err(why) = released {
            log::warn!("{} stays pinned: {why}", self.range);
            std::mem::forget(self.pages.take());
        }
    }
}

/// The host's end of a plain copy.
pub(super) enum Host<'a> {
    Unregistered(Pages),
    Pinned(Pinned<'a>),
}

/// Copies between one host buffer and device memory of its own, with the driver's plain calls.
pub(super) struct Copier<'a> {
    device: &'a OpenDevice,
    stream: StreamHandle,
    memory: MemoryHandle,
    op: CopyOp,
    host: Option<Host<'a>>,
}

impl<'a> Copier<'a> {
    pub(super) fn new(device: &'a OpenDevice, mut host: Host<'a>) -> Result<Self> {
        if !device.info().capabilities.contains(Capabilities::COPIES) {
            return Err(accelerator_api::Error::unsupported("copy").into());
        }
        let (range, token) = match &mut host {
            Host::Unregistered(pages) => (pages.range()?, Token::NONE),
            Host::Pinned(pinned) => (pinned.range, pinned.token),
        };
        let memory = device.alloc_device(range.len())?;
        let stream = device.create_stream().inspect_err(|_| {
            // SAFETY: nothing has used the allocation.
            let _ = unsafe { device.free_device(memory) };
        })?;
        let op = CopyOp::new(range, token, memory, 0);
        Ok(Self {
            device,
            stream,
            memory,
            op,
            host: Some(host),
        })
    }

    /// Copies the whole buffer, and waits.
    pub(super) fn copy(&mut self, direction: Direction) -> Result<()> {
        // SAFETY: both ends and the stream are this value's alone, and outlive the copy.
        unsafe {
            self.device.copy(self.stream, direction, &self.op)?;
            Ok(self.device.synchronize_stream(self.stream)?)
        }
    }
}

impl Drop for Copier<'_> {
    fn drop(&mut self) {
        // SAFETY: the stream and the memory are ours, and go only once no copy is left.
        let released = unsafe {
            (self.device.synchronize_stream(self.stream))
                .and_then(|()| self.device.destroy_stream(self.stream))
                .and_then(|()| self.device.free_device(self.memory))
        };
        if let Err(why) = released {
            log::warn!("a benchmark's buffers are lost: {why}");
            std::mem::forget(self.host.take());
        }
    }
}
