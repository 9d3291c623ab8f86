//! What every pass is told. Start from a constructor and set fields, as later releases may add more.

use crate::View;
use crate::op::{options, tensors};

tensors! {
    /// The tensors that every pass reads, all on one device and with any strides.
    ///
    /// B is the batch, T the tokens, H the key heads, HV the value heads (a multiple of H) and N the sequences.
    /// The head size K is 1 to 256, and V is 1 to 512.
    #[derive(Clone, Copy)]
    pub struct Inputs {
        /// Queries, in bf16, fp16 or fp32.
        q: View<'a> = Activation[B, T, H, K],
        /// Keys, in bf16, fp16 or fp32.
        k: View<'a> = Activation[B, T, H, K],
        /// Values, in bf16, fp16 or fp32.
        v: View<'a> = Activation[B, T, HV, V],
        /// The log decay or the gate's input, `[B, T, HV, K]`, or `[B, T, HV]` with [`Options::scalar_gate`]. `None`
        /// means 0.
        g: Option<View<'a>> = Float,
        /// The step size or its logit, `[B, T, HV]`. `None` means 1.
        beta: Option<View<'a>> = Float;
        /// HV elements, for the fused gate. `None` means 0.
        a_log as "A_log": Option<View<'a>> = Float,
        /// `[HV, K]` or `[HV * K]`, or `[HV]` with [`Options::scalar_gate`], for the fused gate. `None` means 0.
        dt_bias: Option<View<'a>> = Float,
        /// `[N, HV, K, V]`, or `[N, HV, V, K]` with [`Options::state_v_first`]. `None` means 0.
        initial_state: Option<View<'a>> = Float,
        /// N + 1 int32 or int64 offsets, from 0, of the sequences that are packed into B = 1. Without it N = B.
        cu_seqlens: Option<View<'a>> = Index[OFFSETS],
    }
}

options! {
    /// The arithmetic around the recurrence, under the names of the Python functions. By default nothing is fused.
    pub struct Options {
        /// Multiplies the output. `None` means `K^-0.5`.
        scale: Option<f32> = None,
        /// q and k each become `x / sqrt(sum(x^2) + 1e-6)`.
        use_qk_l2norm_in_kernel as "use_qk_l2norm": bool = false,
        /// The log decay is `-exp(a_log) softplus(g + dt_bias)` and not g itself. Without it, `a_log`, `dt_bias` and
        /// `lower_bound` are refused.
        use_gate_in_kernel as "use_gate": bool = false,
        /// The step size is `sigmoid(beta)` and not beta itself.
        use_beta_sigmoid_in_kernel as "use_beta_sigmoid": bool = false,
        /// Doubles the fused sigmoid.
        allow_neg_eigval: bool = false,
        /// Promises a log decay of at least -5. With the fused gate, `lower_bound` is checked against it.
        safe_gate: bool = false,
        /// With the fused gate, the log decay is `lower_bound sigmoid(exp(a_log) (g + dt_bias))`. It must be negative.
        lower_bound: Option<f32> = None,
        /// States are `[N, HV, V, K]` and not `[N, HV, K, V]`.
        state_v_first: bool = false,
        /// A head has one decay for each token, and not K: the gated delta rule (GDN) in place of KDA. Its fused gate
        /// needs g and `a_log`, and has no `lower_bound`.
        scalar_gate: bool = false,
    }
}

impl Options {
    /// The norm, the sigmoid and the gate are fused. The gate is bounded if `lower_bound` is given.
    pub fn fused(lower_bound: Option<f32>) -> Self {
        Self {
            use_qk_l2norm_in_kernel: true,
            use_gate_in_kernel: true,
            use_beta_sigmoid_in_kernel: true,
            lower_bound,
            ..Self::default()
        }
    }
}
