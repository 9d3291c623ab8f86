//! A declaration as data, which the checks and the bindings walk.

use super::{Argument, Backward, Call, Op, Tensors};
use crate::Result;

/// What an argument is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A tensor that is read.
    Read,
    /// A tensor that is written.
    Written,
    /// Anything with a truth value.
    Flag,
    /// A float.
    Number,
    /// An integer that a compiled graph fixes.
    Integer,
    /// An integer that is not negative, and may vary in a compiled graph.
    Size,
    /// Two floats.
    Numbers,
    /// Two integers.
    Integers,
    /// A float dtype.
    DType,
    /// A struct, which stands for its fields.
    Group,
}

/// What a tensor must be. A name in it is another tensor's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// Whatever its operation accepts.
    Any,
    /// Of any float dtype.
    Float,
    /// Of any float dtype, and torch's autocast lowers it.
    Activation,
    /// Of any float dtype, and read and written in place.
    Updated,
    /// int32 or int64.
    Index,
    /// int32 or int64. For a call on a GPU, a binding first copies it there from the host.
    Uploaded,
    /// fp32.
    F32,
    /// int32.
    I32,
    /// In the dtype of this input.
    Like(&'static str),
    /// In the dtype and shape of this input. A binding also gives it that input's order of axes in memory.
    Same(&'static str),
    /// Bytes for the backward, whose layout belongs to the route.
    Tape,
    /// This result of the forward.
    Saved(&'static str),
    /// The gradient of this result or input, in its dtype and shape.
    GradientOf(&'static str),
    /// The gradient of this input, which may also be fp32.
    WideGradientOf(&'static str),
    /// This result of the forward, which the backward writes once more.
    Again(&'static str),
}

/// A named size. One in capitals is whatever the first input with that name shows, and `..` is any number of leading
/// sizes that are found in the same way. One in lower case comes from the operation.
#[derive(Debug, Clone, Copy)]
pub struct Dim {
    /// As it was declared.
    pub name: &'static str,
    /// A hash of the name, since every call compares many.
    pub(super) key: u32,
    pub(super) is_derived: bool,
}

impl Dim {
    pub(crate) const fn new(name: &'static str) -> Self {
        let (mut key, mut i) = (0u32, 0);
        while i < name.len() {
            key = key.wrapping_mul(131).wrapping_add(name.as_bytes()[i] as u32);
            i += 1;
        }
        Self { name, key, is_derived: name.as_bytes()[0].is_ascii_lowercase() }
    }

    pub(super) fn is_leading(self) -> bool {
        self.key == const { Self::new("..").key }
    }
}

/// An argument or a result.
#[derive(Debug, Clone, Copy)]
pub struct Field {
    /// Its name in an operator's schema, and in rules.
    pub name: &'static str,
    /// Its name in errors.
    pub label: &'static str,
    /// What it is.
    pub kind: Kind,
    /// Whether it may be left out.
    pub optional: bool,
    /// What a tensor must be.
    pub rule: Rule,
    /// A tensor's shape, unless its operation checks that.
    pub dims: Option<&'static [Dim]>,
    /// The argument that asks for an optional result, by being true or by being given.
    pub when: Option<&'static str>,
}

impl Field {
    /// `names` is empty, or a name that replaces `own`, or that and a label.
    pub(crate) const fn of<T: Argument>(own: &'static str, names: &[&'static str]) -> Self {
        let (name, label) = match *names {
            [] => (own, own),
            [name] => (name, name),
            [name, .., label] => (name, label),
        };
        Self { name, label, kind: T::KIND, optional: T::OPTIONAL, rule: Rule::Any, dims: None, when: None }
    }

    pub(super) fn has_derived(&self) -> bool {
        self.dims.unwrap_or_default().iter().any(|dim| dim.is_derived)
    }

    /// The input or result that its rule names.
    pub fn source(&self) -> Option<&'static str> {
        use Rule::{Again, GradientOf, Like, Same, Saved, WideGradientOf};
        let (Like(name) | Same(name) | Saved(name) | GradientOf(name) | WideGradientOf(name) | Again(name)) = self.rule
        else {
            return None;
        };
        Some(name)
    }
}

type Pass = fn(&mut Call<'_>) -> Result<()>;

/// One form of an operation, without its types.
#[derive(Debug, Clone, Copy)]
pub struct Operation {
    /// Its name in `torch.ops.sennit`.
    pub operator: &'static str,
    /// The public function that it serves.
    pub function: &'static str,
    /// Plans the call, and queues its forward.
    pub forward: Pass,
    /// The same for the backward.
    pub backward: Option<Pass>,
    /// Whether a new gradient has its input's order of axes in memory, and is not row-major.
    pub gradients_in_order: bool,
    describe: fn(&mut Vec<Field>),
    /// The operation's outputs, what comes in to its backward, and its gradients.
    fields: [&'static [Field]; 3],
    results: Option<&'static [&'static str]>,
}

/// A tensor that a pass can write, with the places that a call would otherwise look up by name.
#[derive(Debug, Clone, Copy)]
pub struct Output {
    /// As it was declared.
    pub field: Field,
    /// Its place among the tensors that are returned.
    pub returned: Option<usize>,
    /// The argument that it is.
    pub argument: Option<usize>,
    pub(super) asked_by: Option<usize>,
    /// The argument whose order of axes it follows.
    pub(super) model: Option<usize>,
}

/// The fields of one form, with its arguments in one list.
#[derive(Debug, Clone)]
pub struct Signature {
    /// In the order in which a caller passes them.
    pub arguments: Vec<Field>,
    /// All of the operation's.
    pub outputs: Vec<Output>,
    /// What a backward takes after the arguments: the tape, saved results and the results' gradients.
    pub incoming: Vec<Field>,
    /// The outputs of the backward. It is empty if there is none.
    pub gradients: Vec<Output>,
}

impl Operation {
    pub(crate) const fn new<O: Op>(
        operator: &'static str,
        function: &'static str,
        describe: fn(&mut Vec<Field>),
        forward: Pass,
    ) -> Self {
        let fields = [O::OUTPUTS, &[], &[]];
        Self { operator, function, forward, backward: None, gradients_in_order: false, describe, fields, results: None }
    }

    /// Returns these outputs, in place of all that are no arguments and no tape.
    pub(crate) const fn results(self, names: &'static [&'static str]) -> Self {
        Self { results: Some(names), ..self }
    }

    pub(crate) const fn backward<O: Backward>(self, pass: Pass) -> Self {
        let fields = [O::OUTPUTS, O::INCOMING, O::Gradients::FIELDS];
        Self { backward: Some(pass), gradients_in_order: O::GRADIENTS_IN_ORDER, fields, ..self }
    }

    /// A flag that asks for a result is added at the end, unless it is among the arguments.
    pub fn signature(&self) -> Signature {
        let place = |fields: &[Field], name: Option<&str>| fields.iter().position(|field| Some(field.name) == name);
        let ([outputs, incoming, gradients], mut arguments) = (self.fields, Vec::new());
        (self.describe)(&mut arguments);
        let results = Vec::from_iter(outputs.iter().copied().filter(|output| match self.results {
            Some(names) => names.contains(&output.name),
            None => output.rule != Rule::Tape && place(&arguments, Some(output.name)).is_none(),
        }));
        for flag in results.iter().filter_map(|result| result.when) {
            if place(&arguments, Some(flag)).is_none() {
                arguments.push(Field::of::<bool>(flag, &[]));
            }
        }
        let tape = outputs.iter().filter(|output| output.rule == Rule::Tape && self.backward.is_some());
        let tape = tape.map(|tape| Field { kind: Kind::Read, optional: false, ..*tape });
        // A form may lack the last of its operation's inputs and results, and then it lacks their gradients.
        let incoming = incoming.iter().filter(|field| !field.optional || place(&results, field.source()).is_some());
        let mut places = 0..;
        let gradients = gradients.iter().map(|&field| {
            let input = place(&arguments, field.source());
            let (returned, model) = (input.and_then(|_| places.next()), input.filter(|_| self.gradients_in_order));
            Output { field, returned, argument: None, asked_by: None, model }
        });
        let outputs = outputs.iter().map(|&field| {
            let [returned, argument] = [&results, &arguments].map(|fields| place(fields, Some(field.name)));
            let model = place(&arguments, field.source()).filter(|_| matches!(field.rule, Rule::Same(_)));
            Output { field, returned, argument, asked_by: returned.and(place(&arguments, field.when)), model }
        });
        let (outputs, gradients) = (outputs.collect(), gradients.collect());
        Signature { outputs, incoming: tape.chain(incoming.copied()).collect(), gradients, arguments }
    }
}
