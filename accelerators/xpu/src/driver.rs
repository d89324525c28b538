//! Registers host memory by mapping it into a device's page tables.

use std::ptr;
use std::sync::PoisonError;

use accelerator_api::{
    Capabilities, DeviceInfo, Driver, Error, ErrorKind, HostRange, RegisterFlags, Result, Token,
};

use crate::api::{Gpu, Handle, LevelZero, SEARCH, call, text};
use crate::numbers::*;

/// The Level Zero loader, started.
#[derive(Debug)]
pub(crate) struct Intel {
    ze: LevelZero,
    description: String,
}

impl Intel {
    fn gpu(&self, ordinal: u32) -> Result<&Gpu> {
        let gpu = self.ze.gpus.get(ordinal as usize);
        gpu.ok_or_else(|| Error::new(ErrorKind::NoDevice, "zeDeviceGet"))
    }

    fn pci_id(&self, gpu: &Gpu) -> Option<String> {
        let mut pci = PciProperties::new(ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES);
        // SAFETY: the loader gave the device, and `pci` is writable.
        unsafe { call!(self.ze.pci, gpu.device, &mut pci) }.ok()?;
        let [domain, bus, device, function] = pci.address;
        Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }
}

/// A UUID, spelled as PyTorch spells a device's.
fn uuid(bytes: [u8; 16]) -> String {
    let digits = format!("{:032x}", u128::from_be_bytes(bytes));
    [0..8, 8..12, 12..16, 16..20, 20..32]
        .map(|group| &digits[group])
        .join("-")
}

// SAFETY: it only maps and unmaps, and `zeMemFree` has removed the device's entries on returning.
unsafe impl Driver for Intel {
    /// It cannot copy, so it is chosen only by name, and need not be started to find that out.
    const PRIORITY: i32 = -1;

    /// A context that holds this device alone. One with several maps memory for its first only.
    type Device = Handle;

    fn load() -> Result<Self> {
        let (ze, description) = SEARCH.start(LevelZero::bind, LevelZero::start)?;
        Ok(Self { ze, description })
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn device_count(&self) -> Result<u32> {
        Ok(self.ze.gpus.len() as u32)
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let gpu = self.gpu(ordinal)?;
        let properties = self.ze.properties(gpu.device)?;
        // PyTorch may number the devices differently, and knows each by its UUID.
        let name = format!("{} ({})", text(&properties.name), uuid(properties.uuid));
        let mut info = DeviceInfo::new(name, Capabilities::QUERY);
        (info.capabilities).set(Capabilities::REGISTER | Capabilities::READ_ONLY, gpu.maps);
        info.pci_id = self.pci_id(gpu);
        // SAFETY: `sysconf` takes no pointer.
        info.alignment = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let most = properties.max_allocation as usize / info.alignment * info.alignment;
        info.max_registration = (most > 0).then_some(most);
        Ok(info)
    }

    fn open(&self, ordinal: u32) -> Result<Handle> {
        let gpu = self.gpu(ordinal)?;
        let mut shared = gpu.context.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(context) = *shared {
            return Ok(context);
        }
        let (driver, mut device) = (gpu.driver, gpu.device);
        let (desc, mut context) = (
            FlagsDesc::new(ZE_STRUCTURE_TYPE_CONTEXT_DESC),
            Handle::default(),
        );
        // SAFETY: the loader gave both handles, the list holds one device, and `context` is writable.
        unsafe {
            call!(
                self.ze.create_context,
                driver,
                &desc,
                1,
                &mut device,
                &mut context
            )
        }?;
        Ok(*shared.insert(context))
    }

    unsafe fn register_host_memory(
        &self,
        context: &Handle,
        range: HostRange,
        flags: RegisterFlags,
    ) -> Result<Token> {
        let (ze, start) = (&self.ze, range.as_ptr().cast());
        // Level Zero would accept an overlap, and freeing either range would then unmap the other's
        // pages. A mapping that lies wholly inside this range cannot be seen.
        if self.is_registered(context, range.start())?
            || self.is_registered(context, range.end() - 1)?
        {
            return Err(Error::new(
                ErrorKind::AlreadyRegistered,
                ze.alloc_host.name(),
            ));
        }
        let mut memmap = MemmapDesc::new(ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC);
        (memmap.memory, memmap.size) = (start, range.len() as u64);
        let mut desc = FlagsDesc::new(ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC);
        desc.header.next = (&raw const memmap).cast();
        if flags.contains(RegisterFlags::READ_ONLY) {
            desc.flags = ZE_HOST_MEM_ALLOC_FLAG_MEM_READ_ONLY;
        }
        let mut mapped = ptr::null_mut();
        // SAFETY: the caller keeps the range mapped, and the descriptors outlive the call.
        unsafe { call!(ze.alloc_host, *context, &desc, range.len(), 0, &mut mapped) }
            .map_err(explain)?;
        if mapped != start {
            // SAFETY: a driver that passes over the descriptor allocates, and nobody has that memory.
            unsafe { call!(ze.free, *context, mapped) }?;
            let message = format!("the driver lacks {MEMMAP_EXTENSION}; install a newer one");
            return Err(Error::unsupported(ze.alloc_host.name()).with_message(message));
        }
        Ok(Token::NONE)
    }

    unsafe fn unregister_host_memory(
        &self,
        context: &Handle,
        range: HostRange,
        _: Token,
    ) -> Result<()> {
        // SAFETY: the caller gives a live mapping's start. Freeing it leaves the memory alone.
        unsafe { call!(self.ze.free, *context, range.as_ptr().cast()) }
    }

    fn is_registered(&self, context: &Handle, address: usize) -> Result<bool> {
        let mut facts = AllocationProperties::new(ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES);
        // SAFETY: `facts` is writable, the address is only looked up, and no device is asked for.
        unsafe {
            call!(
                self.ze.allocation,
                *context,
                address as u64,
                &mut facts,
                ptr::null_mut()
            )
        }?;
        Ok([ZE_MEMORY_TYPE_HOST, ZE_MEMORY_TYPE_HOST_IMPORTED].contains(&facts.memory_type))
    }
}

/// The range is whole pages and in bounds, so an invalid argument means a kind of memory that
/// cannot be mapped. Calling that unsupported keeps hostpin from freeing memory and trying again.
fn explain(why: Error) -> Error {
    if why.code() != ZE_RESULT_ERROR_INVALID_ARGUMENT {
        return why;
    }
    let error = Error::unsupported(why.call()).with_code(why.code(), why.code_name());
    error.with_message(
        "this memory cannot be mapped; Level Zero promises that for heap, stack and static \
         memory, and not for shared memory or files",
    )
}
