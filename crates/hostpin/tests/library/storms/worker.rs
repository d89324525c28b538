//! One thread's random work. Any call may fail, but whatever is reported as copied must be right.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use hostpin::offload::{Engine, Options};
use hostpin::{
    Backing, DeviceBuffer, DeviceMemory, DeviceSpan, Error, Failed, HostMemory, Part, PinOptions,
    Region, Stream,
};
use hostpin_testkit::wait_until;

use crate::rig::{KIB, Rig, pattern};

/// What the workers share.
pub struct Storm {
    pub rig: Rig,
    engine: Engine,
    operations: AtomicU64,
    verified: AtomicU64,
    errors: AtomicU64,
}

impl Storm {
    pub fn new(rig: Rig) -> Self {
        Self {
            rig,
            engine: Engine::new(&rig.gpu, Options::default().min_bytes(0)).unwrap(),
            operations: 0.into(),
            verified: 0.into(),
            errors: 0.into(),
        }
    }

    pub fn operations(&self) -> u64 {
        self.operations.load(SeqCst)
    }

    /// How many times bytes came back from the device and were compared.
    pub fn verified(&self) -> u64 {
        self.verified.load(SeqCst)
    }

    pub fn errors(&self) -> u64 {
        self.errors.load(SeqCst)
    }

    /// Waits for `count` more operations.
    pub fn advance(&self, count: u64) {
        let goal = self.operations() + count;
        wait_until("the workers", || self.operations() >= goal);
    }

    fn verify(&self, found: &[u8], seed: u64) {
        assert!(found == pattern(seed, found.len()), "a copy is wrong");
        self.verified.fetch_add(1, SeqCst);
    }
}

impl fmt::Display for Storm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operations, verified, errors) = (self.operations(), self.verified(), self.errors());
        write!(
            f,
            "{operations} operations, {verified} verified, {errors} errors"
        )
    }
}

/// Device memory that the worker can still read after it has dropped a transfer into it.
#[derive(Clone)]
struct Device(Arc<DeviceBuffer<u8>>);

// SAFETY: it keeps the buffer alive, and its copies are ordered by one stream or by the engine.
unsafe impl DeviceMemory for Device {
    fn span(&self) -> DeviceSpan {
        self.0.span()
    }
}

type Outcome = Result<(), Error>;
type Later<'a> = Box<dyn FnOnce(&mut Worker<'a>) -> Outcome + Send + 'a>;

pub struct Worker<'a> {
    storm: &'a Storm,
    random: fastrand::Rng,
    stream: Stream,
    /// Work that has begun, with the memory that it holds.
    later: Vec<Later<'a>>,
}

impl<'a> Worker<'a> {
    pub fn new(storm: &'a Storm, seed: u64) -> Self {
        Self {
            storm,
            random: fastrand::Rng::with_seed(seed),
            stream: storm.rig.gpu.stream().unwrap(),
            later: Vec::new(),
        }
    }

    pub fn run(mut self, stop: &AtomicBool) -> Self {
        while !stop.load(SeqCst) {
            self.step();
        }
        self
    }

    pub fn finish(mut self) {
        while let Some(next) = self.later.pop() {
            let _ = next(&mut self);
        }
    }

    pub fn step(&mut self) {
        let outcome = if self.random.usize(..12) < self.later.len() {
            let next = self.random.usize(..self.later.len());
            self.later.swap_remove(next)(self)
        } else {
            self.begin()
        };
        self.storm.errors.fetch_add(outcome.is_err().into(), SeqCst);
        self.storm.operations.fetch_add(1, SeqCst);
    }

    fn then(&mut self, next: impl FnOnce(&mut Self) -> Outcome + Send + 'a) -> Outcome {
        self.later.push(Box::new(next));
        Ok(())
    }

    fn begin(&mut self) -> Outcome {
        let (gpu, seed) = (self.storm.rig.gpu, self.random.u64(..));
        let longest = match self.random.u8(..32) {
            0 => 1500 * KIB,
            1..12 => 16 * KIB,
            _ => KIB,
        };
        let len = self.random.usize(1..longest);
        let options = PinOptions::default().chunk(self.random.usize(100 * KIB..KIB * KIB));
        match self.random.u8(..48) {
            0 => hostpin::trim(),
            1 => gpu.stream().map(drop),
            2..6 => self.upload(pattern(seed, len), seed, Vec::clone),
            6..11 => {
                let registered = gpu.register_with(pattern(seed, len), &options);
                let registered = registered.map_err(|failed| self.recover(failed))?;
                self.upload(registered, seed, |host| host.to_vec())
            }
            11..15 => {
                let mut region = self.region(len, options)?;
                region.write_at(0, &pattern(seed, len))?;
                self.upload(region, seed, bytes_of)
            }
            _ => {
                let mut buffer = gpu.alloc(len)?;
                buffer.copy_from_slice(&pattern(seed, len));
                self.upload(buffer, seed, |host| host.to_vec())
            }
        }
    }

