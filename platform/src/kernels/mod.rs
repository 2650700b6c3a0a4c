//! The inner loops of [`crate::copy`] and [`crate::checksum`], which choose among them at run time.

#[cfg(target_arch = "x86_64")]
pub mod avx;
#[cfg(target_arch = "x86_64")]
mod avx_pages;
#[cfg(target_arch = "x86_64")]
mod fold;
pub mod portable;
