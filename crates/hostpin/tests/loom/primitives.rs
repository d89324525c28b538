//! loom's primitives, behind the interfaces of those that `base::sync` otherwise gives.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

pub(crate) use loom::sync::atomic::AtomicUsize;

macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = const { $value:expr }) => {
        loom::thread_local!(static $name: $type = $value);
    };
    ($($plain:tt)*) => {
        loom::thread_local!($($plain)*);
    };
}
pub(crate) use per_thread;

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

pub(crate) type OwnersLock<T> = Mutex<T>;

/// The guard is absent only while a condition variable waits with it.
pub(crate) struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(self.0.lock().ok())
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok().map(Some).map(MutexGuard)
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub(crate) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = self.0.wait(guard.0.take().unwrap()).ok();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A static that each run of a model makes afresh.
pub(crate) struct LazyLock<T>(loom::lazy_static::Lazy<T>);

impl<T> LazyLock<T> {
    pub(crate) const fn new(init: fn() -> T) -> Self {
        Self(loom::lazy_static::Lazy {
            init,
            _p: PhantomData,
        })
    }
}

impl<T: 'static> Deref for LazyLock<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this type is used only for statics.
        unsafe { &*std::ptr::from_ref(&self.0) }.get()
    }
}
