//! Host memory that a queued kernel reads and answers in, so that the host need not wait for the work after it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::Stream;
use super::driver::Mapped;
use crate::{DevicePtr, Error, Result};

/// The flag has a cache line to itself.
const FLAG_BYTES: usize = 128;
/// After this the host asks the driver to wait, which also tells of a kernel that failed.
const PATIENCE: Duration = Duration::from_millis(250);

/// Mapped memory is never freed, as that waits for the whole GPU. So it is used again: its stream, bytes and address.
static SPARE: Mutex<Vec<(Stream, usize, Mapped)>> = Mutex::new(Vec::new());

/// Bytes and a flag. From [`Self::hand_over`] they are a kernel's, until it sets the flag to 1.
pub(crate) struct Mailbox {
    stream: Stream,
    bytes: usize,
    memory: Mapped,
}

impl Mailbox {
    pub(crate) fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let bytes = (FLAG_BYTES + bytes).next_power_of_two().max(4096);
        let memory = match &stream.driver {
            None => stream.allocate(bytes).map(|host| Mapped { host, device: host }),
            Some(driver) => {
                let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
                let is_ours = |other: &Stream| other.gpu().is_ok_and(|other| std::ptr::addr_eq(other, &**driver));
                let found = spare.iter().position(|(other, size, _)| *size == bytes && is_ours(other));
                found.map_or_else(|| driver.map_host_memory(bytes), |index| Ok(spare.swap_remove(index).2))
            }
        }?;
        let mailbox = Self { stream: stream.clone(), bytes, memory };
        mailbox.flag().store(1, Ordering::Relaxed);
        Ok(mailbox)
    }

    fn flag(&self) -> &AtomicU32 {
        // SAFETY: the memory is aligned and ours, and a kernel writes this word in one piece.
        unsafe { AtomicU32::from_ptr(self.memory.host.as_ptr()) }
    }

    /// The flag and the bytes, for the kernel.
    pub(crate) fn on_device(&self) -> [DevicePtr; 2] {
        [self.memory.device, self.memory.device.add_bytes(FLAG_BYTES)]
    }

    /// Waits until the bytes are the host's, and gives their address.
    pub(crate) fn open(&self) -> Result<DevicePtr> {
        // A forked child does not have the memory.
        self.stream.driver.iter().try_for_each(|driver| driver.faults().map(drop))?;
        let (began, is_ours) = (Instant::now(), || self.flag().load(Ordering::Acquire) == 1);
        while !is_ours() && began.elapsed() < PATIENCE {
            thread::yield_now();
        }
        if !is_ours() {
            self.stream.gpu()?.synchronize(self.stream.handle)?;
        }
        let lost = || Error::Runtime("a step on the GPU did not answer".into());
        is_ours().then(|| self.memory.host.add_bytes(FLAG_BYTES)).ok_or_else(lost)
    }

    /// `queue` queues the kernel. If it fails, the bytes are the host's again once the stream is idle.
    pub(crate) fn hand_over<T>(&self, queue: impl FnOnce() -> Result<T>) -> Result<T> {
        self.flag().store(0, Ordering::SeqCst);
        queue().inspect_err(|_| {
            if self.stream.driver.iter().all(|driver| driver.synchronize(self.stream.handle).is_ok()) {
                self.flag().store(1, Ordering::Relaxed);
            }
        })
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.stream.driver.is_none() {
            // SAFETY: it came from `allocate`, and work on the CPU is done when its call returns.
            unsafe { self.stream.free(self.memory.host, self.bytes) };
        } else if self.open().is_ok() {
            SPARE.lock().unwrap_or_else(PoisonError::into_inner).push((self.stream.clone(), self.bytes, self.memory));
        }
    }
}
