//! Device memory that a ticket, its copy and the engine hold together.
//!
//! The copy's share keeps the memory alive whatever becomes of the ticket. The memory is taken out
//! only by someone who has seen the copy end, or whose own caller answers for it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::transfer::{DeviceMemory, DeviceSpan};

pub(super) struct Lent<D> {
    span: DeviceSpan,
    cell: Arc<Mutex<Cell<D>>>,
}

struct Cell<D> {
    memory: Option<D>,
    /// It is not to be released: it is wanted back, or its copy is not to be trusted.
    kept: bool,
}

/// What the engine can do with an offload's memory, whatever its type.
pub(super) trait Source: Send + Sync {
    /// Drops the memory unless it is kept. The copy has ended.
    fn release(&self);

    /// Keeps the memory from being released, and says whether it is still there.
    fn keep(&self) -> bool;
}

impl<D: Send> Source for Mutex<Cell<D>> {
    fn release(&self) {
        // The destructor is the caller's code, so it runs after the lock is given up.
        let memory = self.lock().take_unless_kept();
        drop(memory);
    }

    fn keep(&self) -> bool {
        let mut cell = self.lock();
        cell.kept = cell.memory.is_some();
        cell.kept
    }
}

impl<D> Cell<D> {
    fn take_unless_kept(&mut self) -> Option<D> {
        let kept = self.kept;
        self.memory.take_if(|_| !kept)
    }
}

impl<D: DeviceMemory> Lent<D> {
    pub(super) fn new(memory: D) -> Self {
        Self {
            span: memory.span(),
            cell: Arc::new(Mutex::new(Cell {
                memory: Some(memory),
                kept: false,
            })),
        }
    }

    pub(super) fn watch(&self) -> Weak<dyn Source> {
        Arc::downgrade(&self.cell) as Weak<Mutex<Cell<D>>>
    }

    /// As [`Source::keep`].
    pub(super) fn keep(&self) -> bool {
        self.cell.keep()
    }

    pub(super) fn is_kept(&self) -> bool {
        self.cell.lock().kept
    }

    pub(super) fn is_released(&self) -> bool {
        self.cell.lock().memory.is_none()
    }

    /// As [`Source::release`], but the caller gets the memory.
    pub(super) fn release(&self) -> Option<D> {
        self.cell.lock().take_unless_kept()
    }

    /// The memory, which was kept or never watched.
    pub(super) fn into_kept(self) -> D {
        let memory = self.cell.lock().memory.take();
        memory.expect("only watched memory that is not kept is released")
    }
}

impl<D> Clone for Lent<D> {
    fn clone(&self) -> Self {
        Self {
            span: self.span,
            cell: Arc::clone(&self.cell),
        }
    }
}

// SAFETY: the span is the memory's, which stays in the cell until the copy that holds this value
// has ended, or an `unsafe` caller has taken over that duty.
unsafe impl<D: DeviceMemory> DeviceMemory for Lent<D> {
    fn span(&self) -> DeviceSpan {
        self.span
    }
}
