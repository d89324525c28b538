//! Finds the records around an address. They may nest, overlap or be equal.
//!
//! Records are ordered by their start, in one map for each class of length. A record that reaches
//! an address starts less than its class's longest length before it, so a search looks only that
//! far back, however many records there are.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::RwLock;

use super::{Kind, Record};
use crate::base::sync::per_thread;

/// Each class holds lengths that are 16 times as long as those of the one before.
const CLASS_BITS: u32 = 4;
const CLASSES: usize = (usize::BITS / CLASS_BITS) as usize;
const RECENT_BITS: u32 = 10;

struct Index {
    /// The keys are a record's start and its serial number.
    classes: [BTreeMap<(usize, u64), Arc<Record>>; CLASSES],
    serial: u64,
}

static INDEX: RwLock<Index> = RwLock::new(Index {
    classes: [const { BTreeMap::new() }; CLASSES],
    serial: 0,
});

per_thread! {
    /// The blocks that this thread has asked for lately, by a hash of their start. A record found here
    /// may be stale, and says so itself. This spares most frees the index's lock.
    static RECENT: RefCell<Vec<Option<Arc<Record>>>> = const { RefCell::new(Vec::new()) }
}

/// A record with no bytes is filed as if it had one, so that its start finds it.
fn class_of(record: &Record) -> usize {
    (record.capacity.max(1).ilog2() / CLASS_BITS) as usize
}

/// Makes `record` findable until it is released, unless it is already.
pub(crate) fn insert(record: &Arc<Record>) {
    if !record.is_indexed() {
        let mut index = INDEX.write();
        index.serial += 1;
        let serial = index.serial;
        record.serial.store(serial, Ordering::Relaxed);
        index.classes[class_of(record)].insert((record.start, serial), Arc::clone(record));
    }
}

pub(super) fn remove(record: &Record) {
    let serial = record.serial.load(Ordering::Relaxed);
    if serial != 0 {
        INDEX.write().classes[class_of(record)].remove(&(record.start, serial));
    }
}

/// The records that share a byte with `range`, oldest first.
pub(crate) fn overlapping(range: Range<usize>) -> Vec<Arc<Record>> {
    let mut found = Vec::new();
    for (class, records) in (1..).zip(&INDEX.read().classes) {
        if !records.is_empty() {
            let longest = usize::MAX >> (usize::BITS - class * CLASS_BITS);
            let near = records.range((range.start.saturating_sub(longest), 0)..(range.end, 0));
            let reaches = |it: &&Arc<Record>| it.start + it.capacity.max(1) > range.start;
            found.extend(near.map(|(_, record)| record).filter(reaches).cloned());
        }
    }
    found.sort_unstable_by_key(|record| record.serial.load(Ordering::Relaxed));
    found
}

/// The records that contain `address`, oldest first.
pub(crate) fn at(address: usize) -> Vec<Arc<Record>> {
    overlapping(address..address.saturating_add(1))
}

/// Gives the first answer that `ask` has for a block at `address`. It must not call a user's code.
#[inline(always)]
pub(crate) fn ask_blocks<R>(address: usize, ask: impl Fn(&Arc<Record>) -> Option<R>) -> Option<R> {
    let ask_recent = |recent: &RefCell<Vec<Option<Arc<Record>>>>| {
        let recent = recent.try_borrow().ok()?;
        ask((recent.get(slot_of(address))?.as_ref()).filter(|it| it.start == address)?)
    };
    match RECENT.try_with(ask_recent) {
        Ok(Some(answer)) => Some(answer),
        _ => ask_all_blocks(address, ask),
    }
}

#[inline(never)]
fn ask_all_blocks<R>(address: usize, ask: impl Fn(&Arc<Record>) -> Option<R>) -> Option<R> {
    let ask = |it: Arc<Record>| (it.kind == Kind::Block).then(|| Some((ask(&it)?, it)))?;
    let (answer, block) = (newest_starting_at(address).and_then(ask))
        .or_else(|| at(address).into_iter().find_map(ask))?;
    // A thread that is ending remembers nothing.
    let _ = RECENT.try_with(|recent| {
        let (mut recent, slot) = (recent.borrow_mut(), slot_of(block.start));
        recent.resize(1 << RECENT_BITS, None);
        recent[slot] = Some(block);
    });
    Some(answer)
}

/// Has what this thread remembers freed when it ends. A thread that first asks for a block in one of
/// its destructors would be too late to arrange that.
pub(crate) fn watch_this_thread() {
    let _ = RECENT.try_with(|_| ());
}

/// Most questions are about a block's start, and a block is the shortest record there.
fn newest_starting_at(address: usize) -> Option<Arc<Record>> {
    INDEX.read().classes.iter().find_map(|records| {
        let (key, record) = records.range(..(address, u64::MAX)).next_back()?;
        (key.0 == address).then(|| Arc::clone(record))
    })
}

#[inline]
fn slot_of(start: usize) -> usize {
    ((start as u64 >> 6).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize
}
