//! The exported functions through which a test sets and reads the simulator.

use std::sync::atomic::Ordering;

use crate::memory::{Kind, Region};
use crate::profile::calls;
use crate::state::{self, State};
use crate::stream::Origin;
use crate::{In, Out, call, capture, device, faults, lifecycle, settings};

const COUNTERS: [&str; 7] = [
    "largest_batch",
    "copies",
    "copied_bytes",
    "pageable_copies",
    "nonresident_pages",
    "overlaps",
    "spinning_waits",
];

/// Applies settings. Returns 0, or -1 if one makes no sense.
#[unsafe(no_mangle)]
unsafe extern "C" fn hostpin_sim_set(text: In<u8>) -> i32 {
    let refused = |setting| lifecycle::say(&format!("cannot understand `{setting}`"));
    settings::apply(&text.text())
        .map_err(refused)
        .map_or(-1, |()| 0)
}

/// Returns a figure, or -1 if there is none of that name.
#[unsafe(no_mangle)]
unsafe extern "C" fn hostpin_sim_get(name: In<u8>) -> i64 {
    figure(&name.text()).map_or(-1, |value| value as i64)
}

/// Writes a list's lines as `snprintf` would. Returns their whole length, or -1.
#[unsafe(no_mangle)]
unsafe extern "C" fn hostpin_sim_list(name: In<u8>, buffer: Out<u8>, room: usize) -> i64 {
    let Some(text) = list(&name.text()).map(|lines| lines.join("\n")) else {
        return -1;
    };
    // With no room, the caller only wants the length.
    let _ = buffer.set_text(room, &text);
    text.len() as i64
}

fn ours(state: &State, kind: Kind) -> impl Iterator<Item = &Region> {
    (state.memory.devices.values()).filter(move |region| region.kind == kind && !region.foreign)
}

/// What exists now, without what was made by playing a framework.
pub(crate) fn live(state: &State) -> [(&'static str, usize); 7] {
    let streams = state.streams.all.values();
    let streams = streams.filter(|stream| stream.origin == Origin::Created { foreign: false });
    [
        ("registrations", ours(state, Kind::Registered).count()),
        (
            "registered_bytes",
            ours(state, Kind::Registered).map(|r| r.len).sum(),
        ),
        ("host_allocations", ours(state, Kind::Host).count()),
        ("device_allocations", ours(state, Kind::Device).count()),
        ("managed_allocations", ours(state, Kind::Managed).count()),
        ("streams", streams.count()),
        ("events", state.streams.events.len()),
    ]
}

fn figure(name: &str) -> Option<usize> {
    let mut state = state::lock();
    Some(match name.split_once(':').unwrap_or((name, "")) {
        ("calls", pattern) => {
            let pattern = settings::call(pattern)?;
            let matching = calls().iter().filter(|call| call.matches(pattern));
            matching
                .map(|call| call.count.load(Ordering::Relaxed))
                .sum()
        }
        ("pinned", address) => {
            let region = state.memory.at_host(address.parse().ok()?);
            region.is_some_and(|r| r.kind != Kind::Managed).into()
        }
        ("host_bytes", "") => ours(&state, Kind::Host).map(|r| r.len).sum(),
        ("device_bytes", "") => ours(&state, Kind::Device).map(|r| r.len).sum(),
        ("violations", "") => {
            state.check_mappings();
            state.violations.len()
        }
        ("pending", "") => state.streams.pending(),
        ("waiting", "") => state.streams.waiters,
        ("blocked", "") => faults::BLOCKED.load(Ordering::SeqCst),
        ("injected", "") => faults::INJECTED.load(Ordering::Relaxed),
        ("current_device", "") => device::current()?,
        ("last_error", "") => call::peek_last_error() as usize,
        ("capture_mode", "") => capture::MODE.get() as usize,
        _ if COUNTERS.contains(&name) => state.counters.get(name).copied().unwrap_or(0),
        _ => live(&state).iter().find(|entry| entry.0 == name)?.1,
    })
}

fn list(name: &str) -> Option<Vec<String>> {
    let mut state = state::lock();
    let regions = |kind| {
        let line = |r: &Region| format!("{} {} {} {}", r.host, r.len, r.flags, r.device);
        state
            .memory
            .hosts
            .values()
            .filter(|r| r.kind == kind)
            .map(line)
            .collect()
    };
    Some(match name {
        "calls" => calls().iter().map(|call| call.symbol.to_owned()).collect(),
        "contexts" => state.contexts.iter().map(usize::to_string).collect(),
        "registrations" => regions(Kind::Registered),
        "host_allocations" => regions(Kind::Host),
        "managed_allocations" => regions(Kind::Managed),
        "streams" => (state.streams.all.iter())
            .filter(|(_, stream)| matches!(stream.origin, Origin::Created { .. }))
            .map(|(handle, _)| handle.to_string())
            .collect(),
        "advice" => state.advice.clone(),
        "violations" => {
            state.check_mappings();
            state.violations.clone()
        }
        _ => return None,
    })
}
