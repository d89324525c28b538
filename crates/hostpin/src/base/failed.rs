//! A failure that gives back what the call had taken.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::base::Error;

type Retry<T> = Box<dyn FnOnce() -> Result<T, Failed<T>> + Send>;

/// The error of a call that took buffers, together with those buffers.
///
/// `?` turns it into an [`Error`]. Dropping it is always safe: memory that the device may still use
/// stays allocated and charged until that is known to be over.
pub struct Failed<T> {
    error: Error,
    // The mutex is never locked. It makes the error `Sync`, as error-reporting libraries require.
    retry: Mutex<Retry<T>>,
}

impl<T: Send + 'static> Failed<T> {
    /// A failure after which `taken` is free to use.
    pub fn new(error: Error, taken: T) -> Self {
        Self::in_doubt(error, || Ok(taken))
    }

    pub(crate) fn in_doubt(
        error: Error,
        retry: impl FnOnce() -> Result<T, Self> + Send + 'static,
    ) -> Self {
        Self {
            error,
            retry: Mutex::new(Box::new(retry)),
        }
    }

    /// Changes what [`recover`](Self::recover) gives.
    pub fn map<U: Send + 'static>(self, change: impl FnOnce(T) -> U + Send + 'static) -> Failed<U> {
        Failed::in_doubt(self.error.clone(), || match self.recover() {
            Ok(taken) => Ok(change(taken)),
            Err(again) => Err(again.map(change)),
        })
    }
}

impl<T> Failed<T> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// Gives the buffers back.
    ///
    /// If the end of a copy or of a registration was left in doubt, this waits or tries again, and
    /// may fail again. Otherwise it succeeds at once.
    pub fn recover(self) -> Result<T, Self> {
        (self
            .retry
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner))()
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Failed").field(&self.error).finish()
    }
}

impl<T> fmt::Display for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Failed<T> {}
