//! Initialisation, the facts about devices, and each thread's current device or context.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use crate::profile::{is, profile, require};
use crate::state::{self, State};
use crate::{Attribute, Family, Result, Status, engine, framework, lifecycle, settings};

/// The handle of device 0's primary context. The others follow it.
const FIRST_CONTEXT: usize = 0x5200_0000_0000_0000;
const STACK_LIMIT: usize = 32;

thread_local! {
    // Neither has a destructor, so the library works in other thread-locals' destructors.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    static PUSHED: Cell<([Option<usize>; STACK_LIMIT], usize)> =
        const { Cell::new(([None; STACK_LIMIT], 0)) };
}

/// Starts the library.
pub fn init(flags: u32) -> Result {
    require(flags == 0, Status::InvalidValue)?;
    start(&mut state::lock())
}

pub(crate) fn start(state: &mut State) -> Result {
    require(state.settings.devices > 0, Status::NoDevice)?;
    if !state.initialized {
        engine::start()?;
        lifecycle::watch();
        state.initialized = true;
    }
    Ok(())
}

/// The version, in the vendor's encoding.
pub fn version() -> i32 {
    settings::VERSION.load(Ordering::Relaxed)
}

/// How many devices there are.
pub fn count() -> i32 {
    state::lock().settings.devices as i32
}

/// `ordinal`, if there is such a device.
pub fn checked(ordinal: i32) -> Result<usize> {
    require((0..count()).contains(&ordinal), Status::InvalidDevice)?;
    Ok(ordinal as usize)
}

/// The device's name, which says that it is no hardware.
pub fn name(ordinal: i32) -> Result<String> {
    Ok(format!(
        "Simulated {} device {}",
        profile().name,
        checked(ordinal)?
    ))
}

/// The device's PCI address. By default it is in a domain that no machine has.
pub fn pci_id(ordinal: i32) -> Result<String> {
    let device = checked(ordinal)?;
    let set = state::lock().settings.pci_ids.get(device).cloned();
    Ok(set.unwrap_or_else(|| format!("FEED:{:02X}:00.0", 0x3b + device)))
}

/// The size of the device's memory.
pub fn total_memory(ordinal: i32) -> Result<usize> {
    checked(ordinal).map(|_| state::lock().settings.device_memory)
}

/// Whether the device has `attribute`, as 1 or 0.
pub fn attribute(ordinal: i32, attribute: Attribute) -> Result<i32> {
    checked(ordinal).map(|_| state::lock().settings.has(attribute).into())
}

/// Whether the library must be started, and a thread has no device until it is given a context.
pub(crate) fn has_contexts() -> bool {
    is(Family::Cuda) || is(Family::Ascend) || is(Family::LevelZero)
}

/// The thread's device. It can have none where the vendor has contexts.
pub fn current() -> Option<usize> {
    CURRENT.get().or((!has_contexts()).then_some(0))
}

pub(crate) fn or_first() -> usize {
    CURRENT.get().unwrap_or(0)
}

/// The thread's device, for a call that needs one.
pub(crate) fn needed() -> Result<usize> {
    let fallback = framework::is_calling().then_some(0);
    current().or(fallback).ok_or(Status::InvalidContext)
}

/// As [`needed`], creating the device's context as a runtime API does on first use.
pub(crate) fn used(state: &mut State) -> Result<usize> {
    let device = needed()?;
    state.contexts.insert(device);
    Ok(device)
}

/// The runtime APIs' way of reading the thread's device.
pub fn get() -> i32 {
    or_first() as i32
}

/// The runtime APIs' way of choosing the thread's device. On SUPA that creates its context.
pub fn set(ordinal: i32) -> Result {
    if is(Family::Supa) {
        retain_context(ordinal)?;
    }
    checked(ordinal).map(|device| CURRENT.set(Some(device)))
}

/// Creates the device's primary context if need be, and gives its handle.
pub fn retain_context(ordinal: i32) -> Result<usize> {
    let device = checked(ordinal)?;
    state::lock().contexts.insert(device);
    Ok(FIRST_CONTEXT + device)
}

/// Whether the device has a context.
pub fn has_context(ordinal: i32) -> Result<bool> {
    checked(ordinal).map(|device| state::lock().contexts.contains(&device))
}

/// The handle of the thread's context, or 0.
pub fn context() -> usize {
    CURRENT.get().map_or(0, |device| FIRST_CONTEXT + device)
}

fn device_of(context: usize) -> Result<usize> {
    let device = context.wrapping_sub(FIRST_CONTEXT);
    require(
        state::lock().contexts.contains(&device),
        Status::InvalidContext,
    )?;
    Ok(device)
}

/// Replaces the thread's context. 0 pops it.
pub fn set_context(context: usize) -> Result {
    match context {
        0 => pop_context().map(drop).or(Ok(())),
        _ => device_of(context).map(|device| CURRENT.set(Some(device))),
    }
}

/// Makes `context` current, above the thread's present one.
pub fn push_context(context: usize) -> Result {
    let device = device_of(context)?;
    let (mut stack, depth) = PUSHED.get();
    *stack.get_mut(depth).ok_or(Status::OutOfMemory)? = CURRENT.get();
    PUSHED.set((stack, depth + 1));
    CURRENT.set(Some(device));
    Ok(())
}

/// Removes the thread's context and gives its handle.
pub fn pop_context() -> Result<usize> {
    let popped = context();
    require(popped != 0, Status::InvalidContext)?;
    let (stack, depth) = PUSHED.get();
    CURRENT.set(depth.checked_sub(1).and_then(|below| stack[below]));
    PUSHED.set((stack, depth.saturating_sub(1)));
    Ok(popped)
}
