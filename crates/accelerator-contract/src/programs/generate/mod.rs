//! Makes the scripts of a program from a seed.
//!
//! A script is a series of phrases. Each picks something to do, mostly with bytes that queued work
//! still uses, and then adds just enough waiting to make that legal, by a route picked at random.
//! So nearly every wait and every place in a queue carries weight: if the driver gets it wrong,
//! bytes differ. Each script leaves some kinds of phrase out, which lets the others pile up.

mod copies;
mod memory;
mod order;

use accelerator_api::{Capabilities as C, DeviceInfo, Direction};
use fastrand::Rng;

use super::MOST_SCRIPTS;
use super::model::Model;
use super::noise::PERIOD;
use super::run::Fixtures;
use super::step::{Call, Run, SHARED_STREAM, Span, Step};
use crate::buffer::{KIB, MIB};
use crate::rig::Rig;
use crate::verdict::Verdict;

/// What the scripts of one program may use, together.
#[derive(Debug, Clone)]
pub struct Limits {
    info: DeviceInfo,
    unit: usize,
    pinned_bytes: usize,
    registrations: usize,
    /// The length of the largest device allocation, if the script has it.
    largest: Option<usize>,
}

impl Limits {
    pub fn of(rig: &Rig, fixtures: &Fixtures) -> Verdict<Self> {
        Ok(Self {
            info: rig.info().clone(),
            unit: rig.unit(),
            pinned_bytes: rig.bytes_left()?.min(60 * MIB),
            registrations: rig.registrations_left(),
            largest: fixtures.largest.map(|(_, len)| len),
        })
    }
}

/// What a program stresses. It follows from the program's number, so every seed has each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Theme {
    Plain,
    /// Several scripts run at once.
    Threads,
    /// Device offsets reach to the end of the largest allocation.
    Offsets,
    /// Thousands of copies are queued, or are in one batch.
    Pieces,
    /// Hundreds of events and dozens of streams are live.
    Handles,
    /// Copies are tens of MiB long.
    Lengths,
}

impl Theme {
    pub fn of(number: u64) -> Self {
        match number % 32 {
            7 => Self::Lengths,
            13 | 29 => Self::Handles,
            3 | 11 | 19 | 27 => Self::Pieces,
            2 | 10 | 18 | 26 => Self::Threads,
            1 | 5 | 9 | 17 | 21 | 25 => Self::Offsets,
            _ => Self::Plain,
        }
    }

    /// Whether it asks for so much that a right driver may run out.
    pub fn is_demanding(self) -> bool {
        matches!(self, Self::Pieces | Self::Handles | Self::Lengths)
    }
}

pub fn generate(limits: &Limits, seed: u64, number: u64) -> Vec<Vec<Step>> {
    let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ number);
    let theme = Theme::of(number);
    let count = if theme == Theme::Threads {
        MOST_SCRIPTS
    } else {
        1
    };
    let share = Limits {
        pinned_bytes: limits.pinned_bytes / count,
        registrations: limits.registrations / count,
        largest: limits.largest.filter(|_| theme == Theme::Offsets),
        ..limits.clone()
    };
    (0..count)
        .map(|_| Writer::new(&share, theme, rng.fork()).script())
        .collect()
}

/// Adds some steps, or none if the script has nothing to do that to.
type Phrase = fn(&mut Writer) -> Option<()>;

/// Each phrase, with its weight and what the device must claim.
const PHRASES: [(Phrase, usize, C); 18] = [
    (Writer::copy_around_a_wait, 2, C::COPIES),
    (Writer::settle, 10, C::EVENTS),
    (Writer::query, 3, C::EVENTS),
    (Writer::record_anywhere, 3, C::EVENTS),
    (Writer::destroy_event, 2, C::EVENTS),
    (Writer::replace_stream, 2, C::STREAMS),
    (Writer::ask_about_stream, 1, C::STREAMS),
    (Writer::overwrite, 5, C::empty()),
    (Writer::register, 3, C::REGISTER),
    (Writer::unregister, 3, C::REGISTER),
    (Writer::ask_about_memory, 3, C::empty()),
    (Writer::add_host_buffer, 1, C::empty()),
    (Writer::add_device_buffer, 1, C::DEVICE_MEMORY),
    (Writer::free, 2, C::empty()),
    (Writer::advise, 2, C::ADVICE),
    (Writer::prefetch, 3, C::PREFETCH),
    (Writer::open, 1, C::empty()),
    (Writer::allocate_too_much, 1, C::DEVICE_MEMORY),
];

