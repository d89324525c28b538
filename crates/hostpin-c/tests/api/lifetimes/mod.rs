//! Random nests of regions, sharers, blocks, fences, copies, stalls and drops, through Rust and C,
//! against a model of when memory may go. `LIFETIME_SEEDS` sets how many programs are run.

mod memory;

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use fastrand::Rng;
use hostpin::{Accelerator, Fence, Stream, StreamFence};
use hostpin_c::*;
use hostpin_testkit::{Isolated, Sim, Vendor, wait_until};
use memory::{Device, Handle, at, ok};

/// Ranges are counted in these, so that they often nest, touch and coincide.
const UNIT: usize = 1024;
const ARENA: usize = 48 * UNIT;
const STEPS: usize = 150;

#[derive(Debug, PartialEq)]
enum Kind {
    /// The pool shows that it has released a block by handing out its bytes again.
    Block,
    /// hostpin maps it, and the simulator knows whether it is still pinned.
    Mapped,
    /// The counter says how often its owner has been dropped.
    Lent,
    Raw,
}

struct Piece {
    kind: Kind,
    range: Range<usize>,
    handle: Option<Handle>,
    releases: Arc<AtomicUsize>,
    /// It must not be released before these have passed: its own fences, and its copies' ends.
    needs: Vec<Arc<dyn Fence>>,
}

struct Model {
    rng: Rng,
    sim: Sim,
    device: Device,
    arena: usize,
    on_device: u64,
    streams: [Stream; 2],
    pieces: Vec<Piece>,
    gates: Vec<Arc<AtomicBool>>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Piece {
    fn is_needed(&self) -> bool {
        self.handle.is_some() || !self.needs.iter().all(|fence| fence.has_passed())
    }
}

impl Model {
    fn step(&mut self) {
        let (in_c, len) = (self.rng.bool(), self.rng.usize(1..12) * UNIT);
        let live: Vec<_> = (0..self.pieces.len())
            .filter(|&it| self.pieces[it].handle.is_some())
            .collect();
        let chosen = self.rng.choice(live);
        let stream = self.streams[self.rng.usize(..2)].clone();
        match (self.rng.usize(..20), chosen) {
            (0..2, _) => self.add_new(Kind::Block, self.device.block(len, in_c)),
            (2, _) => self.add_new(Kind::Mapped, self.device.region(len)),
            (3..5, _) | (_, None) => self.nest(self.arena..self.arena + ARENA, in_c),
            (5..8, Some(piece)) => self.nest(self.pieces[piece].range.clone(), in_c),
            (8..10, Some(piece)) => self.fence(piece),
            (10..13, Some(piece)) => self.copy(piece, &stream, in_c),
            (13..17, Some(piece)) => self.end(piece),
            (17, _) => self.sim.hold(stream.raw_handle().unwrap() as usize),
            (18, _) => self
                .gates
                .iter()
                .filter(|_| self.rng.bool())
                .for_each(|gate| gate.store(true, SeqCst)),
            _ if in_c => hostpin::trim().unwrap(),
            _ => self.settle(),
        }
        self.assert_nothing_went_early();
    }

    fn part_of(&mut self, whole: &Range<usize>) -> Range<usize> {
        let [one, other] = [(); 2].map(|()| self.rng.usize(..whole.len() / UNIT));
        whole.start + one.min(other) * UNIT..whole.start + (one.max(other) + 1) * UNIT
    }

    fn add(&mut self, kind: Kind, range: Range<usize>, handle: Handle, releases: Arc<AtomicUsize>) {
        self.pieces.push(Piece {
            kind,
            range,
            handle: Some(handle),
            releases,
            needs: Vec::new(),
        });
    }

    /// Adds memory that hostpin has just handed out, which nothing else may still need.
    fn add_new(&mut self, kind: Kind, (handle, range): (Handle, Range<usize>)) {
        for old in self.pieces.iter().filter(|old| overlap(&old.range, &range)) {
            assert!(
                !old.is_needed(),
                "{:?} memory at {:x?} was handed out again",
                old.kind,
                old.range
            );
        }
        self.add(kind, range, handle, Arc::default());
    }

    fn nest(&mut self, within: Range<usize>, in_c: bool) {
        let (range, releases) = (self.part_of(&within), Arc::default());
        // The raw pair knows a registration only by its start, so no two get the same.
        let taken = self
            .pieces
            .iter()
            .any(|it| it.kind == Kind::Raw && it.range.start == range.start);
        let (kind, handle) = match self.rng.usize(..5) {
            0 if !taken => (Kind::Raw, self.device.register(&range)),
            _ => (Kind::Lent, self.device.lend(&range, &releases, in_c)),
        };
        if let Some(handle) = handle {
            self.add(kind, range, handle, releases);
        }
    }

    fn fence(&mut self, piece: usize) {
        let (piece, gate) = (&mut self.pieces[piece], Arc::new(AtomicBool::new(false)));
        if self
            .device
            .fence(piece.handle.as_ref().unwrap(), piece.range.start, &gate)
        {
            self.gates.push(gate.clone());
            piece.needs.push(Arc::new(move || gate.load(SeqCst)));
        }
    }

