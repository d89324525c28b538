//! The raw pair, for frameworks that keep track of their own memory.

use std::sync::Arc;

use crate::base::{Error, ErrorKind, PinState, Result, process};
use crate::driver::Accelerator;
use crate::lifetime::{Kind, index};
use crate::pin::{PinOptions, Pinned};

impl Accelerator {
    /// Pins the `len` bytes at `start`, and leaves their contents alone.
    ///
    /// A range inside one that hostpin has pinned shares it, and a partial overlap is an error.
    /// Every success is undone by one [`unregister_host_memory`](Self::unregister_host_memory),
    /// even if the state that it gave is pageable or foreign.
    ///
    /// # Safety
    ///
    /// The range stays mapped until it, and every range registered inside it, is unregistered.
    pub unsafe fn register_host_memory(&self, start: *const u8, len: usize) -> Result<PinState> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register_host_memory_with(start, len, &PinOptions::default()) }
    }

    /// [`register_host_memory`](Self::register_host_memory), with options.
    ///
    /// # Safety
    ///
    /// As for that method.
    pub unsafe fn register_host_memory_with(
        &self,
        start: *const u8,
        len: usize,
        options: &PinOptions,
    ) -> Result<PinState> {
        process::check()?;
        // SAFETY: the caller keeps the range mapped.
        let (pinned, _) =
            unsafe { Pinned::in_place(Kind::Raw, self.0, (start, len), Box::new(()), options) }?;
        let state = pinned.state();
        deposit(Box::new(pinned));
        Ok(state)
    }

    /// Undoes the latest registration that began at `start`. If the driver fails, the registration
    /// stands and the call may be repeated.
    ///
    /// # Safety
    ///
    /// The registration is the caller's own, and no copy or kernel uses it any more.
    pub unsafe fn unregister_host_memory(&self, start: *const u8) -> Result<()> {
        process::check()?;
        let mut found = index::at(start.addr());
        found.retain(|it| {
            it.kind == Kind::Raw && it.start == start.addr() && it.device.shares_driver(self.0)
        });
        let latest = found
            .iter()
            .rev()
            .find_map(|record| record.take_handle()?.downcast::<Pinned>().ok());
        let mut pinned = latest.ok_or_else(|| {
            let message = format!("cannot unregister {start:p}: no registration begins there");
            Error::new(ErrorKind::NotRegistered, message)
        })?;
        pinned.record.release().inspect_err(|_| {
            if process::is_running() {
                deposit(pinned)
            }
        })
    }
}

/// Leaves the handle with its own record, where the start address finds it.
fn deposit(pinned: Box<Pinned>) {
    Arc::clone(&pinned.record).keep_handle(pinned);
}
