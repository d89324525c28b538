//! Cases about how the vendor waits, and what has to wait with it.

use std::ffi::c_char;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use accelerator_api::{Error, ErrorKind, Result};
use accelerator_runtime::{Event, Status, Vendor, call, numbers};

use super::streams::{COPY_LEN, TRIALS};
use crate::Driver;
use crate::answer::Answer;
use crate::rig::{Rig, Uploader};

const TOO_SOON: &str = "the copies ended before the call began";
/// These take 170 ms at 50 GB/s. Some kernels count a thread's time in steps of 10 ms.
const LONG_WAIT: (usize, usize) = (512, 16 << 20);

/// The vendor's own wait for an uploader's event, which a driver may leave out.
fn event_waiter<V: Vendor>(rig: &Rig<V>) -> Result<impl Fn(Event) -> Result<()>> {
    let name = match rig.driver {
        Driver::Cuda => "cuEventSynchronize",
        Driver::Rocm => "hipEventSynchronize",
        Driver::Supa => return Err(Error::unsupported("an event that sleeps")),
    };
    // SAFETY: the signature is that of both vendors' headers.
    let wait = unsafe { rig.symbol::<unsafe extern "C" fn(Event) -> Status>(&[name]) }?;
    // SAFETY: an uploader's event lasts for ever.
    Ok(move |event| rig.vendor.check(name, unsafe { wait(event) }))
}

/// How long this thread has run on a core.
fn thread_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Whether `wait` keeps the thread's core busy.
fn spins<V: Vendor>(
    rig: &Rig<V>,
    event_flags: u32,
    wait: impl FnOnce(&Uploader<'_, V>) -> Result<()>,
) -> Result<Answer> {
    let mut uploader = rig.uploader(rig.registered(LONG_WAIT.1)?)?;
    uploader.event = rig.event(event_flags)?;
    let answer = |spins, detail| Answer::new(if spins { "spins" } else { "sleeps" }, detail);
    type Figure = unsafe extern "C" fn(*const c_char) -> i64;
    // SAFETY: only a simulator has the function, and it takes a figure's name.
    if let Ok(figure) = unsafe { rig.symbol::<Figure>(&["hostpin_sim_get"]) } {
        // A simulator never spins, and counts the waits in which its vendor would.
        uploader.queue(1).and_then(|()| wait(&uploader))?;
        // SAFETY: the name is terminated.
        let count = unsafe { figure(c"spinning_waits".as_ptr()) };
        return Ok(answer(count > 0, String::new()));
    }
    uploader.queue(LONG_WAIT.0)?;
    let (began, before) = (Instant::now(), thread_time());
    wait(&uploader)?;
    let (waited, used) = (began.elapsed(), thread_time().saturating_sub(before));
    Ok(match waited < Duration::from_millis(10) {
        true => Answer::not_observed(TOO_SOON),
        false => answer(
            used > waited / 2,
            format!("busy for {used:.0?} of {waited:.0?}"),
        ),
    })
}

pub fn for_event<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let flags = numbers::EVENT_BLOCKING_SYNC | numbers::EVENT_NO_TIMING;
    let wait = event_waiter(rig)?;
    spins(rig, flags, |uploader| wait(uploader.event))
}

pub fn for_stream<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    spins(rig, 0, |uploader| uploader.wait())
}

/// Polls an event that another thread waits for. If polling blocks, its last call takes most of
/// the time.
pub fn query_meanwhile<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let (wait, uploader) = (event_waiter(rig)?, rig.uploader(rig.registered(COPY_LEN)?)?);
    let started = Barrier::new(2);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            started.wait();
            rig.on_device(|| wait(uploader.event))
        });
        let queued = uploader.queue(512).and_then(|()| uploader.is_busy());
        started.wait();
        if !queued? {
            return Ok(Answer::not_observed(TOO_SOON));
        }
        let began = Instant::now();
        let last_call = loop {
            thread::sleep(Duration::from_micros(200));
            let asked = Instant::now();
            if !uploader.is_busy()? {
                break asked.elapsed();
            }
        };
        let blocks = last_call > began.elapsed() / 2;
        (waiter.join()).map_err(|_| Error::new(ErrorKind::Panicked, ""))??;
        Ok(Answer::new(if blocks { "blocks" } else { "answers" }, ""))
    })
}

/// Afterwards the event is asked in the driver's way, which must not need the stream.
pub fn destroy_stream<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let (vendor, source) = (&rig.vendor, rig.registered(COPY_LEN)?);
    let mut answer = Answer::not_observed(TOO_SOON);
    for copies in TRIALS {
        let uploader = rig.uploader(source)?;
        uploader.queue(copies)?;
        if !uploader.is_busy()? {
            continue;
        }
        // SAFETY: the stream is not used again, and the event lasts for ever.
        let has_ended = unsafe {
            call!(vendor, vendor.calls().destroy_stream, uploader.stream)?;
            vendor.query_event(uploader.event)?
        };
        if !has_ended {
            return Ok(Answer::new("returns early", ""));
        }
        answer = Answer::new("waits", "");
    }
    Ok(answer)
}
