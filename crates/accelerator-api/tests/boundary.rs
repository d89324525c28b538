//! What may not cross the ABI: a panic, a call that was never claimed, and a write past a struct.

use std::mem::{offset_of, zeroed};
use std::ptr::{NonNull, null_mut};

use accelerator_api::abi::RawDeviceInfo;
use accelerator_api::plugin::{OpenDevice, Plugin};
use accelerator_api::{
    Capabilities, DeviceInfo, Driver, Error, ErrorKind, EventHandle, HostRange, MemoryHandle,
    RegisterFlags, Result, StreamHandle, Token,
};

/// Device 0 claims nothing, and device 1 claims what it implements.
struct Careless;

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("dropped");
    }
}

// SAFETY: it pins, allocates and copies nothing.
unsafe impl Driver for Careless {
    type Device = ();

    fn load() -> Result<Self> {
        Ok(Self)
    }

    fn device_count(&self) -> Result<u32> {
        Ok(2)
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let mut claims = Capabilities::empty();
        claims.set(
            Capabilities::HOST_ALLOC | Capabilities::STREAMS,
            ordinal == 1,
        );
        let mut info = DeviceInfo::new("careless", claims);
        info.max_registration_count = (ordinal == 1).then_some(7);
        Ok(info)
    }

    fn open(&self, _: u32) -> Result<()> {
        Ok(())
    }

    unsafe fn register_host_memory(&self, _: &(), _: HostRange, _: RegisterFlags) -> Result<Token> {
        Err(Error::unsupported("register_host_memory"))
    }

    unsafe fn unregister_host_memory(&self, _: &(), _: HostRange, _: Token) -> Result<()> {
        Err(Error::unsupported("unregister_host_memory"))
    }

    fn is_registered(&self, _: &(), _: usize) -> Result<bool> {
        panic!("called")
    }

    fn alloc_host(&self, _: &(), _: usize, flags: RegisterFlags) -> Result<(NonNull<u8>, Token)> {
        Err(Error::new(ErrorKind::OutOfMemory, "").with_message(format!("flags {}", flags.bits())))
    }

    fn alloc_device(&self, _: &(), _: usize) -> Result<MemoryHandle> {
        panic!("called")
    }

    fn create_stream(&self, _: &()) -> Result<StreamHandle> {
        std::panic::panic_any(PanicsWhenDropped)
    }

    fn create_event(&self, _: &()) -> Result<EventHandle> {
        panic!("called")
    }

    fn alloc_managed(&self, _: &(), _: usize) -> Result<NonNull<u8>> {
        panic!("called")
    }
}

accelerator_api::export_driver!(careless, Careless);

fn open(ordinal: u32) -> OpenDevice {
    // SAFETY: the entry point is `export_driver!`'s.
    let plugin = unsafe { Plugin::from_entry("careless", entry) }.unwrap();
    plugin.load().unwrap().open(ordinal).unwrap()
}

#[test]
fn safe_code_cannot_make_a_call_that_the_device_does_not_claim() {
    let device = open(0);
    let errors = [
        device.is_registered(4096).unwrap_err(),
        device.alloc_host(1, RegisterFlags::empty()).unwrap_err(),
        device.alloc_device(1).unwrap_err(),
        device.create_stream().unwrap_err(),
        device.create_event().unwrap_err(),
        device.alloc_managed(1).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    }
}

#[test]
fn safe_code_cannot_pass_a_flag_that_the_device_does_not_claim() {
    let error = open(1).alloc_host(1, RegisterFlags::all()).unwrap_err();
    assert_eq!(error.message(), "flags 0");
}

#[test]
fn a_panic_stops_at_the_abi_even_if_its_payload_panics_too() {
    let error = open(1).create_stream().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panicked);
}

#[test]
fn the_largest_number_of_registrations_crosses_the_abi() {
    assert_eq!(open(0).info().max_registration_count, None);
    assert_eq!(open(1).info().max_registration_count, Some(7));
}

#[test]
fn a_driver_writes_nothing_past_the_end_of_an_older_loaders_struct() {
    let table = accelerator_api::export::table::<Careless>();
    // SAFETY: the structs hold only integers, and the calls keep the ABI's rules.
    let info = unsafe {
        let (mut driver, mut error) = (null_mut(), zeroed());
        let mut info: RawDeviceInfo = zeroed();
        info.size = offset_of!(RawDeviceInfo, max_registration_count);
        info.max_registration_count = usize::MAX;
        assert_eq!(table.load.unwrap()(&mut driver, &mut error), 0);
        assert_eq!(
            table.device_info.unwrap()(driver, 1, &mut info, &mut error),
            0
        );
        info
    };
    assert_ne!(info.capabilities, 0);
    assert_eq!(info.max_registration_count, usize::MAX);
}
