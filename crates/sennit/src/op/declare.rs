//! The macros with which operations are declared. `ops/layer/decay/mod.rs` is a short example.
//!
//! A field is written `name: Type = Rule(tensor)[dims] if flag`, where all that follows the type is optional. After the
//! name, `as "other"` renames it for Python and in errors, and `as "other" / "label"` gives errors a name of their own.

/// A [`Field`](super::Field).
macro_rules! field {
    ($name:ident $(as $($names:literal)/+)?: $type:ty
        $(= $rule:ident $(($of:ident))? $([$($dim:tt),*])? $(if $flag:ident)?)?) => {
        $crate::op::Field {
            $(rule: $crate::op::Rule::$rule $((stringify!($of)))?, $(when: Some(stringify!($flag)),)?
                $(dims: Some(const { &[$($crate::op::Dim::new(stringify!($dim))),*] }),)?)?
            ..$crate::op::Field::of::<$type>(stringify!($name), &[$($($names),+)?])
        }
    };
}

/// A struct of tensors with the lifetime `'a`. Its `new` takes the fields before the semicolon, and leaves out the rest.
macro_rules! tensors {
    ($(#[$meta:meta])* $vis:vis struct $name:ident) => {};
    ($(#[$meta:meta])* $vis:vis struct $name:ident {$($($(#[$doc:meta])* $field:ident $(as $($names:literal)/+)?:
        $type:ty = $rule:ident $(($of:ident))? $([$($dim:tt),*])? $(if $flag:ident)?),* $(,)?);+}) => {
        $(#[$meta])*
        #[derive(Debug)]
        #[non_exhaustive]
        $vis struct $name<'a> {
            $($($(#[doc = concat!("`", stringify!([$($dim),*]), "`.")])? $(#[$doc])* pub $field: $type,)*)+
        }
        $crate::op::tensors!(@new $vis $name $([$($field: $type),*])+);

        impl<'a> $crate::op::Tensors for $name<'a> {
            const FIELDS: &'static [$crate::op::Field] = &[$($(
                $crate::op::field!($field $(as $($names)/+)?: $type = $rule $(($of))? $([$($dim),*])? $(if $flag)?),
            )*)+];

            fn views(&self) -> impl Iterator<Item = Option<&$crate::tensor::RawView>> + Clone {
                [$($($crate::op::Slot::get(&self.$field),)*)+].into_iter()
            }

            #[inline(always)]
            fn build(mut next: impl FnMut() -> $crate::Result<Option<$crate::tensor::RawView>>) -> $crate::Result<Self> {
                Ok(Self { $($($field: $crate::op::Slot::filled(next()?),)*)+ })
            }
        }
    };
    (@new $vis:vis $name:ident [$($field:ident: $type:ty),*] $([$($other:ident: $_type:ty),*])?) => {
        #[allow(dead_code)] // a struct that only groups a form's arguments is never made by hand
        impl<'a> $name<'a> {
            /// These tensors, and none of the others.
            $vis fn new($($field: impl Into<$type>),*) -> Self {
                Self { $($field: $field.into(),)* $($($other: None),*)? }
            }
        }
    };
}

/// A struct of options with their defaults. It gains the field `route`.
macro_rules! options {
    ($(#[$meta:meta])* $vis:vis struct $name:ident) => {};
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$doc:meta])* $field:ident $(as $($names:literal)/+)?: $type:ty = $default:expr),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq)]
        #[non_exhaustive]
        $vis struct $name {
            $($(#[$doc])* #[doc = concat!("\n\nThe default is `", stringify!($default), "`.")] pub $field: $type,)*
            /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to the plan.
            pub route: Option<$crate::Route>,
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* route: None }
            }
        }

        impl $crate::op::Argument for $name {
            const MEMBERS: &'static [$crate::op::Field] = &[$($crate::op::field!($field $(as $($names)/+)?: $type)),*];

            fn read(call: &mut $crate::op::Call<'_>) -> $crate::Result<Self> {
                Ok(Self { $($field: $crate::op::Argument::read(call)?,)* route: call.route() })
            }
        }
    };
}

