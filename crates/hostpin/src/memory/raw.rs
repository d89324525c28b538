//! The raw pair, for frameworks that keep track of their own memory.

use crate::base::os::host_range;
use crate::base::process::{self, lock};
use crate::base::{Error, ErrorKind, PinState, Result};
use crate::driver::Accelerator;
use crate::pin::PinOptions;
use crate::pin::{Job, Pin, Source};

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
        let pin = match len {
            0 => Pin::Empty,
            _ => {
                let range = host_range(start, len)?;
                let mut job = Job::new(self.0, range, Source::existing(range)?, options)?;
                job.raw = true;
                // SAFETY: the caller keeps the range mapped.
                unsafe { job.run() }.map_err(|refusal| refusal.error)?
            }
        };
        let state = pin.state();
        self.remember(start, pin);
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
        let mut pin = self.take_latest(start).ok_or_else(|| {
            let message = format!("cannot unregister {start:p}: no registration begins there");
            Error::new(ErrorKind::NotRegistered, message)
        })?;
        if let Pin::Ours(lease) = &mut pin
            && let Err(error) = lease.release()
        {
            self.remember(start, pin);
            return Err(error);
        }
        Ok(())
    }

    fn remember(&self, start: *const u8, pin: Pin) {
        lock(&self.0.driver.registry.raw)
            .entry(start.addr())
            .or_default()
            .push(pin);
    }

    fn take_latest(&self, start: *const u8) -> Option<Pin> {
        let mut raw = lock(&self.0.driver.registry.raw);
        let pins = raw.get_mut(&start.addr())?;
        let latest = pins.pop();
        if pins.is_empty() {
            raw.remove(&start.addr());
        }
        latest
    }
}
