//! The passes of an operation on rows of channels, which then needs only a declaration, its own checks and its routes.

use std::fmt::Debug;

use super::rows::MAX_COUNT;
use crate::kernels::layer::PIECE_CHANNELS;
use crate::op::stage::Need;
use crate::op::{Backward, Declared, Differentiable, Op, Plan, Tensors, Work};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream, error::ensure};

const MAX_ROWS: usize = 1 << 30;

/// What the routes know beside the tensors, which they get as `[batch, H, M]` and `[M]`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rows<Options> {
    /// At most 2^30.
    pub count: usize,
    /// From 1 to 2^24.
    pub channels: usize,
    /// Whether a GPU's kernels may move whole pieces of 16 bytes. The first input is then not fp64.
    pub in_pieces: bool,
    pub options: Options,
}

type RowsOf<O> = Rows<<O as Declared>::Options>;

/// The functions of `gpu.rs`: the forward, the bytes of the backward's scratch, and the backward.
pub(super) type GpuRoute<O> = (
    unsafe fn(&Stream, &DeviceProperties, &RowsOf<O>, &Inputs<O>, &Outputs<O>) -> Result<()>,
    fn(&DeviceProperties, &RowsOf<O>, &Gradients<O>) -> usize,
    unsafe fn(&Stream, &DeviceProperties, &RowsOf<O>, &Inputs<O>, &Incoming<O>, &Gradients<O>, DevicePtr) -> Result<()>,
);

/// Those of `cpu.rs`: the forward and the backward.
pub(super) type CpuRoute<O> = (
    unsafe fn(&RowsOf<O>, &Inputs<O>, &Outputs<O>) -> Result<()>,
    unsafe fn(&RowsOf<O>, &Inputs<O>, &Incoming<O>, &Gradients<O>) -> Result<()>,
);

type Inputs<'a, O> = <O as Declared>::Inputs<'a>;
type Outputs<'a, O> = <O as Declared>::Outputs<'a>;
type Incoming<'a, O> = <O as Differentiable>::Incoming<'a>;
type Gradients<'a, O> = <O as Differentiable>::Gradients<'a>;

/// An operation whose first input and results are `[.., M]`, and whose other inputs are that or weights `[M]`.
///
/// # Safety
/// The routes ask only that the tensors are alive, overlap as [`Op::forward`] allows, and meet [`Need::Stack`] or
/// [`Need::Weight`].
pub(crate) unsafe trait Rowwise: Differentiable<Options: Copy + Debug + Sync> {
    const GPU: GpuRoute<Self>;
    const CPU: CpuRoute<Self>;

    /// Refuses bad options, and clears `in_pieces` for a call that those kernels cannot take.
    fn check(inputs: &Self::Inputs<'_>, rows: &mut Rows<Self::Options>) -> Result<()>;
}

fn need<O: Rowwise>(rows: &RowsOf<O>, name: &str) -> Need {
    let is_weight = O::Inputs::FIELDS.iter().any(|field| field.name == name && matches!(field.dims, Some([_])));
    if is_weight { Need::Weight } else { Need::Stack { in_pieces: rows.in_pieces } }
}

impl<O: Rowwise> Op for O {
    type Problem<'a> = RowsOf<O>;

    fn check(stream: &Stream, inputs: &O::Inputs<'_>, options: &O::Options) -> Result<RowsOf<O>> {
        let Some((name, Some(first))) = inputs.named().next() else { unreachable!("the first input is required") };
        let channels = first.shape().last().copied().unwrap_or(0);
        ensure!((1..=MAX_COUNT).contains(&channels), "{name} has {channels} channels: expected 1 to 2^24");
        let count = first.spec().elements() / channels;
        ensure!(count <= MAX_ROWS, "{name} has {count} tokens: the limit is 2^30");
        let is_whole = channels.is_multiple_of(PIECE_CHANNELS as usize) && first.dtype() != DType::F64;
        let mut rows =
            Rows { count, channels, in_pieces: is_whole && stream.properties().is_some(), options: *options };
        <O as Rowwise>::check(inputs, &mut rows).map(|()| rows)
    }

    unsafe fn forward(plan: &Plan<'_, O>, outputs: &O::Outputs<'_>, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's promises, and that of `Rowwise`.
        unsafe { work.forward((plan, outputs), need::<O>, O::GPU.0, O::CPU.0) }
    }
}

impl<O: Rowwise> Backward for O {
    unsafe fn backward(
        plan: &Plan<'_, O>,
        _: DevicePtr,
        incoming: &O::Incoming<'_>,
        to: &O::Gradients<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        let ((_, scratch_bytes, gpu), (_, cpu)) = (O::GPU, O::CPU);
        // SAFETY: as in the forward.
        unsafe { work.backward((plan, incoming, to), need::<O>, scratch_bytes, gpu, cpu) }
    }
}
