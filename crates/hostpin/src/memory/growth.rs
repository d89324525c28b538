//! Regions that are pinned in steps: in the background, only in parts, or as they grow.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Region;
use super::backing::Behind;
use crate::base::os::between;
use crate::base::os::mapping::{advise, give_access};
use crate::base::os::placement::OnFork;
use crate::base::system::page_size;
use crate::base::{Error, ErrorKind, Result, process};
use crate::lifetime::Hold;
use crate::pin::registry::plan::common_multiple;
use crate::pin::{PinOptions, Pinned, Source, Stepwise};

/// What such a region has besides its memory.
pub(super) struct Growth {
    pub(super) steps: Arc<Stepwise>,
    behind: Arc<Behind>,
    max_size: Option<usize>,
    record: Option<usize>,
    /// This is held for the whole of a call that grows it, and is never waited for.
    growing: Mutex<()>,
}

impl Growth {
    /// Takes the first step, for `len` bytes of `record`, which owns the mapping.
    pub(super) fn begin(
        record: Hold,
        behind: Arc<Behind>,
        len: usize,
        options: &PinOptions,
    ) -> Result<(Self, Pinned)> {
        let unit = record.device.unit();
        let offsets = match &options.only {
            Some(_) if options.max_size.is_some() => {
                return Err(Error::invalid(
                    "a region that pins only some parts cannot grow",
                ));
            }
            Some(parts) => {
                // A record of no bytes is refused later, and one past the region has no border in it.
                let whole = common_multiple(options.record.unwrap_or(1).max(1), unit);
                widened(
                    parts,
                    len,
                    whole
                        .unwrap_or(usize::MAX)
                        .min(len.next_multiple_of(unit))
                        .max(unit),
                )?
            }
            None => added(0, len, unit),
        };
        let writable = behind.file().is_none_or(|open| open.writable);
        let (steps, pinned) = Stepwise::new(record, behind.clone(), writable, options)?;
        let this = Self {
            steps,
            behind,
            max_size: options.max_size,
            record: options.record,
            growing: Mutex::new(()),
        };
        this.extend(&pinned, len, &offsets)?;
        Ok((this, pinned))
    }

    /// Makes `pinned` as long as `len`, and pins `offsets`, which lie after all that is pinned.
    fn extend(&self, pinned: &Pinned, len: usize, offsets: &[Range<usize>]) -> Result<()> {
        let (start, unit, file) = (
            pinned.record.start,
            pinned.record.device.unit(),
            self.behind.file(),
        );
        if self.max_size.is_some() && len > 0 {
            // The device would be given pages past the file's end.
            if file.is_some() && !len.next_multiple_of(page_size()).is_multiple_of(unit) {
                let message = format!("on this device, a file grows in multiples of {unit} bytes");
                return Err(Error::invalid(message));
            }
            let reachable = between(start, start + len.next_multiple_of(unit));
            // SAFETY: the record's mapping is this long, and its access has never been more than this.
            unsafe { give_access(reachable, file.is_none_or(|open| open.writable)) }?;
        }
        let step = self.steps.admit(offsets)?;
        file.map_or(Ok(()), |open| open.lengthen(len))?;
        // SAFETY: `pinned` holds the record, and only one call at a time extends it.
        let taken = unsafe { self.steps.take(step) };
        // A file keeps its new pages, since another process may have grown into them too.
        if let (Err(_), Behind::Anonymous(source)) = (&taken, &*self.behind) {
            let is_shared = matches!(source, Source::Fresh(OnFork::Share));
            let advice = if is_shared {
                libc::MADV_REMOVE
            } else {
                libc::MADV_DONTNEED
            };
            for part in offsets {
                // SAFETY: these pages lie past the region's length, so nobody uses them.
                let _ = unsafe { advise(between(start + part.start, start + part.end), advice) };
            }
        }
        taken?;
        pinned.set_len(len);
        Ok(())
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        self.steps.stop();
    }
}

/// The pages that are new when a region goes from `old` bytes to `new`.
fn added(old: usize, new: usize, unit: usize) -> Vec<Range<usize>> {
    let pages = old.next_multiple_of(unit)..new.next_multiple_of(page_size());
    Vec::from_iter((!pages.is_empty()).then_some(pages))
}