    /// A region of any kind. It may have grown, and may still be being pinned.
    fn region(&mut self, len: usize, options: PinOptions) -> Result<Region, Error> {
        let (mut options, mut first_len) = (options.background(self.random.bool()), len);
        if self.random.bool() {
            (options, first_len) = (options.max_size(2 * len), self.random.usize(..len));
        }
        let backing = match self.random.u8(..3) {
            0 => Backing::Anonymous(first_len),
            1 => Backing::Memfd(first_len),
            _ => Backing::Transient {
                name: format!(
                    "hostpin-storm-{}-{}",
                    std::process::id(),
                    self.random.u64(..)
                ),
                len: first_len,
            },
        };
        let region = self.storm.rig.gpu.region(backing, &options)?;
        region.grow(len)?;
        if self.random.u8(..4) == 0 {
            region.wait_ready()?;
        }
        Ok(region)
    }

    /// Sometimes asks for the buffers back before giving them up.
    fn recover<T>(&mut self, failed: Failed<T>) -> Error {
        let error = failed.error().clone();
        if self.random.bool() {
            drop(failed.recover());
        }
        error
    }

    /// `host` holds `pattern(seed, _)`, which `read` can check.
    fn upload<H: HostMemory>(&mut self, host: H, seed: u64, read: fn(&H) -> Vec<u8>) -> Outcome {
        let len = read(&host).len();
        let device = Device(Arc::new(self.storm.rig.gpu.alloc_device(len)?));
        let copy = self.stream.upload(host, device.clone());
        let copy = copy.map_err(|failed| self.recover(failed))?;
        if self.random.u8(..3) == 0 {
            // If the host's end is reused early, the device gets someone else's bytes.
            drop(copy);
            return self.then(move |worker| worker.check(device, seed));
        }
        self.then(move |worker| {
            let (host, _) = copy.wait().map_err(|failed| worker.recover(failed))?;
            worker.then(move |worker| {
                // Another's download into memory that was reused early would show here.
                assert!(read(&host) == pattern(seed, len), "held memory changed");
                match worker.random.bool() {
                    true => worker.rotate(device, host, seed, read),
                    false => worker.offload(device, seed),
                }
            })
        })
    }

    /// Downloads in two parts that change places, so that the old contents cannot pass for the new.
    fn rotate<H: HostMemory>(
        &mut self,
        device: Device,
        host: H,
        seed: u64,
        read: fn(&H) -> Vec<u8>,
    ) -> Outcome {
        let len = device.span().len();
        let cut = self.random.usize(..len);
        let parts = [Part::new(len - cut, 0, cut), Part::new(0, cut, len - cut)];
        let copy = self.stream.download_parts(device, host, &parts);
        let copy = copy.map_err(|failed| self.recover(failed))?;
        if self.random.u8(..3) == 0 {
            return Ok(());
        }
        self.then(move |worker| {
            let (_, host) = copy.wait().map_err(|failed| worker.recover(failed))?;
            let mut found = read(&host);
            found.rotate_right(cut);
            worker.storm.verify(&found, seed);
            Ok(())
        })
    }

    fn offload(&mut self, device: Device, seed: u64) -> Outcome {
        let (gpu, offloaded) = (
            self.storm.rig.gpu,
            self.storm.engine.offload(device, &self.stream),
        );
        let ticket = offloaded.map_err(|failed| self.recover(failed))?;
        self.then(move |worker| {
            let allocate = |len| Ok(Device(Arc::new(gpu.alloc_device(len)?)));
            let stream = &worker.stream;
            // A ticket keeps its data through a failure.
            let device = (ticket.restore_with(stream, allocate))
                .or_else(|failed| failed.recover()?.restore_with(stream, allocate))?;
            worker.check(device, seed)
        })
    }

    fn check(&mut self, device: Device, seed: u64) -> Outcome {
        let mut found = vec![0; device.span().len()];
        let read = self.stream.download_slice(device, 0, &mut found);
        read.map_err(|failed| self.recover(failed))?;
        self.storm.verify(&found, seed);
        Ok(())
    }
}

fn bytes_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}
