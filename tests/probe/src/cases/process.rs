//! Cases about the state of the thread and the life of the process.

use accelerator_api::Result;
use accelerator_runtime::{Status, Vendor};

use crate::Driver;
use crate::answer::{Answer, tell};
use crate::child::LAST_WORDS;
use crate::rig::{Rig, Span};

pub fn last_error<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    let names: &[&str] = match rig.driver {
        Driver::Cuda => return Ok(Answer::not_observed("the driver API keeps no last error")),
        Driver::Rocm => &["hipPeekAtLastError"],
        Driver::Supa => &["supaPeekAtLastError", "suPeekAtLastError"],
    };
    // Called directly, because the driver's way of calling clears the slot.
    let calls = rig.vendor.calls();
    let (register, unregister) = (calls.register.get()?, calls.unregister.get()?);
    // SAFETY: each of the names takes nothing and gives a status, and a span stays mapped.
    unsafe {
        let peek = rig.symbol::<unsafe extern "C" fn() -> Status>(names)?;
        let failure = unregister(memory.start());
        if failure == 0 {
            return Ok(Answer::not_observed("the call that should fail succeeded"));
        }
        if peek() != failure {
            return Ok(Answer::new("the failure is not recorded", ""));
        }
        rig.vendor
            .check(calls.register.name(), register(memory.start(), 1, 0))?;
        let outcome = if peek() == failure {
            "the failure stays"
        } else {
            "the success replaces it"
        };
        Ok(Answer::new(outcome, ""))
    }
}

/// Only SUPA's PyTorch plugin says that it does, and shows how to ask.
pub fn select_device<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    type GetState = unsafe extern "C" fn(i32, *mut u32, *mut i32) -> Status;
    const GET_STATE: &str = "suDevicePrimaryCtxGetState";
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the signatures are those of the plugin's calls, and the results are writable.
    unsafe {
        let select = rig.symbol::<unsafe extern "C" fn(i32) -> Status>(&["supaSetDevice"])?;
        let state = rig.symbol::<GetState>(&[GET_STATE])?;
        rig.vendor.check("supaSetDevice", select(rig.ordinal))?;
        (rig.vendor).check(GET_STATE, state(rig.ordinal, &mut flags, &mut active))?;
    }
    Ok(match active {
        0 => Answer::new("makes no context", ""),
        _ => Answer::new("makes a context", ""),
    })
}

/// Ends the process with the device still current, and answers from the last exit hook.
pub fn exit<V: Vendor>(rig: &'static Rig<V>, memory: Span) -> Result<Answer> {
    rig.register(memory)?;
    LAST_WORDS.get_or_init(|| Box::new(move || tell(&Answer::of(rig.unregister(memory)))));
    std::process::exit(0)
}
