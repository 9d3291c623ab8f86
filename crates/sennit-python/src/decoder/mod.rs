//! The decode step on weights that Python lends.

mod description;

use pyo3::prelude::*;
use sennit::decoder::{self, Rows};

use crate::caller::{Caller, Object};
use crate::error::{Result, guard};
use crate::trace;
use description::Reader;

#[pyclass(frozen, module = "sennit._native")]
pub struct Decoder {
    decoder: decoder::Decoder<'static>,
    /// The owners of the memory that `decoder` views.
    _weights: Vec<Py<PyAny>>,
}

#[pymethods]
impl Decoder {
    /// `description` is nested dicts with the fields of [`sennit::decoder`]'s structs.
    #[new]
    fn new(description: &Object<'_>) -> Result<Self> {
        guard(|| {
            let reader = Reader::new(Caller::of("embedding", &description.get_item("embedding")?)?);
            Ok(Self { decoder: reader.decoder(description)?, _weights: reader.into_owners() })
        })
    }

    fn workspace_bytes(&self, tokens: &Object<'_>, capacity: usize) -> Result<usize> {
        guard(|| {
            let caller = Caller::of("tokens", tokens)?;
            Ok(self.decoder.step_workspace_bytes(caller.stream(), tokens.len()?, capacity)?)
        })
    }

    /// `rows` are the tokens, lengths, positions, starts and slots.
    fn step<'py>(
        &self,
        rows: [Object<'py>; 5],
        caches: Vec<Object<'py>>,
        logits: &Object<'py>,
        workspace: &Object<'py>,
    ) -> Result<()> {
        guard(|| {
            let (py, caller) = (logits.py(), Caller::of("logits", logits)?);
            let [tokens, lengths, positions, starts, slots] = rows.each_ref().map(|x| caller.input("rows", x));
            let (tokens, lengths, positions, starts, slots) = (tokens?, lengths?, positions?, starts?, slots?);
            let mut rows = Rows::new(tokens.view(), lengths.view());
            (rows.positions, rows.starts, rows.slots) =
                (Some(positions.view()), Some(starts.view()), Some(slots.view()));

            let mut caches: Vec<_> = caches.iter().map(|x| caller.writable("caches", x)).collect::<Result<_>>()?;
            let mut caches: Vec<_> = caches.iter_mut().map(|x| x.view_mut("caches")).collect::<Result<_>>()?;
            let (mut logits, mut workspace) =
                (caller.writable("logits", logits)?, caller.writable("workspace", workspace)?);
            let (mut logits, workspace) = (logits.view_mut("logits")?, workspace.view_mut("workspace")?);
            let stream = caller.stream();
            trace::report(
                py,
                py.detach(|| self.decoder.step(stream, &rows, &mut caches, &mut logits, Some(workspace)))?,
            )
        })
    }
}
