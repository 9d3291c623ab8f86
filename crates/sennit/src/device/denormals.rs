//! Flushing denormal floats to zero. Decayed states pass through that range, where one instruction
//! can take a hundred times as long, and nothing in it can show in a result.

/// Runs `work` with denormals flushed on this thread, and then restores the thread's mode.
pub(super) fn flushed(work: &mut dyn FnMut()) {
    struct Restore(mode::Bits);
    impl Drop for Restore {
        fn drop(&mut self) {
            mode::set(self.0);
        }
    }

    let restore = Restore(mode::get());
    mode::set(restore.0 | mode::FLUSH);
    // An opaque call keeps the compiler from moving arithmetic across the change of mode.
    std::hint::black_box(work)();
}

#[cfg(target_arch = "x86_64")]
mod mode {
    use std::arch::asm;

    pub type Bits = u32;
    /// MXCSR's flush-to-zero and denormals-are-zero.
    pub const FLUSH: Bits = 1 << 15 | 1 << 6;

    pub fn get() -> Bits {
        let mut bits = 0;
        // SAFETY: this stores four bytes to a local of that size.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits
    }

    pub fn set(bits: Bits) {
        // SAFETY: the bits differ from the thread's own only in `FLUSH`, which changes the values of
        // denormals alone. The code that runs under it never addresses memory by a float.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// 64-bit Arm handles denormals at full speed, and other targets are not tuned.
#[cfg(not(target_arch = "x86_64"))]
mod mode {
    pub type Bits = u32;
    pub const FLUSH: Bits = 0;

    pub fn get() -> Bits {
        0
    }

    pub fn set(_: Bits) {}
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    #[test]
    fn denormals_are_flushed_inside_and_kept_afterwards() {
        let denormal = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
        super::flushed(&mut || assert_eq!(denormal(), 0));
        assert_ne!(denormal(), 0);
    }
}