/// A script that is being written.
struct Writer {
    limits: Limits,
    theme: Theme,
    rng: Rng,
    model: Model,
    steps: Vec<Step>,
    /// The streams that it uses.
    streams: Vec<usize>,
    /// The parts of device buffers that it uses.
    windows: Vec<Span>,
    last_buffer: usize,
    last_stream: usize,
    last_event: usize,
    /// The latest copy's stream and direction, and its last run.
    last_copy: Option<(usize, Direction, Run)>,
    /// The length of a usual buffer.
    scale: usize,
    /// The chances, in percent, of pageable memory, of a batch and of a step on another thread.
    /// Copies of pageable memory often block, which empties the queues.
    pageable: usize,
    batches: usize,
    hops: usize,
}

impl Writer {
    fn new(limits: &Limits, theme: Theme, mut rng: Rng) -> Self {
        let most = limits
            .info
            .total_memory
            .map_or(usize::MAX, |total| total as usize / 32);
        let scale = match theme {
            Theme::Lengths => rng.usize(9 * MIB..24 * MIB),
            Theme::Pieces => 64 * KIB,
            _ => KIB << rng.usize(..10),
        };
        let mut one_of = |chances: [usize; 4]| chances[rng.usize(..4)];
        Self {
            limits: limits.clone(),
            theme,
            model: Model::new(),
            steps: Vec::new(),
            streams: Vec::new(),
            windows: Vec::new(),
            last_buffer: 0,
            last_stream: SHARED_STREAM,
            last_event: 0,
            last_copy: None,
            scale: scale.min(most),
            pageable: one_of([0, 0, 15, 60]),
            batches: match theme {
                Theme::Pieces => 40,
                _ => one_of([0, 20, 20, 60]),
            },
            hops: one_of([0, 0, 3, 20]),
            rng,
        }
    }

    fn script(mut self) -> Vec<Step> {
        let (buffers, length) = match self.theme {
            Theme::Lengths => (1, 2),
            _ => (3, 60),
        };
        self.add_first_streams();
        for _ in 0..buffers {
            self.add_host_buffer();
        }
        for _ in 0..buffers.min(2) {
            self.add_device_buffer();
        }

        let mut phrases: Vec<Phrase> = Vec::new();
        for (phrase, weight, needs) in PHRASES {
            if self.claims(needs) && self.theme != Theme::Lengths && self.chance(70) {
                phrases.extend(std::iter::repeat_n(phrase, weight));
            }
        }
        if self.claims(C::COPIES) {
            phrases.extend([Writer::copy as Phrase; 40]);
        }
        for _ in 0..length {
            if let Some(phrase) = self.pick(&phrases) {
                phrase(&mut self);
            }
        }
        self.compare_everything();
        self.steps
    }

    fn claims(&self, capabilities: C) -> bool {
        self.limits.info.capabilities.contains(capabilities)
    }

    fn chance(&mut self, percent: usize) -> bool {
        self.rng.usize(..100) < percent
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> Option<T> {
        self.rng.choice(among).copied()
    }

    /// Picks one, and likelier one near the end.
    fn pick_recent<T: Copy>(&mut self, among: &[T]) -> Option<T> {
        let back = self.size(among.len().max(1));
        among.len().checked_sub(back).map(|index| among[index])
    }

    /// A number from 1 to `most`, of any magnitude alike, and often next to a power of two.
    fn size(&mut self, most: usize) -> usize {
        let power = 1 << self.rng.u32(..=most.ilog2());
        let size = match self.chance(30) {
            true => power + self.rng.usize(..3) - 1,
            false => power + self.rng.usize(..power),
        };
        size.clamp(1, most)
    }

    fn pattern(&mut self) -> usize {
        self.rng.usize(..PERIOD)
    }

    /// Adds `call` if the model allows it.
    fn emit(&mut self, call: Call) -> Option<()> {
        self.model.apply(&call)?;
        let waits = matches!(
            call,
            Call::SynchronizeStream(_) | Call::SynchronizeEvent(_) | Call::Poll(_)
        );
        let threads = match self.chance(self.hops) {
            true if waits => self.rng.usize(1..=3),
            hops => usize::from(hops),
        };
        self.steps.push(Step { call, threads });
        Some(())
    }

    fn open(&mut self) -> Option<()> {
        self.emit(Call::Open)
    }

    fn allocate_too_much(&mut self) -> Option<()> {
        self.emit(Call::AllocateTooMuch)
    }
}