    /// Uploads a part of `piece` by its address, and forgets the transfer.
    fn copy(&mut self, piece: usize, stream: &Stream, in_c: bool) {
        let (range, gpu) = (
            self.part_of(&self.pieces[piece].range.clone()),
            self.device.rust,
        );
        let (host, len) = (at(range.start), range.len());
        // The copy is running for as long as this has not passed. A mark behind the copy would not
        // do, since it may pass later than hostpin's own.
        let before: StreamFence = stream.fence();
        // SAFETY: the piece is live, nothing writes to it, and the device's memory is never freed.
        unsafe {
            if in_c {
                let stream = at(stream.raw_handle().unwrap() as usize).cast();
                ok(hostpin_upload(
                    self.device.c,
                    stream,
                    host.cast(),
                    self.on_device,
                    len,
                    ptr::null_mut(),
                ));
            } else {
                let ends = (
                    gpu.borrow_host(host, len),
                    gpu.borrow_device(self.on_device, len),
                );
                drop(stream.upload(ends.0.unwrap(), ends.1.unwrap()).unwrap());
            }
        }
        let under = |it: &&mut Piece| {
            it.kind != Kind::Raw && it.handle.is_some() && overlap(&it.range, &range)
        };
        for piece in self.pieces.iter_mut().filter(under) {
            piece.needs.push(Arc::new(before.clone()));
        }
    }

    fn end(&mut self, piece: usize) {
        // The raw pair's caller must wait for its copies itself.
        if self.pieces[piece].kind == Kind::Raw {
            self.run_streams();
        }
        let (piece, close) = (&mut self.pieces[piece], self.rng.usize(..3) == 0);
        piece.handle = self.device.end(piece.handle.take().unwrap(), close);
        if close && piece.kind == Kind::Lent {
            assert_eq!(
                piece.releases.load(SeqCst),
                usize::from(piece.handle.is_none())
            );
        }
    }

    fn run_streams(&self) {
        self.sim.release_all();
        self.sim.drain();
    }

    fn assert_nothing_went_early(&self) {
        for piece in &self.pieces {
            // A piece that is not needed never becomes so, and so its state is read first.
            let gone = piece.releases.load(SeqCst) > 0 || !self.sim.is_pinned(piece.range.start);
            assert!(
                !gone || !piece.is_needed(),
                "{:?} memory at {:x?} went early",
                piece.kind,
                piece.range
            );
        }
        assert_eq!(self.sim.take_violations(), [""; 0]);
    }

    /// Lets all work end. Whatever no live handle shares a byte with must then have gone.
    fn settle(&mut self) {
        self.gates
            .drain(..)
            .for_each(|gate| gate.store(true, SeqCst));
        self.run_streams();
        let has_sharer = |piece: &Piece| {
            self.pieces
                .iter()
                .any(|it| it.handle.is_some() && overlap(&it.range, &piece.range))
        };
        let kept =
            |it: &Piece| it.kind == Kind::Lent && it.releases.load(SeqCst) != 1 && !has_sharer(it);
        wait_until("every owner without a user to be dropped once", || {
            hostpin::trim().unwrap();
            !self.pieces.iter().any(kept)
        });
    }

    fn finish(&mut self) {
        while let Some(piece) = self.pieces.iter().position(|it| it.handle.is_some()) {
            self.run_streams();
            self.pieces[piece].handle = self
                .device
                .end(self.pieces[piece].handle.take().unwrap(), false);
            self.assert_nothing_went_early();
        }
        self.settle();
        wait_until("all memory to be unpinned and refunded", || {
            hostpin::trim().unwrap();
            self.sim.registered_bytes() == 0 && hostpin::stats().unwrap().budget.charged_bytes == 0
        });
        self.pieces.clear();
    }
}

#[test]
fn nothing_is_released_early_or_kept_for_ever() {
    let seeds = std::env::var("LIFETIME_SEEDS").map_or(40, |count| count.parse().unwrap());
    let process = Isolated::new()
        .simulator(Vendor::Cuda)
        .sim_settings("report_leaks:0");
    process.env("HOSTPIN_CONF", "pin:require").run(|| {
        let (sim, rust, mut c) = (
            Sim::load(Vendor::Cuda),
            Accelerator::open("cuda").unwrap(),
            ptr::null_mut(),
        );
        // SAFETY: the name is text, and the result may be written.
        ok(unsafe { hostpin_accelerator_open(c"cuda".as_ptr(), &mut c) });
        let mut model = Model {
            rng: Rng::new(),
            sim,
            device: Device { rust, c },
            arena: vec![1_u8; ARENA].leak().as_ptr().expose_provenance(),
            on_device: sim.alloc_device(ARENA) as u64,
            streams: [(); 2].map(|()| rust.stream().unwrap()),
            pieces: Vec::new(),
            gates: Vec::new(),
        };
        for seed in 0..seeds {
            println!("seed {seed}");
            model.rng.seed(seed);
            (0..STEPS).for_each(|_| model.step());
            model.finish();
        }
    });
}
