//! Seeded generators of the kinds of allocation that pinned memory sees. The seed chooses the model,
//! the scale and the order, so no two traces of a kind are alike.

use std::collections::VecDeque;

/// One step of a trace. Blocks are numbered in the order of their allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// Allocates this many bytes.
    Allocate(usize),
    /// Frees the block of this number.
    Free(usize),
}

/// A kind of workload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Activations saved in the forward pass and freed in the backward one, the same at every step.
    OffloadFixed,
    /// The same, with another number of tokens at each step.
    OffloadVarlen,
    /// Three tensors for each parameter, allocated once.
    Optimizer,
    /// Sequences' key-value caches of log-normal length, freed in random order under a cap.
    KvSwap,
    /// A queue of padded image batches, each with two small tensors.
    Loader,
    /// Offload on a data set that is sorted by length.
    OffloadSorted,
    /// A queue of buffers, each a little longer than the last.
    Growing,
    /// The same, each a little shorter.
    Shrinking,
    /// The same live bytes, in blocks whose scale changes from phase to phase.
    Phases,
    /// Sizes spread evenly over many doublings, freed in random order.
    MixedScales,
    /// From 2 to 32 blocks of like sizes, freed in random order.
    FewBlocks,
    /// A large scratch buffer, and small results of which some are kept.
    KeptSmall,
    /// A loader's queue that stays full while steps offload their activations.
    LoaderBesideOffload,
    /// One step of random sizes and lifetimes, repeated.
    RandomStep,
    /// A few buffers that are each copied into a longer one, again and again.
    Appending,
    /// Batches of any number and size of blocks, each freed whole before the next.
    Bursts,
    /// A queue of batches that are padded to one of a few lengths.
    Buckets,
    /// A loader's queue, and now and then a checkpoint of many tensors.
    Checkpoints,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 18] = [
        Self::OffloadFixed,
        Self::OffloadVarlen,
        Self::Optimizer,
        Self::KvSwap,
        Self::Loader,
        Self::OffloadSorted,
        Self::Growing,
        Self::Shrinking,
        Self::Phases,
        Self::MixedScales,
        Self::FewBlocks,
        Self::KeptSmall,
        Self::LoaderBesideOffload,
        Self::RandomStep,
        Self::Appending,
        Self::Bursts,
        Self::Buckets,
        Self::Checkpoints,
    ];

    /// The trace of this kind for `seed`. It frees all that it allocates.
    pub fn generate(self, seed: u64) -> Vec<Op> {
        let mut trace = Builder::new(seed);
        match self {
            Self::OffloadFixed => trace.offload(6, |_, _| 1.0),
            Self::OffloadVarlen => trace.offload(16, |it, _| it.log_normal(0.5, 0.6).min(1.5)),
            Self::Optimizer => trace.optimizer(),
            Self::KvSwap => trace.kv_swap(),
            Self::Loader => trace.loader(),
            Self::OffloadSorted => trace.offload(24, |_, step| (step + 2) as f64 / 24.0),
            Self::Growing => trace.sorted(|done| done),
            Self::Shrinking => trace.sorted(|done| 1.0 - done),
            Self::Phases => trace.phases(),
            Self::MixedScales => trace.mixed_scales(),
            Self::FewBlocks => trace.few_blocks(),
            Self::KeptSmall => trace.kept_small(),
            Self::LoaderBesideOffload => trace.loader_beside_offload(),
            Self::RandomStep => trace.random_step(),
            Self::Appending => trace.appending(),
            Self::Bursts => trace.bursts(),
            Self::Buckets => trace.buckets(),
            Self::Checkpoints => trace.checkpoints(),
        }
        trace.finish()
    }
}

pub(crate) struct Builder {
    ops: Vec<Op>,
    /// Each block's size, or 0 once it is freed.
    sizes: Vec<usize>,
    live: usize,
    state: u64,
}

