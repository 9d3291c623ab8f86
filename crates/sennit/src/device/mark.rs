//! What a binding needs to keep memory alive for work on another library's streams. Not a stable interface.

use super::{Stream, driver::EventHandle};
use crate::Result;

/// A place in a stream's work.
#[derive(Debug)]
pub struct Mark {
    /// Only its driver is used, so the stream itself may be gone.
    stream: Stream,
    event: EventHandle,
}

impl Mark {
    /// The end of what is now queued. There is none on the CPU, or while a graph is captured.
    pub fn new(stream: &Stream) -> Result<Option<Self>> {
        let Some(driver) = &stream.driver else { return Ok(None) };
        Ok(driver.record_event(stream.handle)?.map(|event| Self { stream: stream.clone(), event }))
    }

    /// Whether the work before it is done, or has failed for good. It does not wait.
    pub fn is_reached(&self) -> bool {
        // SAFETY: the event is ours.
        self.stream.gpu().and_then(|driver| unsafe { driver.is_reached(self.event) }).unwrap_or(true)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is ours. It fails only once the context is lost, and the event with it.
        drop(self.stream.gpu().and_then(|driver| unsafe { driver.destroy_event(self.event) }));
    }
}

impl Stream {
    /// Waits for every stream of the device, and leaves a fault to the next call.
    #[doc(hidden)]
    pub fn wait_for_device(&self) -> Result<()> {
        self.driver.as_ref().map_or(Ok(()), |driver| driver.synchronize_device())
    }
}
