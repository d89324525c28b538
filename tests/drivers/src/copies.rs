//! The model's copies, and the faults in what they move.

use accelerator_api::{CopyOp, Direction, Error, HostRange, Result, Token};

use crate::fault;
use crate::memory::Memory;
use crate::queues::{self, Transfer};

const MIB: usize = 1 << 20;

/// Panics if the trait forbids `op`. Returns the pinned memory that holds its host's end.
fn validate(memory: &Memory, op: &CopyOp) -> Option<HostRange> {
    let device = (op.memory.0 + op.offset) as usize;
    let allocation = memory.allocations.range(..=device).next_back();
    let (start, size) = allocation.expect("an allocation");
    assert!(device + op.host.len() <= start + size, "out of bounds");
    let Some(whole) = memory.pinned_in(op.host.start(), op.host.end()) else {
        assert!(op.token == Token::NONE || fault("host-alloc-is-pageable"));
        return None;
    };
    assert!(
        whole.start() <= op.host.start() && op.host.end() <= whole.end(),
        "across a border"
    );
    assert_eq!(op.token, Token(!whole.start() as u64));
    Some(whole)
}

/// What a single copy or one entry of a batch moves.
fn transfer(memory: &Memory, upload: bool, op: &CopyOp, pinned: Option<HostRange>) -> Transfer {
    let (mut host, mut len, mut offset) = (op.host.start(), op.host.len(), op.offset);
    if let Some(whole) = pinned {
        if let Some(old) = memory.first_contents.get(&whole).filter(|_| upload) {
            host = old.as_ptr() as usize + (host - whole.start());
        }
        if fault("host-offset-cut-to-32-bits") {
            host = whole.start() + (host - whole.start()) as u32 as usize;
        }
    }
    if fault("copy-drops-tail") {
        len -= len % 4;
    }
    if fault("long-copy-drops-last-chunk") && len > 8 * MIB {
        len -= len % (8 * MIB);
    }
    if fault("length-cut-to-32-bits") {
        len = len as u32 as usize;
    }
    if fault("download-overruns") && !upload {
        len = (len.next_multiple_of(4)).min(op.host.end().next_multiple_of(4096) - host);
    }
    if !upload && (memory.ignores_downloads.iter()).any(|it| (it.start()..it.end()).contains(&host))
    {
        len = 0;
    }
    if fault("upload-ignores-offset") && upload {
        offset = 0;
    }
    if fault("offset-cut-to-32-bits") {
        offset = (offset as u32).into();
    }
    let device = (op.memory.0 + offset) as usize;
    let (from, to) = match upload != fault("copy-swaps-direction") {
        true => (host, device),
        false => (device, host),
    };
    Transfer { from, to, len }
}

pub fn copy(memory: &mut Memory, stream: u64, direction: Direction, op: &CopyOp) -> Result<()> {
    let (upload, pinned) = (direction == Direction::Upload, validate(memory, op));
    if fault("needs-pinned-memory") && pinned.is_none() {
        return Err(Error::unsupported("modelCopy"));
    }
    let mut transfer = transfer(memory, upload, op, pinned);
    if (fault("small-copies-jump-the-queue") && transfer.len <= 256)
        || (fault("pageable-copies-jump-the-queue") && pinned.is_none())
    {
        transfer.run();
        return Ok(());
    }
    if fault("small-uploads-read-at-once") && upload && transfer.len <= 1024 {
        transfer = transfer.snapshot();
    }
    if fault("uploads-share-a-bounce-buffer") && upload && pinned.is_none() && transfer.len <= MIB {
        memory.bounce.resize(MIB, 0);
        let to = memory.bounce.as_mut_ptr() as usize;
        Transfer { to, ..transfer }.run();
        transfer.from = to;
    }
    queues::submit(stream, &[transfer], false);
    Ok(())
}

pub fn copy_batch(memory: &Memory, stream: u64, direction: Direction, ops: &[CopyOp]) {
    let upload = direction == Direction::Upload;
    let count = match ops.len() {
        count if fault("batch-drops-last") => count - 1,
        count if fault("batch-stops-at-1024") => count.min(1024),
        count if fault("batch-count-cut-to-16-bits") => count as u16 as usize,
        count => count,
    };
    let first = validate(memory, &ops[0]);
    let mut transfers: Vec<Transfer> = Vec::new();
    for (index, mut op) in ops[..count].iter().copied().enumerate() {
        let pinned = validate(memory, &op);
        if let (true, Some(first), Some(own)) = (fault("batch-uses-first-token"), first, pinned) {
            // An entry that does not fit the first registration is spared, so nothing crashes.
            let start = first.start() + (op.host.start() - own.start());
            let moved = HostRange::new(start as *const u8, op.host.len());
            op.host = moved
                .filter(|it| it.end() <= first.end())
                .unwrap_or(op.host);
        }
        if fault("batch-uses-first-allocation") {
            let room = memory.allocations.get(&(ops[0].memory.0 as usize));
            if room.is_some_and(|&room| op.offset as usize + op.host.len() <= room) {
                op.memory = ops[0].memory;
            }
        }
        let follows = |before: &CopyOp| {
            (before.host.end(), before.token, before.memory)
                == (op.host.start(), op.token, op.memory)
                && op.offset >= before.offset + before.host.len() as u64
        };
        match transfers.last_mut() {
            Some(last) if fault("batch-joins-host-neighbours") && follows(&ops[index - 1]) => {
                last.len += op.host.len();
            }
            _ => transfers.push(transfer(memory, upload, &op, pinned)),
        }
    }
    // The entries may run in any order.
    transfers.reverse();
    match fault("batch-jumps-the-queue") {
        true => transfers.into_iter().for_each(Transfer::run),
        false => queues::submit(stream, &transfers, true),
    }
}
