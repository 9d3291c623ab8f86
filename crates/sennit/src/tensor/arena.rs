//! Carves scratch buffers out of one allocation.

use super::DevicePtr;

/// Hands out consecutive, aligned pieces of a buffer.
///
/// One function both sizes and carves a workspace: give it to [`Arena::measure`], and later run it on the real buffer.
#[derive(Debug)]
pub(crate) struct Arena {
    base: DevicePtr,
    used: usize,
}

impl Arena {
    /// Every piece starts a multiple of this many bytes after the base.
    pub(crate) const ALIGNMENT: usize = 256;

    pub(crate) fn new(base: DevicePtr) -> Self {
        Self { base, used: 0 }
    }

    /// The bytes that `carve` takes. The addresses that it gets must not be followed.
    pub(crate) fn measure<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self::new(DevicePtr::NULL);
        carve(&mut arena);
        arena.used
    }

    /// Room for `count` values of `T`.
    pub(crate) fn take<T>(&mut self, count: usize) -> DevicePtr {
        self.take_bytes(count * size_of::<T>())
    }

    pub(crate) fn take_bytes(&mut self, bytes: usize) -> DevicePtr {
        let piece = self.base.add_bytes(self.used);
        self.used += bytes.next_multiple_of(Self::ALIGNMENT);
        piece
    }

    /// Carves twice from the same bytes, for buffers that are never in use together.
    pub(crate) fn overlay<A, B>(
        &mut self,
        first: impl FnOnce(&mut Self) -> A,
        second: impl FnOnce(&mut Self) -> B,
    ) -> (A, B) {
        let mut other = Self { base: self.base, used: self.used };
        let both = (first(self), second(&mut other));
        self.used = self.used.max(other.used);
        both
    }

    /// Bytes handed out so far.
    pub(crate) fn used(&self) -> usize {
        self.used
    }
}
