//! bf16 matrices held losslessly packed, and multiplied without unpacking them. Values travel as `u16` bits.
//!
//! [`Pack`] owns a matrix on the host, and is safe. [`Matrix`] describes one in memory that you own, on any device.
//! [`sys`] has the raw declarations.
//!
//! ```
//! use bitfold::{Layout, Pack};
//!
//! const ONE: u16 = 0x3F80;
//! let pack = Pack::new(&[ONE; 64 * 256], 64, 256, Layout::Compact)?;
//! assert_eq!(pack.unpack()?, [ONE; 64 * 256]);
//!
//! let mut y = [0; 64];
//! pack.product(&[ONE; 256], 1, None, &mut y)?;
//! assert_eq!(y, [0x4380; 64]); // 256.0
//! # Ok::<(), bitfold::Error>(())
//! ```
#![warn(missing_docs)]

mod error;
mod matrix;
mod pack;
#[allow(missing_docs, non_camel_case_types)]
pub mod sys;

pub use error::{Error, Result};
pub use matrix::{Context, Device, Layout, Matrix, Options, Plan};
pub use pack::Pack;

/// The API version of the library that is loaded.
pub fn api_version() -> i32 {
    unsafe { sys::bitfold_api_version() }
}

/// The number of GPUs: 0 without a driver, or in a CPU-only build.
pub fn device_count() -> usize {
    unsafe { sys::bitfold_device_count() as usize }
}
