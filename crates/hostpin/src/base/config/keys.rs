//! Each key of the settings: how its value is read and written.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::syntax::{Word, quote};
use super::{Config, Percent, invalid};
use crate::base::{ErrorKind, Result, parse_size};

/// PyTorch's keys, which [`read`] accepts beside ours.
pub(super) const PYTORCH: [&str; 8] = [
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_use_background_threads",
    "pinned_free_catch_all",
];

/// The keys of PyTorch's device allocators, which [`read`] passes over whatever their values.
const PYTORCH_DEVICE: [&str; 12] = [
    "backend",
    "expandable_segments",
    "garbage_collection_threshold",
    "graph_capture_record_stream_reuse",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "roundup_power2_divisions",
    "throw_on_cudamalloc_oom",
];

pub(super) fn set(config: &mut Config, key: &str, value: &Word) -> Result<()> {
    read(config, key, value).map_err(|error| {
        let key = key.escape_debug();
        error.with_kind(ErrorKind::InvalidSetting).context(key)
    })
}

fn read(config: &mut Config, key: &str, value: &Word) -> Result<()> {
    let text = value.text.trim();
    match key {
        "pin" => config.pin = text.parse()?,
        "budget" => (config.budget, config.budget_share) = size_or_share("auto", text)?,
        "node_budget" => {
            (config.node_budget, config.node_budget_share) = size_or_share("none", text)?
        }
        "ledger" => config.ledger = switch(text)?,
        "ranks" => config.ranks = unless("auto", text, count)?,
        "threads" => config.threads = unless("auto", text, count)?,
        "huge_pages" => config.huge_pages = switch(text)?,
        "numa" => config.numa = text.parse()?,
        "wipe_on_fork" => config.wipe_on_fork = switch(text)?,
        "share_on_fork" => config.share_on_fork = switch(text)?,
        "reserve" => config.reserve = parse_size(text)?,
        "max_cached" => config.max_cached = unless("none", text, parse_size)?,
        "vendor_alloc" => config.vendor_alloc = switch(text)?,
        "staging" => config.staging = parse_size(text)?,
        "max_batch" => config.max_batch = count(text)?,
        "trace" => config.trace = path(value),
        "sysroot" => config.sysroot = path(value),
        "pinned_use_cuda_host_register" | "pinned_use_hip_host_register" => {
            config.vendor_alloc = !switch(text)?;
        }
        "pinned_num_register_threads" => config.threads = Some(count(text)?),
        "pinned_reserve_segment_size_mb" => config.reserve = mebibytes(text)?,
        "pinned_max_cached_size_mb" => config.max_cached = Some(mebibytes(text)?),
        "pinned_max_round_threshold_mb" => _ = mebibytes(text)?,
        "pinned_use_background_threads" | "pinned_free_catch_all" => _ = switch(text)?,
        _ if PYTORCH_DEVICE.contains(&key) => {}
        _ => {
            let ours = values(config).map(|(key, _)| key).join(", ");
            let theirs = PYTORCH.join(", ");
            return Err(invalid(format!(
                "unknown setting; the keys are {ours}, and PyTorch's {theirs}"
            )));
        }
    }
    Ok(())
}

pub(super) fn show(config: &Config) -> String {
    values(config)
        .map(|(key, value)| format!("{key}:{value}"))
        .join(",")
}

fn values(config: &Config) -> [(&'static str, String); 17] {
    let or = |word: &str, value: Option<String>| value.unwrap_or_else(|| word.to_owned());
    let budget = |size: Option<u64>, share: Option<Percent>| {
        size.map(exact_size).or(share.map(|it| it.to_string()))
    };
    let quoted = |path: &Path| quote(&path.to_string_lossy());
    [
        ("pin", config.pin.to_string()),
        (
            "budget",
            or("auto", budget(config.budget, config.budget_share)),
        ),
        ("ranks", or("auto", config.ranks.map(|n| n.to_string()))),
        ("threads", or("auto", config.threads.map(|n| n.to_string()))),
        ("huge_pages", config.huge_pages.to_string()),
        ("numa", config.numa.to_string()),
        ("wipe_on_fork", config.wipe_on_fork.to_string()),
        ("reserve", exact_size(config.reserve)),
        ("max_cached", or("none", config.max_cached.map(exact_size))),
        ("vendor_alloc", config.vendor_alloc.to_string()),
        ("staging", exact_size(config.staging)),
        ("max_batch", config.max_batch.to_string()),
        ("trace", or("none", config.trace.as_deref().map(quoted))),
        ("sysroot", or("none", config.sysroot.as_deref().map(quoted))),
        (
            "node_budget",
            or("none", budget(config.node_budget, config.node_budget_share)),
        ),
        ("ledger", config.ledger.to_string()),
        ("share_on_fork", config.share_on_fork.to_string()),
    ]
}

/// The size in the largest unit that loses nothing.
fn exact_size(bytes: u64) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    match units.find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

fn unless<T>(unset: &str, text: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    (!text.eq_ignore_ascii_case(unset))
        .then(|| parse(text))
        .transpose()
}

fn size_or_share(unset: &str, text: &str) -> Result<(Option<u64>, Option<Percent>)> {
    Ok(match text.ends_with('%') {
        true => (None, Some(text.parse()?)),
        false => (unless(unset, text, parse_size)?, None),
    })
}

fn path(value: &Word) -> Option<PathBuf> {
    (value.quoted || !value.text.eq_ignore_ascii_case("none")).then(|| PathBuf::from(&value.text))
}

fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(invalid(format!("{text:?} is not true or false"))),
    }
}

fn count<T: FromStr>(text: &str) -> Result<T> {
    text.parse()
        .map_err(|_| invalid(format!("{text:?} is not a whole number in range")))
}

fn mebibytes(text: &str) -> Result<u64> {
    let bytes = count::<u64>(text)?.checked_mul(1 << 20);
    bytes.ok_or_else(|| invalid(format!("{text} MiB is too large")))
}
