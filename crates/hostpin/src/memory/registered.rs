//! A `Vec` or a boxed slice, pinned where it lies.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use bytemuck::Pod;

use crate::base::{Error, Failed, PinState, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, Kind, Owned};
use crate::pin::{PinOptions, Pinned};

mod sealed {
    pub trait Sealed<T>: Sized {
        fn into_vec(self) -> Vec<T>;
        fn from_vec(elements: Vec<T>) -> Self;
    }
}

/// What safe code may pin in place: `Vec<T>` and `Box<[T]>`. A borrowed slice would not do, since
/// forgetting its registration would leave freed memory pinned.
pub trait Owner: sealed::Sealed<Self::Element> + Send + Sync + 'static {
    /// What it holds.
    type Element: Pod + Send + Sync;
}

impl<T: Pod + Send + Sync> Owner for Vec<T> {
    type Element = T;
}

impl<T> sealed::Sealed<T> for Vec<T> {
    fn into_vec(self) -> Self {
        self
    }

    fn from_vec(elements: Self) -> Self {
        elements
    }
}

impl<T: Pod + Send + Sync> Owner for Box<[T]> {
    type Element = T;
}

/// A `Vec` may be moved while pointers into it are in use, which a `Box` may not.
impl<T> sealed::Sealed<T> for Box<[T]> {
    fn into_vec(self) -> Vec<T> {
        self.into()
    }

    fn from_vec(elements: Vec<T>) -> Self {
        elements.into()
    }
}

/// Memory that its owner had pinned in place. It derefs to a slice, and is unpinned on drop.
pub struct Registered<O: Owner> {
    pub(crate) pinned: Pinned,
    len: usize,
    elements: PhantomData<Vec<O::Element>>,
}

impl Accelerator {
    /// Pins `owner`'s elements where they lie, without copying them.
    ///
    /// ```
    /// # fn main() -> hostpin::Result<()> {
    /// let weights = hostpin::Accelerator::auto()?.register(vec![0.5_f32; 4096])?;
    /// assert_eq!(weights[7], 0.5);
    /// let weights: Vec<f32> = weights.into_inner()?;
    /// # Ok(()) }
    /// ```
    pub fn register<O: Owner>(&self, owner: O) -> Result<Registered<O>, Failed<O>> {
        self.register_with(owner, &PinOptions::default())
    }

    /// [`register`](Self::register), with options. For device addresses use [`map`](Self::map),
    /// whose views keep slices and kernels apart.
    pub fn register_with<O: Owner>(
        &self,
        owner: O,
        options: &PinOptions,
    ) -> Result<Registered<O>, Failed<O>> {
        if options.mapped {
            return Err(Failed::new(
                Error::invalid("memory that kernels use in place is pinned by map, not register"),
                owner,
            ));
        }
        let (pinned, len) = pin_in_place(*self, owner, options)?;
        Ok(Registered {
            pinned,
            len,
            elements: PhantomData,
        })
    }
}

/// Gives the handle, and the number of elements.
pub(super) fn pin_in_place<O: Owner>(
    accelerator: Accelerator,
    owner: O,
    options: &PinOptions,
) -> Result<(Pinned, usize), Failed<O>> {
    if let Err(error) = process::check() {
        return Err(Failed::new(error, owner));
    }
    let mut elements = owner.into_vec();
    let count = elements.len();
    let bytes = (
        elements.as_mut_ptr().cast_const().cast(),
        count * size_of::<O::Element>(),
    );
    // SAFETY: a vector's elements stay where they are until it is changed or dropped.
    match unsafe { Pinned::in_place(Kind::Own, accelerator.0, bytes, Box::new(elements), options) }
    {
        Ok((pinned, _)) => Ok((pinned, count)),
        Err(failed) => Err(failed.map(unbox)),
    }
}

fn unbox<O: Owner>(elements: Owned) -> O {
    O::from_vec(
        *elements
            .downcast()
            .expect("the record was given this vector"),
    )
}

impl<O: Owner> Registered<O> {
    /// Whether it is pinned.
    pub fn state(&self) -> PinState {
        self.pinned.state()
    }

    /// The failure that left it pageable.
    pub fn why_pageable(&self) -> Option<&Error> {
        self.pinned.why_pageable()
    }

    /// Keeps it pinned and allocated, once dropped, until `fence` has passed.
    pub fn keep_until(&self, fence: impl Fence) {
        self.pinned.record.keep_until(Arc::new(fence));
    }

    /// Unpins it and gives the owner back.
    pub fn into_inner(mut self) -> Result<O, Failed<Self>> {
        match self.pinned.record.close() {
            Ok(elements) => Ok(unbox(elements)),
            Err(error) => Err(Failed::new(error, self)),
        }
    }
}

impl<O: Owner> Deref for Registered<O> {
    type Target = [O::Element];

    fn deref(&self) -> &Self::Target {
        // SAFETY: these are the vector's elements, which only this value reaches.
        unsafe { slice::from_raw_parts(self.pinned.as_ptr().cast(), self.len) }
    }
}

impl<O: Owner> DerefMut for Registered<O> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: these are the vector's elements, which this value alone owns.
        unsafe { slice::from_raw_parts_mut(self.pinned.as_ptr().cast(), self.len) }
    }
}

impl<O: Owner> fmt::Debug for Registered<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registered")
            .field("len", &self.len())
            .field("state", &self.state())
            .finish()
    }
}
