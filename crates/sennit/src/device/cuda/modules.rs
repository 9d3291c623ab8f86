//! Loads modules on first use, and remembers their functions.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError, RwLock};
use std::{borrow::Cow, env, ffi::CString, fs, io, path::Path, ptr};

use super::check;
use super::sys::{self, CUfunction_attribute, CUstreamCaptureMode};
use crate::device::{KernelEntry, Module};
use crate::{Error, Result};

/// A block gets this much shared memory without the function's consent.
const DEFAULT_SHARED_BYTES: usize = 48 * 1024;

/// The modules and functions of one context. Handles are kept as numbers, and live as long as the process.
#[derive(Default)]
pub(super) struct Modules {
    modules: Mutex<HashMap<&'static str, usize>>,
    /// By the address of the kernel's entry: its handle, and the shared memory that it may be launched with. Every launch
    /// looks here, and a few comparisons take less than a hash.
    functions: RwLock<BTreeMap<usize, (usize, usize)>>,
}

impl Modules {
    /// The kernel's function, ready for a launch with `shared_bytes`. A kernel is either always `overlapped` or never.
    /// The context must be current.
    pub(super) fn function(
        &self,
        kernel: &'static KernelEntry,
        shared_bytes: usize,
        overlapped: bool,
    ) -> Result<sys::CUfunction> {
        let key = ptr::from_ref(kernel).addr();
        let ready = || {
            let functions = self.functions.read().unwrap_or_else(PoisonError::into_inner);
            functions.get(&key).filter(|known| known.1 >= shared_bytes).map(|known| known.0 as sys::CUfunction)
        };
        if let Some(function) = ready() {
            return Ok(function);
        }
        // One thread at a time goes on, and looks again, so that no function's limit is ever lowered.
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = ready() {
            return Ok(function);
        }
        let _capture = RelaxedCapture::begin()?;
        let module = match modules.get(kernel.module.name) {
            Some(&module) => module as sys::CUmodule,
            None => load(kernel.module)?,
        };
        modules.insert(kernel.module.name, module as usize);
        let function = prepare(module, kernel.name, shared_bytes)?;
        if overlapped {
            // Kernels can share a multiprocessor only if they divide its memory alike between L1 and shared.
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            // SAFETY: the function was just found.
            check(unsafe { sys::cuFuncSetAttribute(function, attribute, 100) }, "preparing a kernel")?;
        }
        let known = (function as usize, shared_bytes.max(DEFAULT_SHARED_BYTES));
        self.functions.write().unwrap_or_else(PoisonError::into_inner).insert(key, known);
        Ok(function)
    }
}

/// The embedded fatbin, unless the folder `SENNIT_KERNEL_DIR` has one for this module.
fn image(module: &Module) -> Result<Cow<'static, [u8]>> {
    let Some(folder) = env::var_os("SENNIT_KERNEL_DIR").filter(|folder| !folder.is_empty()) else {
        return Ok(module.image.into());
    };
    let path = Path::new(&folder).join(format!("{}.fatbin", module.name));
    match fs::read(&path) {
        Ok(bytes) if is_whole_fatbin(&bytes) => Ok(bytes.into()),
        Ok(_) => Err(Error::Runtime(format!("SENNIT_KERNEL_DIR: {} is not a whole fatbin", path.display()))),
        Err(error) if error.kind() == io::ErrorKind::NotFound && Path::new(&folder).is_dir() => Ok(module.image.into()),
        Err(error) => Err(Error::Runtime(format!("SENNIT_KERNEL_DIR: cannot read {}: {error}", path.display()))),
    }
}

/// The driver is given no length, and reads as far as the header says.
fn is_whole_fatbin(image: &[u8]) -> bool {
    const MAGIC: [u8; 4] = 0xba55_ed50u32.to_le_bytes();
    let Some((header, body)) = image.split_first_chunk::<16>() else { return false };
    let [_, length] = bytemuck::cast::<_, [u64; 2]>(*header);
    header.starts_with(&MAGIC) && length <= body.len() as u64
}

fn load(module: &Module) -> Result<sys::CUmodule> {
    let image = image(module)?;
    // The driver reads an aligned image, and one that loads lazily may read it later, so this copy is never freed.
    let aligned = vec![0u128; image.len() / size_of::<u128>() + 1].leak();
    let mut handle = ptr::null_mut();
    // SAFETY: `aligned` is longer than the image. The driver reads a fatbin, whose header holds its length.
    let status = unsafe {
        aligned.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(image.as_ptr(), image.len());
        sys::cuModuleLoadData(&mut handle, aligned.as_ptr().cast())
    };
    check(status, format_args!("loading the module {}", module.name))?;
    Ok(handle)
}

fn prepare(module: sys::CUmodule, name: &str, shared_bytes: usize) -> Result<sys::CUfunction> {
    let symbol = CString::new(name).map_err(|_| Error::Runtime(format!("{name:?} is not a kernel's name")))?;
    let mut function = ptr::null_mut();
    // SAFETY: the module is loaded, and the name ends in a zero.
    let status = unsafe { sys::cuModuleGetFunction(&mut function, module, symbol.as_ptr()) };
    check(status, format_args!("loading the kernel {name}"))?;
    if shared_bytes > DEFAULT_SHARED_BYTES {
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function was just found.
        let status = unsafe { sys::cuFuncSetAttribute(function, attribute, shared_bytes as i32) };
        check(status, format_args!("giving {name} {shared_bytes} bytes of shared memory"))?;
    }
    Ok(function)
}

/// While it lives, this thread may load code, map memory and query events even if a graph is being captured.
pub(super) struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    pub(super) fn begin() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps the thread's mode with ours.
        check(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }, "setting the capture mode")?;
        Ok(Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: it swaps the earlier mode back.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}
