//! How safe code reaches a region's bytes.
//!
//! A slice promises that nobody else writes. That holds only for private memory that no kernel
//! addresses and no download shares, so any other region is read and written by copying. Such a
//! copy makes no reference, and hostpin never acts on the bytes, which others may be changing.

use std::{ptr, slice};

use parking_lot::Mutex;

use super::Region;
use crate::base::os::copy::{Move, copy_checked};
use crate::base::{Error, ErrorKind, Result, process};
use crate::lifetime::{Hold, Kind};
use crate::pin::PinOptions;

/// Who else may touch a region's bytes.
pub(super) enum Access {
    /// Only the region and its transfers reach them.
    Private(Mutex<Sharing>),
    /// Kernels or the caller may use them too.
    Shared,
    /// Others may use them, and may shorten the file behind them.
    FileBacked,
}

impl Access {
    pub(super) fn of_anonymous(options: &PinOptions) -> Self {
        match options.mapped {
            true => Self::Shared,
            false => Self::Private(Mutex::default()),
        }
    }
}

/// What has been done with private memory through a shared reference.
#[derive(Default)]
pub(super) enum Sharing {
    #[default]
    Nothing,
    /// A slice may be alive, until the region is next borrowed exclusively.
    Sliced,
    /// Each download holds this record while it is queued, and then leaves its fence with it.
    Downloads(Hold),
}

impl Region {
    /// Its bytes, if it is private memory of our making and not mapped for kernels. It fails while
    /// a download writes to the region through an `Arc`.
    pub fn as_slice(&self) -> Result<&[u8]> {
        let sharing = self.private()?;
        if !process::is_forked() {
            let downloads = match &*sharing.lock() {
                Sharing::Downloads(record) => Some(std::sync::Arc::clone(record)),
                _ => None,
            };
            downloads.inspect(|record| _ = record.fences_have_passed());
            let mut sharing = sharing.lock();
            if matches!(&*sharing, Sharing::Downloads(record) if record.is_in_use()) {
                return Err(Error::new(
                    ErrorKind::InUse,
                    "a download is writing to the region",
                ));
            }
            *sharing = Sharing::Sliced;
        }
        // SAFETY: only this value reaches the bytes, and no download starts while it is borrowed.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) })
    }

    /// [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.private()?;
        self.forget_slices();
        // SAFETY: private memory is writable, and a transfer that used it would share this value.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len()) })
    }

    /// Fills `into` from the bytes at `offset`.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (to, len) = (into.as_mut_ptr().expose_provenance(), into.len());
        let from = self.address_of(offset, len)?;
        // SAFETY: the part is in bounds, and `into` is borrowed exclusively.
        unsafe { self.copy(Move { from, to, len }) }
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr().expose_provenance(), bytes.len());
        let to = self.address_of(offset, len)?;
        if !self.is_writable() {
            return Err(Error::invalid("the region is read-only"));
        }
        self.forget_slices();
        // SAFETY: the part is in bounds and writable, and the region is borrowed exclusively.
        unsafe { self.copy(Move { from, to, len }) }
    }

    /// Lets a download write through a shared reference. The hold, if any, must get its fence.
    pub(crate) fn admit_shared_download(&self) -> Result<Option<Hold>> {
        process::check()?;
        let Access::Private(sharing) = &self.access else {
            return Ok(None);
        };
        let mut sharing = sharing.lock();
        if let Sharing::Nothing = *sharing {
            let record = &self.pinned.record;
            *sharing = Sharing::Downloads(Hold::new(
                Kind::Use,
                record.device,
                record.range(),
                Box::new(()),
            ));
        }
        match &*sharing {
            Sharing::Downloads(record) => Ok(Some(record.clone())),
            _ => Err(Error::invalid(
                "the region is shared and has lent a slice, so it is read-only; read it with read_at",
            )),
        }
    }

    fn forget_slices(&mut self) {
        if let Access::Private(sharing) = &mut self.access {
            *sharing.get_mut() = Sharing::Nothing;
        }
    }

    /// # Safety
    ///
    /// One end is a part of the region, and the other a slice. The destination may be written.
    unsafe fn copy(&self, one: Move) -> Result<()> {
        if let Access::FileBacked = self.access {
            // SAFETY: the caller's promise is the same.
            let copied = unsafe { copy_checked(one) };
            return copied.map_err(|why| {
                Error::os("the region's file is too short, or its disk is full", why)
            });
        }
        let from = ptr::with_exposed_provenance::<u8>(one.from);
        // SAFETY: the caller vouches for both ends, and no reference to the part is made.
        unsafe { ptr::copy(from, ptr::with_exposed_provenance_mut(one.to), one.len) };
        Ok(())
    }

    fn private(&self) -> Result<&Mutex<Sharing>> {
        let Access::Private(sharing) = &self.access else {
            return Err(Error::invalid(
                "others may write to this region, so it has no safe slice; use read_at and write_at",
            ));
        };
        self.address_of(0, 0).map(|_| sharing)
    }

    /// The address of the `len` bytes at `offset`, if they are there.
    fn address_of(&self, offset: usize, len: usize) -> Result<usize> {
        let Some(end) = offset.checked_add(len).filter(|end| *end <= self.len()) else {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} do not fit a region of {} bytes",
                self.len()
            )));
        };
        if self.absent_in_child && process::is_forked() {
            process::check()?;
        }
        // The rest of a file's last page stays mapped, so the kernel would not refuse it.
        let length = self
            .file()
            .and_then(|file| file.metadata().ok())
            .map(|it| it.len());
        if let Some(length) = length.filter(|length| *length < end as u64 && len > 0) {
            let message = format!("the region's file has been shortened to {length} bytes");
            return Err(Error::new(ErrorKind::Os, message));
        }
        Ok(self.as_ptr().expose_provenance() + offset)
    }
}
