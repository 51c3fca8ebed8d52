use std::{fmt, mem::MaybeUninit, ops::Range, ptr, slice};

use crate::error::{bad_argument, check, signed, Error, Result};
use crate::matrix::{Context, Layout, Matrix, Options};
use crate::sys;

#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
struct Aligned([u8; 16]);

fn zeros<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let refusal = |cause| Error { status: sys::BITFOLD_OUT_OF_MEMORY, cause };
    values.try_reserve_exact(count).map_err(|error| refusal(error.to_string()))?;
    values.resize(count, T::default());
    Ok(values)
}

fn buffer(bytes: u64) -> Result<Vec<Aligned>> {
    zeros(bytes.div_ceil(16) as usize)
}

fn expect_shape(name: &str, values: &[u16], rows: usize, cols: usize) -> Result<()> {
    match rows.checked_mul(cols) == Some(values.len()) {
        true => Ok(()),
        false => Err(bad_argument(format!("{name} has {} values, not {rows} x {cols}", values.len()))),
    }
}

/// A packed matrix on the host. Every slice is contiguous and row-major, and its length is checked.
pub struct Pack {
    storage: Vec<Aligned>,
    matrix: Matrix,
    threads: u16,
}

impl Pack {
    /// Packs `rows` x `cols` weights.
    pub fn new(weights: &[u16], rows: usize, cols: usize, layout: Layout) -> Result<Self> {
        expect_shape("weights", weights, rows, cols)?;
        let (weights, rows, cols, host) = (weights.as_ptr(), signed(rows), signed(cols), sys::BITFOLD_HOST);
        let (mut context, mut bytes, mut matrix) = (Context::default(), 0, MaybeUninit::uninit());
        unsafe {
            check(sys::bitfold_pack_workspace(rows, cols, host, &mut context.workspace_bytes))?;
            let mut workspace = buffer(context.workspace_bytes)?;
            context.workspace = workspace.as_mut_ptr().cast();
            check(sys::bitfold_pack_measure(weights, rows, cols, layout as i32, host, &context, &mut bytes))?;
            let mut storage = buffer(bytes)?;
            let out = storage.as_mut_ptr().cast();
            check(sys::bitfold_pack_write(weights, rows, cols, host, &context, out, bytes, matrix.as_mut_ptr()))?;
            Ok(Self { storage, matrix: Matrix(matrix.assume_init()), threads: 0 })
        }
    }

    /// Copies and validates untrusted bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (mut storage, mut matrix) = (buffer(bytes.len() as u64)?, MaybeUninit::uninit());
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), storage.as_mut_ptr().cast(), bytes.len());
            check(sys::bitfold_validate(storage.as_ptr().cast(), bytes.len() as u64, matrix.as_mut_ptr()))?;
            Ok(Self { storage, matrix: Matrix(matrix.assume_init()), threads: 0 })
        }
    }

    /// The pack, to store or to copy to a GPU.
    pub fn as_bytes(&self) -> &[u8] {
        unsafe { slice::from_raw_parts(self.storage.as_ptr().cast(), self.matrix.0.bytes as usize) }
    }

    /// Shape and layout; see [`Matrix::moved_to`] for use on a GPU.
    pub fn matrix(&self) -> Matrix {
        self.matrix
    }

    /// Limits the threads of later calls. 0, the default, means one a core.
    pub fn set_threads(&mut self, threads: u16) {
        self.threads = threads;
    }

    /// The weights, bit for bit.
    pub fn unpack(&self) -> Result<Vec<u16>> {
        let mut out = zeros(self.matrix.rows() * self.matrix.cols())?;
        self.unpack_rows(0..self.matrix.rows(), &mut out)?;
        Ok(out)
    }

    /// Writes a range of rows to `out`.
    pub fn unpack_rows(&self, rows: Range<usize>, out: &mut [u16]) -> Result<()> {
        expect_shape("out", out, rows.len(), self.matrix.cols())?;
        unsafe { self.matrix.unpack(rows.start, rows.len(), out.as_mut_ptr(), &self.context()) }
    }

    /// Writes row `ids[i]` to row `i` of `out`.
    pub fn lookup(&self, ids: &[i64], out: &mut [u16]) -> Result<()> {
        expect_shape("out", out, ids.len(), self.matrix.cols())?;
        unsafe { self.matrix.lookup(ids.as_ptr(), ids.len(), out.as_mut_ptr(), &self.context()) }
    }

    /// `y[tokens, rows] = x[tokens, cols] W^T + bias[rows]`.
    pub fn product(&self, x: &[u16], tokens: usize, bias: Option<&[u16]>, y: &mut [u16]) -> Result<()> {
        expect_shape("x", x, tokens, self.matrix.cols())?;
        expect_shape("y", y, tokens, self.matrix.rows())?;
        let bias = self.bias(bias)?;
        unsafe { self.matrix.product(x.as_ptr(), tokens, bias, y.as_mut_ptr(), &Options::default(), &self.context()) }
    }

    /// For a stack of `groups` matrices: `y[i] = x[i / repeat] W[ids[i]]^T + bias[ids[i]]`.
    pub fn grouped_product(
        &self,
        groups: usize,
        ids: &[i64],
        x: &[u16],
        repeat: usize,
        bias: Option<&[u16]>,
        y: &mut [u16],
    ) -> Result<()> {
        if groups == 0 || repeat == 0 {
            return Err(bad_argument("groups and repeat must be at least 1".into()));
        }
        expect_shape("x", x, ids.len().div_ceil(repeat), self.matrix.cols())?;
        expect_shape("y", y, ids.len(), self.matrix.rows() / groups)?;
        let (x, bias, y, options) = (x.as_ptr(), self.bias(bias)?, y.as_mut_ptr(), Options::default());
        unsafe {
            self.matrix.grouped_product(groups, ids.as_ptr(), ids.len(), x, repeat, bias, y, &options, &self.context())
        }
    }

    fn bias(&self, bias: Option<&[u16]>) -> Result<*const u16> {
        bias.map_or(Ok(ptr::null()), |bias| expect_shape("bias", bias, 1, self.matrix.rows()).map(|()| bias.as_ptr()))
    }

    fn context(&self) -> Context {
        Context { threads: self.threads.into(), ..Context::default() }
    }
}

impl fmt::Debug for Pack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pack").field(&self.matrix).finish()
    }
}
