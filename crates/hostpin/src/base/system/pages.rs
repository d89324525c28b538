//! Page sizes, and the huge pages on offer.

use std::path::Path;
use std::sync::OnceLock;

use super::{System, field};

const TRANSPARENT: &str = "sys/kernel/mm/transparent_hugepage";

/// When the kernel gives huge pages unasked. A mode is `None` if the kernel has no such thing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TransparentHugePages {
    /// For private memory: `always`, `madvise` or `never`.
    pub(crate) anonymous: Option<String>,
    /// For shared memory: `always`, `within_size`, `advise`, `never`, `deny` or `force`.
    pub(crate) shmem: Option<String>,
    /// Whether `PR_SET_THP_DISABLE` denies them to this process, even where it asks.
    pub(crate) disabled_for_process: bool,
}

/// The reserved pool of huge pages of the default size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ExplicitHugePages {
    /// The bytes in one page.
    pub(crate) size: u64,
    /// The pages in the pool.
    pub(crate) total: u64,
    /// The pages that are neither used nor promised to a mapping.
    pub(crate) free: u64,
}

impl System {
    pub(crate) fn transparent_huge_pages(&self) -> TransparentHugePages {
        let chosen = |file: String| {
            let modes = self.read(Path::new(TRANSPARENT).join(file))?;
            Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned())
        };
        // Since Linux 6.8 each size has a mode of its own, which may defer to the common one.
        let size = self.transparent_size().unwrap_or(0) / 1024;
        let mode = |file: &str| {
            let own = chosen(format!("hugepages-{size}kB/{file}"));
            own.filter(|mode| mode != "inherit")
                .or_else(|| chosen(file.into()))
        };
        let zero: libc::c_ulong = 0;
        // SAFETY: this request takes no pointer and changes nothing.
        let disabled = unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, zero, zero, zero, zero) };
        TransparentHugePages {
            anonymous: mode("enabled"),
            shmem: mode("shmem_enabled"),
            // 3 means disabled except where advised, and hostpin advises.
            disabled_for_process: disabled == 1,
        }
    }

    pub(crate) fn explicit_huge_pages(&self) -> Option<ExplicitHugePages> {
        let text = self.read("proc/meminfo")?;
        let promised = field(&text, "HugePages_Rsvd").unwrap_or(0);
        Some(ExplicitHugePages {
            size: field(&text, "Hugepagesize")?,
            total: field(&text, "HugePages_Total")?,
            free: field(&text, "HugePages_Free")?.saturating_sub(promised),
        })
    }

    /// How many explicit huge pages of `size` bytes are free, if the kernel has that size.
    pub(crate) fn free_huge_pages(&self, size: u64) -> Option<u64> {
        let folder = format!("sys/kernel/mm/hugepages/hugepages-{}kB", size / 1024);
        let count = |name| self.number(format!("{folder}/{name}_hugepages"));
        match self.explicit_huge_pages() {
            Some(pages) if pages.size == size => Some(pages.free),
            _ => Some(count("free")?.saturating_sub(count("resv").unwrap_or(0))),
        }
    }

    fn transparent_size(&self) -> Option<u64> {
        self.number(Path::new(TRANSPARENT).join("hpage_pmd_size"))
    }
}

/// The bytes in a base page.
pub(crate) fn page_size() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    // Not through rustix, whose own reading of the auxiliary vector crashes under valgrind.
    // SAFETY: `sysconf` takes no pointer.
    *SIZE.get_or_init(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize })
}

/// The bytes in a transparent huge page: a power of two, and a multiple of the base page.
pub(crate) fn huge_page_size() -> usize {
    static SIZE: OnceLock<usize> = OnceLock::new();
    *SIZE.get_or_init(|| {
        let stated = System::at(Path::new("/")).transparent_size();
        let stated = stated.and_then(|size| usize::try_from(size).ok());
        // Where `sys` is hidden: a huge page is what one page of 8-byte table entries maps.
        (stated.filter(|size| size.is_power_of_two() && *size >= page_size()))
            .unwrap_or_else(|| page_size() / 8 * page_size())
    })
}
