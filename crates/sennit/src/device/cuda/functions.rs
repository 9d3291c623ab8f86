//! Binds C functions to a library of our choice.
//!
//! cudarc's own functions open the first library that has the unversioned name, which may be a toolkit's stub or an old
//! copy. So only its types are used, and its signatures to check ours.

/// Declares each function as in the cudarc module `$like`. It is looked up in `$library()` at its first call, and
/// returns `$absent` if the library or the symbol is missing.
macro_rules! functions {
    (in $library:path, like $like:ident, else $absent:expr => $status:ty;
     $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub(in crate::device::cuda) unsafe fn $name($($argument: $type),*) -> $status {
            type Function = unsafe extern "C" fn($($type),*) -> $status;
            const _: unsafe fn($($type),*) -> $status = $like::$name;
            static FUNCTION: std::sync::OnceLock<Option<Function>> = std::sync::OnceLock::new();
            // SAFETY: the symbol has this type, as the line above checks, and the library is never closed.
            let find = || $library().and_then(|it| unsafe { it.get::<Function>(stringify!($name)) }.ok().map(|f| *f));
            // SAFETY: the caller's promise.
            FUNCTION.get_or_init(find).map_or($absent, |function| unsafe { function($($argument),*) })
        }
    )*};
}
pub(super) use functions;
