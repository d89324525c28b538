//! What a request is rounded to. Small sizes fall in classes, 8 to each doubling, so that a thread
//! can cache them. Larger ones are rounded to 4 KiB only.

/// The least size and alignment of a block: a cache line.
pub(super) const GRANULE: usize = 64;
pub(super) const LARGEST_SMALL: usize = 64 << 10;
/// The unit of size and alignment of a large block.
pub(super) const LARGE_GRANULE: usize = 4 << 10;
pub(super) const CLASSES: usize = 64;

/// Small blocks have slabs of their own, so that one of them does not keep a large slab pinned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    Small,
    Large,
}

impl Size {
    #[inline]
    pub(super) fn of(len: usize) -> Self {
        if len <= LARGEST_SMALL {
            Self::Small
        } else {
            Self::Large
        }
    }

    pub(super) fn other(self) -> Self {
        if self == Self::Small {
            Self::Large
        } else {
            Self::Small
        }
    }
}

/// The class of a small size that is not 0, and the size of that class.
#[inline]
pub(super) fn small_class(len: usize) -> (usize, usize) {
    let granules = (len - 1) / GRANULE;
    let shift = (granules | 8).ilog2() - 3;
    let steps = granules >> shift;
    (shift as usize * 8 + steps, ((steps + 1) << shift) * GRANULE)
}

/// The first half of [`small_class`], as an index that needs no check.
#[inline]
pub(super) fn class_of(len: usize) -> usize {
    small_class(len).0 % CLASSES
}

/// The size of the block that holds `len` bytes, which are not 0. It saturates.
#[inline]
pub(super) fn capacity_for(len: usize) -> usize {
    match Size::of(len) {
        Size::Small => small_class(len).1,
        Size::Large => len.saturating_add(LARGE_GRANULE - 1) & !(LARGE_GRANULE - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_size_wastes_a_granule_or_an_eighth_at_most() {
        for len in 1..=LARGEST_SMALL {
            let (class, capacity) = small_class(len);
            assert!(class < CLASSES && capacity >= len && capacity.is_multiple_of(GRANULE));
            assert!(capacity - len < GRANULE.max(len / 8 + 1));
            assert_eq!(small_class(capacity), (class, capacity));
        }
    }
}
