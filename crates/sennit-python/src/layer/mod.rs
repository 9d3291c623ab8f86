//! The convolution and the norm. Each borrows, plans, allocates, and runs without the GIL.

pub mod conv;
pub mod norm;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::caller::{Caller, Output};
use crate::dlpack::Borrowed;
use crate::error::Result;

/// A call's tensors, which Python passes in one tuple: x, the weight, and then `N` that may be `None`.
struct Tensors<'py, const N: usize> {
    x: Borrowed<'py>,
    weight: Borrowed<'py>,
    others: [Option<Borrowed<'py>>; N],
}

impl<'py, const N: usize> Tensors<'py, N> {
    fn borrow(tuple: &Bound<'py, PyTuple>, names: [&str; N]) -> Result<(Caller<'py>, Self)> {
        let caller = Caller::of("x", &*tuple.get_borrowed_item(0)?)?;
        let x = caller.input("x", &*tuple.get_borrowed_item(0)?)?;
        let weight = caller.input("weight", &*tuple.get_borrowed_item(1)?)?;
        let mut others = [const { None }; N];
        for (index, name) in names.into_iter().enumerate() {
            others[index] = caller.optional_input(name, &*tuple.get_borrowed_item(2 + index)?)?;
        }
        Ok((caller, Self { x, weight, others }))
    }

    /// Room for the `wanted` gradients of the first four tensors.
    fn gradients(
        &self,
        caller: &Caller<'py>,
        names: [&'static str; 4],
        wanted: [bool; 4],
    ) -> Result<[Option<Output<'py>>; 4]> {
        let inputs = [Some(&self.x), Some(&self.weight)].into_iter().chain(self.others.iter().map(Option::as_ref));
        let mut results = [const { None }; 4];
        for (index, input) in inputs.take(4).enumerate().filter(|&(index, _)| wanted[index]) {
            results[index] = input.map(|input| caller.allocate_in_order_of(names[index], input)).transpose()?;
        }
        Ok(results)
    }
}

fn finish_all<'py>(py: Python<'py>, results: [Option<Output<'py>>; 4]) -> Result<Bound<'py, PyTuple>> {
    Ok(PyTuple::new(py, results.into_iter().map(Output::optional_finish).collect::<PyResult<Vec<_>>>()?)?)
}