impl Builder {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            ops: Vec::new(),
            sizes: Vec::new(),
            live: 0,
            state: seed,
        }
    }

    pub(crate) fn finish(mut self) -> Vec<Op> {
        let live = (0..self.sizes.len()).filter(|&block| self.sizes[block] > 0);
        self.ops.extend(live.map(Op::Free));
        self.ops
    }

    /// SplitMix64, so that a seed means the same trace with any version of any dependency.
    pub(crate) fn uniform(&mut self) -> f64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
    }

    pub(crate) fn between(&mut self, least: usize, most: usize) -> usize {
        least + (self.uniform() * (most - least + 1) as f64) as usize
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    fn log_normal(&mut self, median: f64, sigma: f64) -> f64 {
        let normal = (0..12).map(|_| self.uniform()).sum::<f64>() - 6.0;
        median * (sigma * normal).exp()
    }

    /// Every doubling between the limits is as likely as any other.
    pub(crate) fn any_scale(&mut self, least: usize, most: usize) -> usize {
        (least as f64 * (most as f64 / least as f64).powf(self.uniform())) as usize
    }

    pub(crate) fn allocate(&mut self, bytes: usize) -> usize {
        self.ops.push(Op::Allocate(bytes));
        self.sizes.push(bytes);
        self.live += bytes;
        self.sizes.len() - 1
    }

    pub(crate) fn free(&mut self, blocks: impl IntoIterator<Item = usize>) {
        for block in blocks {
            self.live -= std::mem::take(&mut self.sizes[block]);
            self.ops.push(Op::Free(block));
        }
    }

    fn free_any(&mut self, blocks: &mut Vec<usize>) {
        let which = self.between(0, blocks.len() - 1);
        self.free([blocks.swap_remove(which)]);
    }

    /// Adds a block to a cache, which first evicts at random to stay under `cap` bytes.
    fn admit(&mut self, cache: &mut Vec<usize>, bytes: usize, cap: usize) {
        while self.live + bytes > cap && !cache.is_empty() {
            self.free_any(cache);
        }
        cache.push(self.allocate(bytes));
    }

    /// Adds a block to a queue, of which at most `depth` are then left.
    fn enqueue(&mut self, queue: &mut VecDeque<usize>, bytes: usize, depth: usize) {
        queue.push_back(self.allocate(bytes));
        self.free(queue.drain(..queue.len().saturating_sub(depth)));
    }

    /// The bytes that a model saves for each token, tensor by tensor.
    fn model(&mut self) -> Vec<usize> {
        let (width, layers) = self.one_of(&[
            (384, 6),
            (512, 8),
            (576, 30),
            (768, 12),
            (960, 32),
            (1024, 24),
        ]);
        // What a layer saves for each token, in thirds of the width.
        let layer: &[usize] = self.one_of(&[
            &[3, 3, 3, 3, 3, 24, 24, 3, 24, 3, 3, 3, 3, 12, 12, 12, 12, 12][..],
            &[3, 3, 3, 3, 3, 30, 3, 3, 3, 3, 3, 8, 8, 8, 8],
            &[3, 3, 1, 1, 3, 3, 3, 8, 8, 8],
            &[3, 9, 36, 3, 3, 12, 12],
        ]);
        let logits = self.one_of(&[None, None, Some(32_000), Some(50_257)]);
        let saved = layer
            .repeat(layers)
            .into_iter()
            .map(|thirds| thirds * width / 3);
        saved.chain(logits).map(|elements| elements * 4).collect()
    }

    /// One training step that saves about `bytes`.
    fn step(&mut self, model: &[usize], bytes: usize) {
        let tokens = (bytes / model.iter().sum::<usize>()).max(16);
        let mut saved: Vec<_> = model
            .iter()
            .map(|size| self.allocate(size * tokens))
            .collect();
        // The backward pass needs them in nearly the opposite order.
        saved.reverse();
        saved.chunks_exact_mut(5).for_each(|five| five.swap(0, 2));
        self.free(saved);
    }

    fn offload(&mut self, steps: usize, length: fn(&mut Self, usize) -> f64) {
        let (model, usual) = (self.model(), self.between(500, 2000) << 20);
        for step in 0..steps {
            let bytes = usual as f64 * length(self, step);
            self.step(&model, bytes as usize);
        }
    }

    fn optimizer(&mut self) {
        let (width, layers) = self.one_of(&[(384, 6), (512, 8), (576, 30), (768, 12), (1024, 12)]);
        let (vocabulary, inner) = (
            self.between(8_000, 60_000),
            width * self.one_of(&[8, 12]) / 3,
        );
        let mut parameters = vec![vocabulary * width, 1024 * width];
        let attention = [width, 3 * width * width, 3 * width, width * width, width];
        let feed_forward = [width, width * inner, inner, inner * width, width];
        parameters.extend([attention, feed_forward].concat().repeat(layers));
        parameters.extend(self.one_of(&[None, Some(vocabulary * width)]));
        for elements in parameters.into_iter().flat_map(|elements| [elements; 3]) {
            self.allocate(elements * 4);
        }
    }

    fn kv_swap(&mut self) {
        let per_token = self.one_of(&[12_288, 23_040, 36_864, 49_152, 98_304]);
        let (median, sigma) = (self.between(150, 400), self.one_of(&[0.6, 0.8, 0.9, 1.0]));
        let cap = (per_token * median * self.between(120, 320)).min(3 << 30);
        let mut cache = Vec::new();
        for _ in 0..self.between(1500, 5000) {
            let tokens = self.log_normal(median as f64, sigma) as usize;
            self.admit(&mut cache, per_token * tokens.clamp(8, 2048), cap);
        }
    }

    fn loader(&mut self) {
        let (batch, depth) = (self.one_of(&[2, 4, 8]), self.one_of(&[4, 6, 8, 8, 12, 16]));
        let (least, most) = self.one_of(&[
            (480, 1333),
            (480, 1333),
            (320, 800),
            (600, 1000),
            (224, 1024),
        ]);
        let mut queue = VecDeque::new();
        for _ in 0..self.between(300, 1200) {
            let pixels = self.between(least, most) * self.between(least, most);
            let sizes = [
                batch * 12 * pixels,
                16 * self.between(4, 400),
                8 * self.between(8, 400),
            ];
            queue.push_back(sizes.map(|size| self.allocate(size)));
            if queue.len() > depth {
                self.free(queue.pop_front().into_iter().flatten());
            }
        }
    }

    /// `position` says how far along from the least size to the greatest a buffer is.
    fn sorted(&mut self, position: fn(f64) -> f64) {
        let (count, depth) = (
            self.any_scale(100, 3000),
            self.one_of(&[0, 0, 1, 2, 3, 7, 15]),
        );
        let most = self.any_scale(8 << 20, 512 << 20) as f64;
        let least = most / self.any_scale(4, 100) as f64;
        let (noise, curve) = (self.one_of(&[0.0, 0.0, 0.1]), self.one_of(&[1, 1, 3]));
        let mut queue = VecDeque::new();
        for index in 0..count {
            let along = position(index as f64 / count as f64).powi(curve);
            let size = self.log_normal(least + (most - least) * along, noise);
            self.enqueue(&mut queue, size as usize, depth);
        }
    }

    fn phases(&mut self) {
        let cap = self.any_scale(32 << 20, 1 << 30);
        let scales: Vec<_> = (0..self.between(2, 5))
            .map(|_| cap / self.any_scale(4, 500))
            .collect();
        let (spread, clears) = (self.one_of(&[1, 2, 2]), self.one_of(&[false, true]));
        let mut cache = Vec::new();
        for &scale in scales.iter().cycle().take(16) {
            for _ in 0..(2 * cap / scale).max(100) {
                let size = self.between(scale / spread, scale);
                self.admit(&mut cache, size, cap);
            }
            if clears {
                self.free(cache.drain(..));
            }
        }
    }

    fn mixed_scales(&mut self) {
        let (least, most) = (
            self.any_scale(256, 1 << 20),
            self.any_scale(8 << 20, 256 << 20),
        );
        let (count, mut live) = (self.any_scale(30, 500), Vec::new());
        for _ in 0..3000 {
            let size = self.any_scale(least, most);
            live.push(self.allocate(size));
            if live.len() > count {
                self.free_any(&mut live);
            }
        }
    }

    fn few_blocks(&mut self) {
        let most = self.any_scale(4 << 20, 256 << 20);
        let least = most / self.any_scale(2, 16);
        let (count, mut live) = (self.any_scale(2, 33), Vec::new());
        for _ in 0..1000 {
            let size = self.between(least, most);
            live.push(self.allocate(size));
            if live.len() == count {
                self.free_any(&mut live);
            }
        }
    }

    fn kept_small(&mut self) {
        let most = self.any_scale(16 << 20, 512 << 20);
        let (small, spread) = (self.any_scale(66 << 10, most / 4), self.one_of(&[1, 2]));
        let kept = most / self.any_scale(1, 20) / small;
        let (rounds, grows) = (1000, self.one_of(&[false, false, true]));
        for round in 0..rounds {
            let limit = if grows {
                most / 8 + most * round / rounds
            } else {
                most
            };
            let sizes = [
                self.between(limit / 8, limit),
                self.between(small, small * spread),
            ];
            let [scratch, result] = sizes.map(|size| self.allocate(size));
            let keeps = self.between(0, rounds) <= kept;
            self.free([scratch].into_iter().chain((!keeps).then_some(result)));
        }
    }

    fn loader_beside_offload(&mut self) {
        let (model, usual) = (self.model(), self.between(500, 2000) << 20);
        let (most, depth) = (usual / self.any_scale(4, 100), self.between(2, 8));
        let (sigma, mut queue) = (self.one_of(&[0.0, 0.3]), VecDeque::new());
        for _ in 0..30 {
            let batch = self.between(most / 4, most);
            self.enqueue(&mut queue, batch, depth);
            let bytes = self.log_normal(usual as f64, sigma);
            self.step(&model, bytes as usize);
        }
    }

    fn random_step(&mut self) {
        let (count, most) = (self.any_scale(8, 300), self.any_scale(4 << 20, 256 << 20));
        let (least, frees) = (most / self.any_scale(2, 200), self.one_of(&[0.0, 0.3, 0.6]));
        let start = self.state;
        for _ in 0..12 {
            self.state = start;
            let mut live = Vec::new();
            for _ in 0..count {
                let size = self.any_scale(least, most);
                live.push(self.allocate(size));
                if self.uniform() < frees {
                    self.free_any(&mut live);
                }
            }
            self.free(live);
        }
    }

    fn appending(&mut self) {
        let (count, piece) = (self.any_scale(1, 32), self.any_scale(32 << 10, 1 << 20));
        let mut buffers: Vec<_> = (0..count).map(|_| self.allocate(piece)).collect();
        for _ in 0..self.between(200, 2000) {
            let which = self.between(0, count - 1);
            let longer = self.allocate(self.sizes[buffers[which]] + piece);
            self.free([std::mem::replace(&mut buffers[which], longer)]);
        }
    }

    fn bursts(&mut self) {
        let (blocks, most) = (self.any_scale(4, 100), self.any_scale(4 << 20, 128 << 20));
        let alike = self.one_of(&[false, true]);
        for _ in 0..100 {
            let (usual, mut burst) = (self.any_scale(most / 30, most), Vec::new());
            for _ in 0..self.between(1, blocks) {
                let size = if alike {
                    usual
                } else {
                    self.any_scale(most / 30, most)
                };
                burst.push(self.allocate(size));
            }
            self.free(burst);
        }
    }

    fn buckets(&mut self) {
        let (unit, lengths) = (self.any_scale(256 << 10, 16 << 20), self.between(2, 16));
        let (depth, mut queue) = (self.any_scale(1, 32), VecDeque::new());
        for _ in 0..1000 {
            let size = unit * self.between(1, lengths);
            self.enqueue(&mut queue, size, depth);
        }
    }

    fn checkpoints(&mut self) {
        let (model, state) = (self.model(), self.between(200, 2000) << 20);
        let (most, depth) = (state / self.any_scale(4, 200), self.between(2, 8));
        let mut queue = VecDeque::new();
        for batch in 1..=600 {
            let size = self.between(most / 4, most);
            self.enqueue(&mut queue, size, depth);
            if batch % 100 == 0 {
                self.step(&model, state);
            }
        }
    }
}
