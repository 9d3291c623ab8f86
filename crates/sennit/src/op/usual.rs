//! What most operations would otherwise write alike.

use super::stage::{Need, Staging};
use super::{Backward, Op, Plan, Work};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// Methods of a plan that give the specs of these results, whose sizes the checks have bounded.
macro_rules! specs {
    ($plan:ident { $($(#[$doc:meta])* $method:ident = $result:ident),+ $(,)? }) => {
        impl $plan<'_> {$(
            $(#[$doc])*
            pub fn $method(&self) -> $crate::TensorSpec {
                self.checked_spec(stringify!($result))
            }
        )+}
    };
}
pub(crate) use specs;

/// Passes whose routes take the operation's own structs. `need` says what they need of each tensor, as in
/// [`Staging::all`].
#[allow(clippy::type_complexity)]
impl Work<'_> {
    /// # Safety
    /// That of [`Op::forward`], and the routes ask for no more than it and `need`.
    pub(crate) unsafe fn forward<'a, 'o, O: Op<Problem<'a>: Sync>>(
        self,
        (plan, outputs): (&Plan<'a, O>, &O::Outputs<'o>),
        need: fn(&O::Problem<'a>, &str) -> Need,
        gpu: unsafe fn(&Stream, &DeviceProperties, &O::Problem<'a>, &O::Inputs<'a>, &O::Outputs<'o>) -> Result<()>,
        cpu: unsafe fn(&O::Problem<'a>, &O::Inputs<'a>, &O::Outputs<'o>) -> Result<()>,
    ) -> Result<()> {
        let (stream, problem, need) = (plan.stream, &plan.problem, |name: &str| need(&plan.problem, name));
        let describe = |s: &mut Staging<'_>| (s.all(&plan.inputs, need), s.declared(O::OUTPUTS, outputs, need));
        // SAFETY: the caller's promises, and staging meets the needs.
        unsafe {
            self.run(describe, |(inputs, outputs)| match stream.properties() {
                Some(device) => gpu(stream, device, problem, inputs, outputs),
                None => cpu(problem, inputs, outputs),
            })
        }
    }

    /// # Safety
    /// That of [`Backward::backward`], and the routes ask for no more than it, `need` and, on a GPU, `scratch_bytes`.
    pub(crate) unsafe fn backward<'a, 'i, 'o, O: Backward<Problem<'a>: Sync>>(
        self,
        (plan, incoming, to): (&Plan<'a, O>, &O::Incoming<'i>, &O::Gradients<'o>),
        need: fn(&O::Problem<'a>, &str) -> Need,
        scratch_bytes: fn(&DeviceProperties, &O::Problem<'a>, &O::Gradients<'o>) -> usize,
        gpu: unsafe fn(
            &Stream,
            &DeviceProperties,
            &O::Problem<'a>,
            &O::Inputs<'a>,
            &O::Incoming<'i>,
            &O::Gradients<'o>,
            DevicePtr,
        ) -> Result<()>,
        cpu: unsafe fn(&O::Problem<'a>, &O::Inputs<'a>, &O::Incoming<'i>, &O::Gradients<'o>) -> Result<()>,
    ) -> Result<()> {
        let (stream, problem, need) = (plan.stream, &plan.problem, |name: &str| need(&plan.problem, name));
        let bytes = stream.properties().map_or(0, |device| scratch_bytes(device, problem, to));
        let describe = |s: &mut Staging<'_>| {
            (s.all(&plan.inputs, need), s.declared(O::INCOMING, incoming, need), s.all(to, need), s.reserve(bytes))
        };
        // SAFETY: as in the forward.
        unsafe {
            self.run(describe, |(inputs, incoming, to, scratch)| match stream.properties() {
                Some(device) => gpu(stream, device, problem, inputs, incoming, to, *scratch),
                None => cpu(problem, inputs, incoming, to),
            })
        }
    }
}
