//! Faults that only a GPU can see. A kernel leaves one in mapped host memory, and the next call raises it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock};
use std::{mem, ptr};

use super::{Device, Stream, cuda, driver::Mapped};
use crate::kernels::faults::{Fault, FaultRecord, FaultSite};
use crate::{Error, Result};

/// Says what is wrong with an argument, in the words of the CPU route.
pub(crate) type Explain = fn(&Fault) -> String;

/// A function, and its words for the faults of its kernels.
pub(crate) type Reporter = (&'static str, Explain);

/// What one GPU's driver keeps for the reports of its kernels.
#[derive(Default)]
pub struct Faults {
    /// A `FaultRecord`. It is mapped for the first kernel that may report.
    record: OnceLock<Mapped>,
    /// By their codes. Whoever takes a fault holds the write lock.
    codes: RwLock<Vec<Reporter>>,
}

impl Faults {
    fn code(&self, (function, explain): Reporter) -> u32 {
        let is_ours = |known: &Reporter| ptr::fn_addr_eq(known.1, explain) && known.0 == function;
        let known = self.codes.read().unwrap_or_else(PoisonError::into_inner).iter().position(is_ours);
        known.unwrap_or_else(|| {
            let mut codes = self.codes.write().unwrap_or_else(PoisonError::into_inner);
            codes.push((function, explain));
            codes.len() - 1
        }) as u32
    }

    /// The fault that waits for the host, if any. It is given once.
    fn take(&self, device: Device) -> Result<()> {
        let Some(mapped) = self.record.get() else { return Ok(()) };
        let record = mapped.host.as_ptr::<FaultRecord>();
        // SAFETY: the record stays mapped, and both sides use these two words only through atomic accesses.
        let [posted, taken] =
            unsafe { [&raw mut (*record).posted, &raw mut (*record).taken].map(|word| AtomicU32::from_ptr(word)) };
        let waiting = || Some(posted.load(Ordering::Acquire)).filter(|&count| count != taken.load(Ordering::Relaxed));
        if waiting().is_none() {
            return Ok(());
        }
        let codes = self.codes.write().unwrap_or_else(PoisonError::into_inner);
        let Some(count) = waiting() else { return Ok(()) };
        // SAFETY: the fault was posted, and no kernel writes another until it is taken.
        let (code, fault) = unsafe { ((*record).code, (*record).fault) };
        taken.store(count, Ordering::Release);
        let unknown = || Error::Runtime(format!("a kernel on {device} wrote over sennit's record of faults"));
        let (function, explain) = codes.get(code as usize).ok_or_else(unknown)?;
        Err(Error::Value(format!("in an earlier call of {function} on {device}, {}", explain(&fault))))
    }
}

impl Stream {
    /// Where a kernel of `function` reports. The site stays valid, so a graph may keep it.
    pub(crate) fn fault_site(&self, function: &'static str, explain: Explain) -> Result<FaultSite> {
        let driver = self.gpu()?;
        let faults = driver.faults()?;
        let mapped = match faults.record.get() {
            Some(mapped) => mapped,
            None => {
                let mapped = driver.map_host_memory(mem::size_of::<FaultRecord>())?;
                faults.record.get_or_init(|| mapped)
            }
        };
        Ok(FaultSite {
            record: mapped.device,
            code: faults.code(self.reporter.copied().unwrap_or((function, explain))),
        })
    }

    /// The same stream, for a function that is built from operations, and whose caller knows none of their names.
    pub(crate) fn reporting_as(&self, reporter: &'static Reporter) -> Self {
        let mut stream = self.clone();
        stream.reporter = Some(reporter);
        stream
    }

    /// Fails if a kernel has reported a fault on this device since the last one was raised. It does not wait.
    pub(crate) fn raise_fault(&self) -> Result<()> {
        self.driver.as_ref().map_or(Ok(()), |driver| driver.faults()?.take(self.device()))
    }
}

/// Waits for all streams of every GPU that sennit has used, and then fails if a kernel found a fault in its arguments.
pub fn synchronize() -> Result<()> {
    let gpus = cuda::opened();
    gpus.iter().try_for_each(|(_, driver)| driver.synchronize_device())?;
    gpus.iter().try_for_each(|(ordinal, driver)| driver.faults()?.take(Device::Cuda(*ordinal)))
}
