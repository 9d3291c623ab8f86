//! No kernel ships without having run.

use std::ffi::c_int;

unsafe extern "C" {
    safe fn atexit(callback: extern "C" fn()) -> c_int;
    safe fn _exit(status: c_int) -> !;
}

/// Tests have no order, so the verdict comes when the program ends. It needs the others to run too.
#[test]
fn every_embedded_kernel_is_run() {
    extern "C" fn verdict() {
        let missed = sennit_emulator::kernels_never_run();
        if !missed.is_empty() {
            eprintln!("every_embedded_kernel_is_run FAILED: no test ran {}", missed.join(", "));
            _exit(101);
        }
    }
    assert_eq!(atexit(verdict), 0);
}