/// `parts` of a region of `len` bytes in whole units, in order, and merged where they overlap.
fn widened(parts: &[Range<usize>], len: usize, unit: usize) -> Result<Vec<Range<usize>>> {
    if let Some(part) = (parts.iter()).find(|part| part.start > part.end || part.end > len) {
        let message = format!("the part {part:?} does not fit a region of {len} bytes");
        return Err(Error::invalid(message));
    }
    let end = len.next_multiple_of(page_size());
    let widen =
        |part: &Range<usize>| part.start / unit * unit..part.end.next_multiple_of(unit).min(end);
    let mut parts = Vec::from_iter(parts.iter().filter(|part| !part.is_empty()).map(widen));
    parts.sort_unstable_by_key(|part| part.start);
    parts.dedup_by(|next, last| {
        let overlaps = next.start <= last.end;
        last.end = if overlaps {
            last.end.max(next.end)
        } else {
            last.end
        };
        overlaps
    });
    Ok(parts)
}

impl Region {
    /// How many bytes are pinned so far, from the front. It is all or nothing, unless the region is
    /// pinned in the [background](PinOptions::background), [in parts](PinOptions::only) or as it grows.
    pub fn ready_bytes(&self) -> usize {
        match &self.growth {
            _ if process::is_forked() => 0,
            Some(growth) => growth.steps.ready_bytes().min(self.len()),
            None if self.state().is_pinned() => self.len(),
            None => 0,
        }
    }

    /// Waits until nothing more is being pinned, and says whether all was pinned that was to be.
    /// If not, the policy allowed that, and [`why_pageable`](Self::why_pageable) has the cause.
    ///
    /// # Errors
    ///
    /// A cancellation, or a failure that the policy does not allow. What was pinned before stays so,
    /// and all the bytes can still be used and copied.
    pub fn wait_ready(&self) -> Result<bool> {
        process::check()?;
        let all_at_once = || Ok(self.ready_bytes() == self.len());
        (self.growth.as_ref()).map_or_else(all_at_once, |growth| growth.steps.wait())
    }

    /// Makes it `new_len` bytes long, up to its [`max_size`](PinOptions::max_size), without moving
    /// it. The new bytes are pinned as the first were, in the background if those were. A file that
    /// is too short is lengthened. After an error the region is as it was, but a file stays longer.
    ///
    /// ```
    /// # fn main() -> hostpin::Result<()> {
    /// use hostpin::{Accelerator, Backing, PinOptions};
    ///
    /// let options = PinOptions::default().background(true).max_size(1 << 40);
    /// let cache = Accelerator::auto()?.region(Backing::Anonymous(1 << 20), &options)?;
    /// cache.grow(2 << 20)?;
    /// cache.wait_ready()?;
    /// # Ok(()) }
    /// ```
    pub fn grow(&self, new_len: usize) -> Result<()> {
        process::check()?;
        let Some((growth, most)) = self.growth.as_ref().and_then(|it| Some((it, it.max_size?)))
        else {
            return match new_len == self.len() {
                true => Ok(()),
                false => Err(Error::invalid(
                    "only a region that was given a max_size can grow",
                )),
            };
        };
        let busy = || Error::new(ErrorKind::InUse, "another call is growing the region");
        let _growing = growth.growing.try_lock().ok_or_else(busy)?;
        let (len, unit) = (self.len(), self.pinned.record.device.unit());
        if !(len..=most).contains(&new_len) {
            return Err(Error::invalid(format!(
                "a region of {len} bytes with a max_size of {most} cannot grow to {new_len}"
            )));
        }
        let offsets = added(len, new_len, unit);
        if let (Some(record), Some(first)) = (growth.record, offsets.first())
            && !first.start.is_multiple_of(record)
        {
            return Err(Error::invalid(format!(
                "growing would split a record of {record} bytes: the region must end on a record and \
                 on a multiple of {unit} bytes"
            )));
        }
        growth.extend(&self.pinned, new_len, &offsets)
    }
}
