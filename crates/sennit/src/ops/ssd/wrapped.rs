//! Plans whose `new` takes more than a struct of tensors and the options. Each wraps the plan of a private operation.

/// The struct, and the methods that it passes on.
macro_rules! wrapped_plan {
    ($(#[$doc:meta])* pub struct $name:ident($plan:ident), outputs $outputs:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone)]
        pub struct $name<'a>($plan<'a>);

        impl $name<'_> {
            /// The route, and why it was taken.
            pub fn choice(&self) -> $crate::Choice {
                self.0.choice()
            }

            /// The workspace that [`Self::run`] needs for these outputs.
            pub fn workspace_bytes(&self, outputs: &$outputs<'_>) -> $crate::Result<usize> {
                self.0.workspace_bytes(outputs)
            }

            /// Queues the work. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it
            /// needs.
            pub fn run(&self, outputs: &mut $outputs<'_>, workspace: Option<ViewMut<'_>>) -> $crate::Result<()> {
                self.0.run(outputs, workspace)
            }
        }
    };
}

pub(super) use wrapped_plan;
