//! A job's pages: finding room for them, faulting them in, and registering them as they arrive.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;

use accelerator_api::Traits;

use super::{Job, Source};
use crate::base::os::mapping::advise;
use crate::base::os::placement::OnFork;
use crate::base::os::populate::{Fill, Populating, populate, start_helpers};
use crate::base::os::{self, inspect};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Error, ErrorKind, Result, interrupt, process};
use crate::pin::Progress;
use crate::pin::headroom::Headroom;
use crate::pin::registry::plan::{Piece, Plan};

impl<'a> Job<'a> {
    /// Runs `lead` while the missing pages are faulted in. It gets `None` if there are none.
    pub(super) fn bring_in(
        &self,
        lead: impl FnOnce(Option<&Populating<'_>>) -> Result<()>,
    ) -> Result<()> {
        match self.promise()? {
            Some(headroom) => self.fault_in(&headroom, |pages| lead(Some(pages))),
            None => lead(None),
        }
    }

    fn fill(&self) -> Fill<'a> {
        match self.source {
            Source::Fresh(OnFork::Share) => Fill::FreshShared,
            Source::Fresh(_) | Source::Reserved(_) => Fill::Fresh,
            Source::Shared { fill, .. } => fill,
            Source::Existing(nature) if nature.writable && !nature.file => Fill::Private,
            // A vendor would make the copies under its lock, with no check that they fit.
            _ if self.is_in_private_file() && !self.device.has(Traits::LOCK_ONLY) => Fill::Copy,
            Source::Existing(_) => Fill::Read,
        }
    }

    /// Takes room in the machine for the missing pages, unless there is nothing to fault in.
    pub(in crate::pin) fn promise(&self) -> Result<Option<Headroom>> {
        let (len, fill) = (self.range.len(), self.fill());
        let take = |bytes| self.making_room(|| Headroom::take_in(self.in_file, bytes));
        let missing = match (self.source, fill) {
            (Source::Fresh(_), _) => len,
            // The kernel set explicit huge pages aside when they were mapped.
            (_, Fill::Fresh) => 0,
            (_, Fill::Reserve(file)) => {
                let (file_len, present) = file.sizes();
                let at_least = len.saturating_sub(present);
                if self.range.start() == file.start && len >= file_len {
                    at_least
                } else {
                    // Asking page by page would take minutes to refuse an absurd size.
                    take(at_least)?;
                    inspect::missing_bytes(self.range)?
                }
            }
            (_, Fill::Private) if inspect::hides_residency() => {
                inspect::missing_bytes(self.range)?;
                inspect::least_missing_bytes(self.range)
            }
            (_, Fill::Private) => match inspect::missing_bytes(self.range)? {
                0 => return Ok(None),
                missing => missing,
            },
            (_, Fill::Copy) => inspect::uncopied_bytes(self.range),
            // Faulting such pages in again would take a tenth of a second for each GiB.
            (_, Fill::Read) if inspect::is_faulted_in(self.range) => return Ok(None),
            _ => inspect::missing_bytes(self.range)?,
        };
        start_helpers(len, self.config.thread_count());
        let headroom = take(missing)?;
        if matches!(fill, Fill::Private) && missing > len / 2 {
            self.ask_for_huge_pages();
        }
        Ok(Some(headroom))
    }

    /// Runs `lead` while the pages that `headroom` was promised for are faulted in.
    pub(in crate::pin) fn fault_in<R>(
        &self,
        headroom: &Headroom,
        lead: impl FnOnce(&Populating<'_>) -> R,
    ) -> R {
        let (arrived, threads) = (|bytes| headroom.arrived(bytes), self.config.thread_count());
        populate(self.range, self.fill(), threads, &arrived, lead)
    }

    /// The caller's memory is mostly untouched, so it faults in as fast as ours with this advice.
    fn ask_for_huge_pages(&self) {
        let huge = huge_page_size();
        let (start, end) = (
            self.range.start().next_multiple_of(huge),
            self.range.end() / huge * huge,
        );
        if start < end && self.options.huge_pages.unwrap_or(self.config.huge_pages) {
            // SAFETY: the advice changes no byte. Without it the pages only come more slowly.
            let _ = unsafe { advise(os::between(start, end), libc::MADV_HUGEPAGE) };
        }
    }

    /// Gives each piece of `plan` to `register`, once its pages are in.
    pub(in crate::pin) fn register(
        &self,
        plan: &Plan,
        pages: Option<&Populating<'_>>,
        register: &mut dyn FnMut(&Piece) -> Result<()>,
    ) -> Result<()> {
        let (padding, end) = (
            self.range.end().next_multiple_of(page_size()),
            self.pages().end,
        );
        if padding < end {
            // SAFETY: the padding is ours and unused. If this fails, the driver faults it in.
            let _ = unsafe { advise(os::between(padding, end), libc::MADV_POPULATE_WRITE) };
        }
        let mut registered = 0;
        for piece in &plan.pieces {
            let end = piece.range.end.min(self.range.end());
            self.wait_for(pages, end, registered)?;
            self.making_room(|| register(piece))?;
            registered = end - self.range.start();
        }
        self.report(registered, registered)
    }

    pub(in crate::pin) fn wait_for(
        &self,
        pages: Option<&Populating<'_>>,
        end: usize,
        registered: usize,
    ) -> Result<()> {
        match pages {
            Some(pages) => pages.wait_until(end, |faulted_in| self.report(faulted_in, registered)),
            None => self.report(self.range.len(), registered),
        }
    }

    fn report(&self, faulted_in: usize, registered: usize) -> Result<()> {
        process::check()?;
        interrupt::check()?;
        if self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) {
            return Err(Error::new(ErrorKind::Cancelled, "its release had begun"));
        }
        let (before, total) = self.reported_as;
        let progress = Progress {
            total,
            faulted_in: before + faulted_in,
            registered: before + registered,
        };
        let Some(observer) = &self.options.progress else {
            return Ok(());
        };
        let why = match catch_unwind(AssertUnwindSafe(|| observer(progress))) {
            Ok(flow) if flow.is_continue() => return Ok(()),
            Ok(_) => "it was cancelled",
            Err(_) => "the progress callback panicked",
        };
        Err(Error::new(ErrorKind::Cancelled, why))
    }
}
