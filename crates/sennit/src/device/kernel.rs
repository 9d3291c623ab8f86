//! Compiled kernels, as the build script lists them.

use std::marker::PhantomData;

/// One compiled `.cu` file.
#[derive(Debug)]
pub struct Module {
    /// Its path under `kernels/` without the extension, such as `tensor/copy`. No two modules share a name.
    pub name: &'static str,
    /// Its fatbin. It is empty in a build without the `cuda` feature.
    pub image: &'static [u8],
}

/// One kernel of a module. Drivers know it by its address, so it must be a `static` or leaked.
#[derive(Debug)]
pub struct KernelEntry {
    /// The module that holds it.
    pub module: &'static Module,
    /// Its `extern "C"` name.
    pub name: &'static str,
    /// The size of its one parameter, for an emulator. The real driver reads it from the module.
    #[cfg_attr(not(feature = "driver-hook"), allow(dead_code))]
    pub params_bytes: usize,
}

/// A kernel whose parameter struct is `P`.
#[derive(Debug)]
pub(crate) struct Kernel<P> {
    pub(crate) entry: KernelEntry,
    params: PhantomData<fn(P)>,
}

impl<P> Kernel<P> {
    pub(crate) const fn new(module: &'static Module, name: &'static str) -> Self {
        Self { entry: KernelEntry { module, name, params_bytes: size_of::<P>() }, params: PhantomData }
    }
}
