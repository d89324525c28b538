//! The advice that a fresh mapping is given before any of its pages is touched.

use std::io;
use std::sync::atomic::AtomicBool;

use super::mapping::{Mapping, advise};
use crate::base::system::huge_page_size;
use crate::base::warn_once;

/// Where the kernel is asked to put a mapping's pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Nodes {
    Any,
    Prefer(u32),
    Interleave(Vec<u32>),
}

/// What a forked child gets of a mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnFork {
    Copy,
    Wipe,
    Share,
}

/// How a fresh mapping is prepared.
#[derive(Debug, Clone)]
pub(crate) struct Placement {
    /// Whether to ask for transparent huge pages. It is `None` where the question does not arise.
    pub(crate) huge_pages: Option<bool>,
    pub(crate) nodes: Nodes,
    pub(crate) on_fork: OnFork,
    pub(crate) dont_dump: bool,
}

impl Mapping {
    /// Applies `placement`, and returns a note for each wish that the kernel refused. The first
    /// refusal of each kind is also logged, since a pool has nobody to show notes to.
    pub(crate) fn place(&self, placement: &Placement) -> Vec<String> {
        static WARNED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; 4];
        // SAFETY: no advice here changes the contents, except to zeros in a child, which are valid.
        let advise = |advice| unsafe { advise(self.range(), advice) };
        let advise_if = |wanted, advice| if wanted { advise(advice) } else { Ok(()) };
        let huge_pages = (placement.huge_pages).filter(|_| self.range().len() >= huge_page_size());
        // Only a kernel that has no huge pages refuses to leave them out.
        let _ = advise_if(huge_pages == Some(false), libc::MADV_NOHUGEPAGE);
        let outcomes = [
            (
                "no transparent huge pages: madvise",
                advise_if(huge_pages == Some(true), libc::MADV_HUGEPAGE),
            ),
            (
                "not wiped on fork: madvise",
                advise_if(placement.on_fork == OnFork::Wipe, libc::MADV_WIPEONFORK),
            ),
            (
                "not left out of core dumps: madvise",
                advise_if(placement.dont_dump, libc::MADV_DONTDUMP),
            ),
            (
                "NUMA placement was refused, so memory lands on any node: mbind",
                self.bind(&placement.nodes),
            ),
        ];
        let notes = (outcomes.into_iter().zip(&WARNED)).filter_map(|((what, outcome), warned)| {
            let why = outcome.err()?;
            let note = format!("{what}: {why}");
            warn_once(warned, &note);
            Some(note)
        });
        notes.collect()
    }

    /// One node is preferred rather than demanded: a full node must not summon the OOM killer.
    fn bind(&self, nodes: &Nodes) -> io::Result<()> {
        let (mode, nodes) = match nodes {
            Nodes::Any => return Ok(()),
            Nodes::Prefer(node) => (libc::MPOL_PREFERRED, std::slice::from_ref(node)),
            Nodes::Interleave(nodes) => (libc::MPOL_INTERLEAVE, &nodes[..]),
        };
        let mut mask = [0_u64; 16];
        for &node in nodes {
            let word = mask.get_mut(node as usize / 64);
            *word.ok_or(io::Error::from_raw_os_error(libc::EINVAL))? |= 1 << (node % 64);
        }
        let (start, len, bits) = (
            self.range().as_ptr(),
            self.range().len(),
            mask.len() * 64 + 1,
        );
        // SAFETY: the kernel reads one bit fewer than `bits`, which the mask holds.
        match unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                libc::c_long::from(mode),
                mask.as_ptr(),
                bits,
                0_usize,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
