//! Small blocks that overflowed a thread's cache. They stay whole and move in batches, so that a
//! burst takes the pool's lock seldom and does not merge and cut the same ranges again and again.
//! The depot is emptied into the arenas before the pool grows.

use super::block::Block;
use super::class::{CLASSES, class_of};

pub(super) type Batch = Vec<Box<Block>>;

#[derive(Default)]
pub(super) struct Depot {
    /// The batches of each class. This is empty while the depot is.
    classes: Vec<Vec<Batch>>,
}

impl Depot {
    /// Keeps blocks that are of one class, and have been counted as freed.
    pub(super) fn put(&mut self, batch: Batch) {
        if let Some(first) = batch.first() {
            self.classes.resize_with(CLASSES, Vec::new);
            self.classes[class_of(first.capacity)].push(batch);
        }
    }

    /// The latest batch of blocks that hold `len` bytes.
    pub(super) fn take(&mut self, len: usize) -> Option<Batch> {
        self.classes.get_mut(class_of(len))?.pop()
    }

    pub(super) fn into_blocks(self) -> impl Iterator<Item = Box<Block>> {
        self.classes.into_iter().flatten().flatten()
    }
}
