//! The offload engine.

mod faults;
mod options;
mod order;
mod trips;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hostpin::offload::{Engine, Options, Ticket};
use hostpin::{Accelerator, DeviceBuffer, DeviceMemory, DeviceSpan, Stream};
use hostpin_testkit::{Isolated, Sim, Vendor, wait_until};

const LEN: usize = 64 << 10;

/// An engine, and a stream that stands for the caller's compute.
struct Rig {
    gpu: Accelerator,
    engine: Engine,
    compute: Stream,
}

/// Device memory that tells when it is dropped, as a framework's would be freed.
struct Watched {
    memory: DeviceBuffer<u8>,
    dropped: Dropped,
}

#[derive(Clone, Default)]
struct Dropped(Arc<AtomicBool>);

impl Dropped {
    fn get(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.dropped.0.store(true, Ordering::SeqCst);
    }
}

// SAFETY: it owns the buffer.
unsafe impl DeviceMemory for Watched {
    fn span(&self) -> DeviceSpan {
        self.memory.span()
    }
}

fn pattern(seed: u8, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ seed).collect()
}

impl Rig {
    fn new(options: Options) -> Self {
        let gpu = Accelerator::auto().expect("a driver");
        Self {
            gpu,
            engine: Engine::new(&gpu, options).expect("an engine"),
            compute: gpu.stream().expect("a stream"),
        }
    }

    fn empty(&self, len: usize) -> hostpin::Result<Watched> {
        Ok(Watched {
            memory: self.gpu.alloc_device(len)?,
            dropped: Dropped::default(),
        })
    }

    fn filled(&self, seed: u8, len: usize) -> Watched {
        let memory = self.empty(len).expect("device memory");
        let copy = self.compute.upload_slice(&pattern(seed, len), memory, 0);
        copy.expect("an upload").wait().expect("its end")
    }

    fn offload(&self, memory: Watched) -> (Ticket<Watched>, Dropped) {
        let dropped = memory.dropped.clone();
        let ticket = self.engine.offload(memory, &self.compute);
        (ticket.expect("an offload"), dropped)
    }

    /// A ticket whose data is on the host alone.
    fn away(&self, seed: u8) -> Ticket<Watched> {
        let (ticket, _) = self.offload(self.filled(seed, LEN));
        self.engine.synchronize().expect("the offload's end");
        ticket
    }

    #[track_caller]
    fn check<D: DeviceMemory>(&self, memory: D, seed: u8) {
        let mut bytes = vec![0; memory.span().len()];
        let read = self.compute.download_slice(memory, 0, &mut bytes);
        read.expect("a download");
        assert!(bytes == pattern(seed, bytes.len()), "the data changed");
    }

    #[track_caller]
    fn check_ticket(&self, ticket: Ticket<Watched>, seed: u8) {
        let memory = ticket.restore_with(&self.compute, |len| self.empty(len));
        self.check(memory.expect("a restore"), seed);
    }
}

/// The handles of the latest rig's streams: for offloads, for prefetches, and for compute.
fn streams(sim: &Sim) -> [usize; 3] {
    *sim.streams().last_chunk().expect("three streams")
}

/// Runs `body` on each simulator, and then expects nothing to be left on it.
fn on_simulators(body: impl Fn(&Sim)) {
    for vendor in Vendor::ALL.into_iter().chain([Vendor::Npu]) {
        Isolated::new().simulator(vendor).run(|| {
            let sim = Sim::load(vendor);
            body(&sim);
            wait_until("everything is released", || {
                hostpin::trim().expect("a trim");
                sim.live() == Default::default()
            });
            sim.assert_clean();
        });
    }
}

fn on_every_driver(body: impl Fn()) {
    Isolated::new().run(&body);
    on_simulators(|_| body());
}