/// The struct of wanted gradients, and that of new ones. Fields after the semicolon are those of optional inputs.
/// After `=>` comes a result that the backward can write again.
macro_rules! gradients {
    ($vis:vis struct $name:ident, $owned:ident) => {};
    ($vis:vis struct $name:ident, $owned:ident {$($field:ident = $rule:ident($of:ident)),+ $(,)?
        $(; $($field2:ident = $rule2:ident($of2:ident)),+ $(,)?)? $(=> $again:ident)?}) => {
        $crate::op::tensors! {
            /// Where the wanted gradients go. Each has its input's shape and dtype, and a wide one may also be fp32.
            #[derive(Default)]
            $vis struct $name {;
                $(#[doc = stringify!($rule($of))] $field: Option<$crate::ViewMut<'a>> = $rule($of),)+
                $($(#[doc = stringify!($rule2($of2))] $field2: Option<$crate::ViewMut<'a>> = $rule2($of2),)+)?
                $(#[doc = "The forward's result once more."] $again: Option<$crate::ViewMut<'a>> = Again($again))?
            }
        }

        #[doc = concat!("The gradient of each input that was given. The wide ones of [`", stringify!($name), "`] are fp32.")]
        #[derive(Debug)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        $vis struct $owned { $(pub $field: $crate::Tensor,)+ $($(pub $field2: Option<$crate::Tensor>),+)? }

        impl $crate::op::Owned for $owned {
            fn collect(mut next: impl FnMut() -> Option<$crate::Tensor>) -> Self {
                Self { $($field: next().expect("its input is not optional"),)+ $($($field2: next()),+)? }
            }
        }
    };
}

/// An [`Operation`](super::Operation): arguments in a binding's order, and the expression that makes a plan of them.
/// `results` picks among the outputs. Only `with backward` does the form have its operation's backward.
macro_rules! form {
    ($op:ty, operator $operator:literal, function $function:expr $(, results [$($result:ident),*])? $(, with $backward:ident)?;
     |$call:ident, $($name:ident $(as $($names:literal)/+)?: $type:ty $(= $rule:ident $(($of:ident))? $([$($dim:tt),*])?)?),+ $(,)?|
     $plan:expr) => {{
        fn describe(list: &mut Vec<$crate::op::Field>) {
            $(<$type as $crate::op::Argument>::describe(
                $crate::op::field!($name $(as $($names)/+)?: $type $(= $rule $(($of))? $([$($dim),*])?)?), list);)+
        }

        #[allow(unused_variables)]
        fn plan<'a>($call: &mut $crate::op::Call<'a>) -> $crate::Result<$crate::op::Plan<'a, $op>> {
            $(let $name: $type = $crate::op::Argument::read($call)?;)+
            $plan
        }

        $crate::op::Operation::new::<$op>($operator, $function, describe, |call| call.forward(plan))
            $(.results(&[$(stringify!($result)),*]))? $(.$backward::<$op>(|call| call.backward(plan)))?
    }};
}

/// Declares an operation. A section without braces names a struct that is declared elsewhere, and one with parentheses
/// is a bare view. With `operator`, its `OPERATION` takes the inputs, what it updates, the options and the flags.
macro_rules! operation {
    ($(#[$doc:meta])* $vis:vis struct $op:ident, plan $plan:ident, function $function:literal $(, operator $operator:literal)?;
     $(#[$inputs_doc:meta])* inputs $inputs:ident $({$($input:tt)*})?;
     $(#[$options_doc:meta])* options $options:ident $({$($option:tt)*})?;
     $(#[$outputs_doc:meta])* outputs $outputs:ident $({$($output:tt)*})? $(($($bare_output:tt)*))?;
     $($(#[$incoming_doc:meta])* incoming $incoming:ident $({$($field:tt)*})? $(($($bare:tt)*))?;
       gradients $gradients:ident, $owned:ident $({$($gradient:tt)*})?; $($tape:ident;)?)?) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        $vis struct $op;

        #[doc = concat!("Checked inputs of [`", stringify!($op), "`], and the route that will run them.")]
        $vis type $plan<'a> = $crate::op::Plan<'a, $op>;

        $crate::op::tensors!($(#[$inputs_doc])* #[derive(Clone, Copy)] $vis struct $inputs $({$($input)*})?);
        $crate::op::options!($(#[$options_doc])* $vis struct $options $({$($option)*})?);
        $crate::op::tensors!($(#[$outputs_doc])* $vis struct $outputs $({$($output)*})?);
        $crate::op::operation!(@kind $op $($incoming $($tape)?)?);
        $crate::op::operation!(@form $op $inputs $options [$($operator)?] $($incoming backward)?);

        impl $crate::op::OutputsOf<$op> for $outputs<'_> {}
        impl $crate::op::Declared for $op {
            const FUNCTION: &'static str = $function;
            const OUTPUTS: &'static [$crate::op::Field] =
                [$(const { &[$crate::op::field!($($bare_output)*)] },)? <$outputs as $crate::op::Tensors>::FIELDS][0];
            const ROUTE: fn(&$options) -> Option<$crate::Route> = |options| options.route;
            type Inputs<'a> = $inputs<'a>;
            type Options = $options;
            type Outputs<'a> = $outputs<'a>;
        }
        $(
            $crate::op::tensors!($(#[$incoming_doc])* #[derive(Clone, Copy)] $vis struct $incoming $({$($field)*})?);
            $crate::op::gradients!($vis struct $gradients, $owned $({$($gradient)*})?);

            impl $crate::op::IncomingOf<$op> for $incoming<'_> { type Own = Self; }
            impl $crate::op::Differentiable for $op {
                const INCOMING: &'static [$crate::op::Field] =
                    [$(const { &[$crate::op::field!($($bare)*)] },)? <$incoming as $crate::op::Tensors>::FIELDS][0];
                type Incoming<'a> = $incoming<'a>;
                type Gradients<'a> = $gradients<'a>;
                type Owned = $owned;
            }
        )?
    };
    (@kind $op:ident) => { impl $crate::op::Step for $op {} };
    (@kind $op:ident $incoming:ident) => { impl $crate::op::Untaped for $op {} };
    (@form $op:ident $inputs:ident $options:ident [$operator:literal] $($incoming:ident $backward:ident)?) => {
        impl $op {
            pub(crate) const OPERATION: $crate::op::Operation = $crate::op::form!(
                $op, operator $operator, function <$op as $crate::op::Declared>::FUNCTION $(, with $backward)?;
                |call, inputs: $inputs<'_>, updates: $crate::op::Updates<$op>, options: $options|
                $crate::op::Plan::new(call.stream(), &inputs, &options));
        }
    };
    (@$rule:ident $($taped_or_without_operator:tt)*) => {};
}

pub(crate) use {field, form, gradients, operation, options, tensors};
