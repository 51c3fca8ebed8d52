use std::{ffi::c_void, ptr};

use crate::error::{check, signed, Result};
use crate::sys;

/// How a call runs: stream, workspace and threads.
pub type Context = sys::bitfold_context;
/// Steers a product. The default leaves everything to the planner.
pub type Options = sys::bitfold_options;
/// The route and workspace of a product.
pub type Plan = sys::bitfold_plan;

impl Default for Context {
    fn default() -> Self {
        Self { stream: ptr::null_mut(), workspace: ptr::null_mut(), workspace_bytes: 0, threads: 0, reserved: 0 }
    }
}

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Layout {
    /// The smallest.
    Compact = sys::BITFOLD_LAYOUT_COMPACT,
    /// 12 bits a weight, and cheaper to decode.
    Fast = sys::BITFOLD_LAYOUT_FAST,
    /// 16 bits a weight: the packer's choice where packing would not save space.
    Plain = sys::BITFOLD_LAYOUT_PLAIN,
}

/// Where a matrix and its operands lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Ordinary memory.
    Host,
    /// A GPU, by its CUDA ordinal.
    Cuda(u16),
}

/// A well-formed pack in memory that someone else owns.
///
/// # Safety
///
/// For each unsafe method, the pack and every operand must lie on the matrix's device, have the size that bitfold.h
/// gives, and stay valid until the work is done. On a GPU, that is after the call returns.
#[derive(Clone, Copy, Debug)]
pub struct Matrix(pub(crate) sys::bitfold_matrix);

// A description only: following its pointer is unsafe.
unsafe impl Send for Matrix {}
unsafe impl Sync for Matrix {}

#[allow(clippy::missing_safety_doc, clippy::too_many_arguments)]
impl Matrix {
    /// The same pack, after you have copied its bytes to `data` on `device`.
    pub fn moved_to(self, device: Device, data: *const c_void) -> Self {
        let device = match device {
            Device::Host => sys::BITFOLD_HOST,
            Device::Cuda(ordinal) => ordinal.into(),
        };
        Self(sys::bitfold_matrix { data, device, ..self.0 })
    }

    /// The description, for calls in [`sys`].
    pub fn as_raw(&self) -> &sys::bitfold_matrix {
        &self.0
    }

    /// The number of outputs of a product.
    pub fn rows(&self) -> usize {
        self.0.rows as usize
    }

    /// The number of inputs of a product.
    pub fn cols(&self) -> usize {
        self.0.cols as usize
    }

    /// The layout that the packer settled on.
    pub fn layout(&self) -> Layout {
        match self.0.layout {
            sys::BITFOLD_LAYOUT_COMPACT => Layout::Compact,
            sys::BITFOLD_LAYOUT_FAST => Layout::Fast,
            _ => Layout::Plain,
        }
    }

    /// The route and workspace of a product with `tokens` rows of x.
    pub fn plan(&self, tokens: usize, options: &Options) -> Result<Plan> {
        let mut plan = Plan::default();
        check(unsafe { sys::bitfold_plan_product(&self.0, signed(tokens), options, &mut plan) })?;
        Ok(plan)
    }

    /// `bitfold_unpack`.
    pub unsafe fn unpack(&self, first: usize, count: usize, out: *mut u16, context: &Context) -> Result<()> {
        check(sys::bitfold_unpack(&self.0, signed(first), signed(count), out, context))
    }

    /// `bitfold_lookup`.
    pub unsafe fn lookup(&self, ids: *const i64, count: usize, out: *mut u16, context: &Context) -> Result<()> {
        check(sys::bitfold_lookup(&self.0, ids, signed(count), out, context))
    }

    /// `bitfold_product`, for contiguous x and y.
    pub unsafe fn product(
        &self,
        x: *const u16,
        tokens: usize,
        bias: *const u16,
        y: *mut u16,
        options: &Options,
        context: &Context,
    ) -> Result<()> {
        check(sys::bitfold_product(&self.0, x, self.0.cols, signed(tokens), bias, y, self.0.rows, options, context))
    }

    /// `bitfold_grouped_product`, for a contiguous x.
    pub unsafe fn grouped_product(
        &self,
        groups: usize,
        ids: *const i64,
        count: usize,
        x: *const u16,
        repeat: usize,
        bias: *const u16,
        y: *mut u16,
        options: &Options,
        context: &Context,
    ) -> Result<()> {
        let (m, groups, count, repeat) = (&self.0, signed(groups), signed(count), signed(repeat));
        check(sys::bitfold_grouped_product(m, groups, ids, count, x, m.cols, repeat, bias, y, options, context))
    }
}
