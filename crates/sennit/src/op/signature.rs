//! A declaration as data, which the checks and the bindings walk.

use super::{Argument, Backward, Op, Tensors};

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
    pub(super) key: u64,
}

impl Dim {
    pub(crate) const fn new(name: &'static str) -> Self {
        let (mut key, mut i) = (0u64, 0);
        while i < name.len() {
            key = key.wrapping_mul(131).wrapping_add(name.as_bytes()[i] as u64);
            i += 1;
        }
        Self { name, key }
    }

    pub(super) fn is_leading(self) -> bool {
        self.key == const { Self::new("..").key }
    }

    pub(super) fn is_derived(self) -> bool {
        self.name.as_bytes()[0].is_ascii_lowercase()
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

/// One form of an operation, with its arguments in one list.
#[derive(Debug, Clone)]
pub struct Signature {
    /// Its name in `torch.ops.sennit`.
    pub operator: &'static str,
    /// The public function that it serves.
    pub function: &'static str,
    /// In the order in which a caller passes them.
    pub arguments: Vec<Field>,
    /// In the order in which they are returned.
    pub results: Vec<Field>,
    /// What a backward takes after the arguments: the tape, saved results and the results' gradients.
    pub incoming: Vec<Field>,
    /// What a backward can return. It is empty if there is none.
    pub gradients: Vec<Field>,
    /// Whether a new gradient has its input's order of axes in memory, and is not row-major.
    pub gradients_in_order: bool,
}

impl Signature {
    /// `results` picks among the outputs, and `None` means all that are no arguments and no tape. A flag that asks for
    /// a result is added at the end, unless it is among the arguments.
    pub(crate) fn new<O: Op>(
        [operator, function]: [&'static str; 2],
        mut arguments: Vec<Field>,
        results: Option<&[&str]>,
    ) -> Self {
        let results: Vec<Field> = (O::OUTPUTS.iter().copied())
            .filter(|output| match results {
                Some(names) => names.contains(&output.name),
                None => output.rule != Rule::Tape && arguments.iter().all(|argument| argument.name != output.name),
            })
            .collect();
        for flag in results.iter().filter_map(|result| result.when) {
            if arguments.iter().all(|argument| argument.name != flag) {
                arguments.push(Field::of::<bool>(flag, &[]));
            }
        }
        let (incoming, gradients) = (Vec::new(), Vec::new());
        Self { operator, function, arguments, results, incoming, gradients, gradients_in_order: false }
    }

    pub(crate) fn with_backward<O: Backward>(self) -> Self {
        let tape = O::OUTPUTS.iter().filter(|output| output.rule == Rule::Tape);
        let tape = tape.map(|tape| Field { kind: Kind::Read, optional: false, ..*tape });
        // A form may lack the last of its operation's inputs and results, and then it lacks their gradients.
        let has_source = |fields: &[Field], field: &Field| fields.iter().any(|f| Some(f.name) == field.source());
        let incoming = O::INCOMING.iter().filter(|field| !field.optional || has_source(&self.results, field));
        Self {
            incoming: tape.chain(incoming.copied()).collect(),
            gradients: O::Gradients::FIELDS
                .iter()
                .filter(|field| has_source(&self.arguments, field))
                .copied()
                .collect(),
            gradients_in_order: O::GRADIENTS_IN_ORDER,
            ..self
        }
    }

    /// The place of an argument.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.arguments.iter().position(|argument| argument.name == name)
    }
}
