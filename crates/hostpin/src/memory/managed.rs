//! The vendor's managed memory. Freeing it is its record's step of unregistering.

use accelerator_api::{Advice, Capabilities, HostRange, Location};

use crate::base::{Error, ErrorKind, Reason, Result, Shortfall, os};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Registration};
use crate::pin::headroom::Headroom;
use crate::pin::pageable::{Pageable, PageableCause};
use crate::pin::{Pin, PinOptions, Pinned, pressure};

struct Managed(&'static Device, HostRange);

impl Registration for Managed {
    fn may_wait(&self) -> bool {
        true
    }

    unsafe fn unregister(&self) -> Result<()> {
        // SAFETY: the range is the allocation, and the caller says that nothing uses it.
        self.0.call(|raw| unsafe { raw.free_managed(self.1) })
    }
}

/// `len` zeroed bytes at a multiple of `align`, told to prefer the host and to serve `device`.
pub(super) fn allocate(
    device: &'static Device,
    len: usize,
    align: usize,
    options: &PinOptions,
) -> Result<Pinned> {
    let tried = |error: Error| {
        error.context(format_args!(
            "cannot allocate {} of managed memory",
            os::size(len)
        ))
    };
    let _headroom = pressure::retrying(|| Headroom::take(os::round_up(len, 1)?)).map_err(tried)?;
    // Earlier allocations that wait to be freed can make room for it, but pinned memory cannot.
    let shortage = |error: Error| match error.kind() {
        ErrorKind::OutOfMemory => error.short_by(Shortfall::AtMost(0)),
        _ => error,
    };
    let start = pressure::retrying(|| device.call(|raw| raw.alloc_managed(len)).map_err(shortage))
        .map_err(tried)?;
    let range = os::host_range(start.as_ptr(), len)?;
    let record = Hold::new(
        Kind::Managed,
        device,
        range.start()..range.end(),
        Box::new(()),
    );
    record.settle(Some(Box::new(Managed(device, range))));
    if !range.start().is_multiple_of(align) {
        return Err(tried(Error::invalid(format!(
            "the vendor does not align it to {align} bytes"
        ))));
    }
    if device.can(Capabilities::ADVICE) {
        for (advice, location) in [
            (Advice::SetPreferredLocation, Location::Host),
            (Advice::SetAccessedBy, Location::Device),
        ] {
            // SAFETY: the range is a live managed allocation.
            let advised = device.call(|raw| unsafe { raw.advise(range, advice, location) });
            advised.map_err(tried)?;
        }
    }
    // SAFETY: the allocation is this long, and nobody else has seen it.
    unsafe { start.write_bytes(0, len) };
    let cause = PageableCause::without_error(Reason::Managed);
    record.add_charge(Box::new(Pageable::count(&cause, len, Some(options.tag))));
    Ok(Pinned::of(record, Pin::Pageable(cause), true))
}
