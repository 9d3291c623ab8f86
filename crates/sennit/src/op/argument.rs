//! The types that a declaration may name, and how a binding's values become them.

use std::marker::PhantomData;

use super::check::Named;
use super::{Call, Declared, Field, Kind, Rule, Value};
use crate::tensor::RawView;
use crate::{DType, Error, Result, Tensor, View, ViewMut};

/// One argument of a binding, or a struct of several.
pub(crate) trait Argument: Sized {
    const KIND: Kind = Kind::Group;
    const OPTIONAL: bool = false;
    /// Those of a struct.
    const MEMBERS: &'static [Field] = &[];

    /// Adds its fields to a signature. `own` is how it was declared.
    fn describe(own: Field, list: &mut Vec<Field>) {
        if Self::KIND == Kind::Group { list.extend(Self::MEMBERS) } else { list.push(own) }
    }

    /// Takes the next of a call's arguments.
    fn read(call: &mut Call<'_>) -> Result<Self>;
}

/// A field of a struct of tensors.
pub(crate) trait Slot {
    fn get(&self) -> Option<&RawView>;

    /// The view must be given unless the slot is optional.
    fn filled(view: Option<RawView>) -> Self;
}

/// Tensors in the order of their declaration.
pub(crate) trait Tensors: Sized + Sync {
    /// It is empty for a bare view, whose operation declares it.
    const FIELDS: &'static [Field] = &[];
    const KIND: Kind = Kind::Group;

    fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone;

    /// From one call of `next` for each field. The caller picks a lifetime for which the views are borrowed.
    fn build(next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self>;

    /// With these as its first tensors. The others must be optional, and are left out.
    fn starting_with<T: Tensors>(first: &T) -> Self {
        let mut views = first.views();
        Self::build(|| Ok(views.next().flatten().copied())).expect("nothing here fails")
    }

    /// Each view with its name in errors.
    fn named(&self) -> impl Iterator<Item = Named<'_>> + Clone {
        Self::FIELDS.iter().map(|field| field.label).zip(self.views())
    }

    /// The view of this name, if it is given.
    fn find(&self, name: &str) -> Option<&RawView> {
        self.views().nth(Self::FIELDS.iter().position(|field| field.name == name)?)?
    }
}

impl<T: Tensors> Argument for T {
    const KIND: Kind = T::KIND;
    const MEMBERS: &'static [Field] = T::FIELDS;

    #[inline(always)]
    fn read(call: &mut Call<'_>) -> Result<Self> {
        T::build(
            #[inline(always)]
            || call.next_tensor(),
        )
    }
}

/// The most fields that a pair of structs has.
const MOST_FIELDS: usize = 24;

/// The fields of both, and then filler.
const fn joined(first: &[Field], second: &[Field]) -> [Field; MOST_FIELDS] {
    let mut all = [first[0]; MOST_FIELDS];
    let (front, back) = all.split_at_mut(first.len());
    front.copy_from_slice(first);
    back.split_at_mut(second.len()).0.copy_from_slice(second);
    all
}

/// The inputs of an operation that takes two structs.
impl<A: Tensors, B: Tensors> Tensors for (A, B) {
    const FIELDS: &'static [Field] =
        const { &joined(A::FIELDS, B::FIELDS) }.split_at(A::FIELDS.len() + B::FIELDS.len()).0;

    fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone {
        self.0.views().chain(self.1.views())
    }

    fn build(mut next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self> {
        Ok((A::build(&mut next)?, B::build(&mut next)?))
    }
}

/// A struct of new tensors.
pub(crate) trait Owned {
    /// From one call of `next` for each field, which gives `None` only for an optional one.
    fn collect(next: impl FnMut() -> Option<Tensor>) -> Self;
}

macro_rules! views {
    ($($view:ident: $kind:ident),*) => {$(
        impl Slot for $view<'_> {
            fn get(&self) -> Option<&RawView> {
                Some(&self.raw)
            }

            fn filled(view: Option<RawView>) -> Self {
                Self::new(view.expect("a tensor that is not optional is given"))
            }
        }

        impl Tensors for $view<'_> {
            const KIND: Kind = Kind::$kind;

            fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone {
                std::iter::once(self.get())
            }

            fn build(mut next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self> {
                next().map(Self::filled)
            }
        }
    )*};
}
views!(View: Read, ViewMut: Written);

impl<T: Slot> Slot for Option<T> {
    fn get(&self) -> Option<&RawView> {
        self.as_ref()?.get()
    }

    fn filled(view: Option<RawView>) -> Self {
        view.is_some().then(|| T::filled(view))
    }
}

impl<T: Argument> Argument for Option<T> {
    const KIND: Kind = T::KIND;
    const OPTIONAL: bool = true;

    fn read(call: &mut Call<'_>) -> Result<Self> {
        if !matches!(call.take(0), Value::Absent) {
            return T::read(call).map(Some);
        }
        call.take(1);
        Ok(None)
    }
}

macro_rules! settings {
    ($($type:ty: $kind:ident, $setting:pat => $value:expr;)*) => {$(
        impl Argument for $type {
            const KIND: Kind = Kind::$kind;

            fn read(call: &mut Call<'_>) -> Result<Self> {
                match *call.take(1) {
                    $setting => Ok($value),
                    other => Err(Error::Runtime(format!("a binding passed {other:?} for {:?}", Self::KIND))),
                }
            }
        }
    )*};
}
settings! {
    bool: Flag, Value::Flag(flag) => flag;
    f32: Number, Value::Number(number) => number;
    i64: Integer, Value::Integer(integer) => integer;
    usize: Size, Value::Size(size) => size;
    (f32, f32): Numbers, Value::Numbers(numbers) => numbers.into();
    [i64; 2]: Integers, Value::Integers(integers) => integers;
    DType: DType, Value::DType(dtype) => dtype;
}

/// An argument that is not needed to make the plan. It becomes the output of the same name, or asks for a result.
pub(crate) struct Passed<T>(PhantomData<T>);

impl<T: Argument> Argument for Passed<T> {
    const KIND: Kind = T::KIND;
    const OPTIONAL: bool = T::OPTIONAL;

    fn read(call: &mut Call<'_>) -> Result<Self> {
        call.take(1);
        Ok(Self(PhantomData))
    }
}

/// The same for all of an operation's outputs that are updated in place.
pub(crate) struct Updates<O>(PhantomData<O>);

impl<O: Declared> Updates<O> {
    fn fields() -> impl Iterator<Item = &'static Field> {
        O::OUTPUTS.iter().filter(|output| output.rule == Rule::Updated)
    }
}

impl<O: Declared> Argument for Updates<O> {
    fn describe(_: Field, list: &mut Vec<Field>) {
        list.extend(Self::fields());
    }

    fn read(call: &mut Call<'_>) -> Result<Self> {
        call.take(Self::fields().count());
        Ok(Self(PhantomData))
    }
}
