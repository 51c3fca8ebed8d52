use std::{ffi::CStr, fmt};

use crate::sys;

/// A refused or failed call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// One of the statuses in [`sys`].
    pub status: sys::bitfold_status,
    /// What was wrong.
    pub cause: String,
}

/// What every fallible call returns.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = unsafe { CStr::from_ptr(sys::bitfold_status_text(self.status)) };
        write!(f, "{}: {}", text.to_string_lossy(), self.cause)
    }
}

impl std::error::Error for Error {}

pub(crate) fn check(status: sys::bitfold_status) -> Result<()> {
    if status == sys::BITFOLD_OK {
        return Ok(());
    }
    let cause = unsafe { CStr::from_ptr(sys::bitfold_last_error()) }.to_string_lossy().into_owned();
    Err(Error { status, cause })
}

pub(crate) fn bad_argument(cause: String) -> Error {
    Error { status: sys::BITFOLD_BAD_ARGUMENT, cause }
}

/// Saturates, so that the library refuses what is too large.
pub(crate) fn signed(count: usize) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}
