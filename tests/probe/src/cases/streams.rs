//! Cases about copies, calls that wait for them, and graph capture.

use std::thread;

use accelerator_api::{Capabilities, CopyOp, Direction, Error, ErrorKind, HostRange};
use accelerator_api::{MemoryHandle, Result, Token};
use accelerator_runtime::{Event, Status, Stream, Vendor, call, numbers};

use crate::Driver;
use crate::answer::Answer;
use crate::rig::{Rig, Span};

pub const COPY_LEN: usize = 4 << 20;
/// How many copies keep the stream busy in each trial. The last takes 20 ms at 50 GB/s.
pub const TRIALS: [usize; 4] = [32, 64, 128, 256];
const CAPTURE_MODE_GLOBAL: u32 = 0;

pub fn copy<V: Vendor>(rig: &Rig<V>, source: Span) -> Result<Answer> {
    let uploader = rig.uploader(source)?;
    Ok(Answer::of(uploader.queue(1).and_then(|()| uploader.wait())))
}

/// The longest batch that hostpin sends by default, several times without a wait. Much longer
/// ones are reported to hang a device, and are not tried.
pub fn batch<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    const COPIES: usize = 1024;
    const BLOCK: usize = COPY_LEN / COPIES;
    let offered = rig.vendor.device_info(rig.ordinal)?.capabilities;
    if !offered.contains(Capabilities::BATCH_COPIES) {
        return Ok(Answer::not_observed("the driver makes no batch calls here"));
    }
    let source = rig.registered(COPY_LEN)?;
    source.fill(7);
    let uploader = rig.uploader(source)?;
    let op = |index: usize| {
        let block = HostRange::new(source.part(index * BLOCK, BLOCK).start().cast(), BLOCK)?;
        let (memory, offset) = (MemoryHandle(uploader.target), (COPIES - 1 - index) * BLOCK);
        Some(CopyOp::new(block, Token::NONE, memory, offset as u64))
    };
    let ops: Vec<_> = (0..COPIES).filter_map(op).collect();
    // SAFETY: each block lies within both ends, which last for ever, as the stream does.
    let send = |_| unsafe { (rig.vendor).copy_batch(Direction::Upload, &ops, uploader.stream) };
    Ok(
        match (0..10).try_for_each(send).and_then(|()| uploader.fetch()) {
            Ok(back) if back.count(7) == COPY_LEN => Answer::new("every byte arrives", ""),
            Ok(_) => Answer::new("bytes are lost", ""),
            Err(why) => Answer::of(Err(why)),
        },
    )
}

/// Whether `act`, on what `prepare` gives, returns while an unrelated stream is still busy.
///
/// One trial in which it does is proof. The copies may also end during a call by chance, so it is
/// said to wait only after every trial.
pub fn waits<V: Vendor, T>(
    rig: &Rig<V>,
    prepare: impl Fn() -> Result<T>,
    act: impl Fn(T) -> Result<()>,
) -> Result<Answer> {
    let uploader = rig.uploader(rig.registered(COPY_LEN)?)?;
    let mut answer = Answer::not_observed("the copies ended before the call began");
    for copies in TRIALS {
        let subject = prepare()?;
        uploader.queue(copies)?;
        if uploader.is_busy()? {
            act(subject)?;
            if uploader.is_busy()? {
                return uploader.wait().map(|()| Answer::new("does not wait", ""));
            }
            answer = Answer::new("waits", "");
        }
    }
    Ok(answer)
}

/// Puts the calling thread in relaxed capture mode.
pub fn relax<V: Vendor>(rig: &Rig<V>) -> Result<()> {
    let mut mode = numbers::CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is readable and writable.
    unsafe {
        call!(
            &rig.vendor,
            rig.vendor.calls().exchange_capture_mode,
            &mut mode
        )
    }
}

/// Asks with `ask` about an event that has fired, while the stream that had it is being captured.
pub fn earlier_event<V: Vendor>(
    rig: &Rig<V>,
    ask: impl FnOnce(Event) -> Result<()> + Send,
) -> Result<Answer> {
    let uploader = rig.uploader(rig.registered(COPY_LEN)?)?;
    uploader.queue(1).and_then(|()| uploader.wait())?;
    capturing(rig, uploader.stream, || {
        relax(rig).and_then(|()| ask(uploader.event))
    })
}

pub fn default_stream<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let (vendor, blocking) = (&rig.vendor, rig.stream_with(0)?);
    // SAFETY: the default stream is always live, and the result is writable.
    let ask = || unsafe { call!(vendor, vendor.calls().is_capturing, Stream(0), &mut 0) };
    capturing(rig, blocking, ask)
}

/// Runs `act` on another thread while this one captures a new stream in global mode.
pub fn in_capture<V: Vendor>(
    rig: &Rig<V>,
    act: impl FnOnce() -> Result<()> + Send,
) -> Result<Answer> {
    capturing(rig, rig.stream()?, act)
}

fn capturing<V: Vendor>(
    rig: &Rig<V>,
    stream: Stream,
    act: impl FnOnce() -> Result<()> + Send,
) -> Result<Answer> {
    let (begin_name, end_name) = match rig.driver {
        Driver::Cuda => ("cuStreamBeginCapture_v2", "cuStreamEndCapture"),
        Driver::Rocm => ("hipStreamBeginCapture", "hipStreamEndCapture"),
        Driver::Supa => return Ok(Answer::not_observed("SUPA's capture calls are not public")),
    };
    let mut graph = 0;
    // SAFETY: the signatures are those of both vendors' headers, and the stream lasts for ever.
    let end = unsafe {
        let begin = rig.symbol::<unsafe extern "C" fn(Stream, u32) -> Status>(&[begin_name])?;
        let end = rig.symbol::<unsafe extern "C" fn(Stream, *mut u64) -> Status>(&[end_name])?;
        rig.vendor
            .check(begin_name, begin(stream, CAPTURE_MODE_GLOBAL))?;
        end
    };
    let acted = thread::scope(|scope| scope.spawn(|| rig.on_device(|| Ok(act()))).join());
    let acted = acted.map_err(|_| Error::new(ErrorKind::Panicked, ""))??;
    // SAFETY: the stream is live, and `graph` is writable.
    Ok(
        Answer::of(acted).then(match unsafe { end(stream, &mut graph) } {
            0 => "the capture survives",
            _ => "the capture is spoiled",
        }),
    )
}
