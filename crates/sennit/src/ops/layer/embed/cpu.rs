//! One thread copies all rows.

use crate::View;
use crate::op::check::host_indices;
use crate::tensor::RawView;

pub(super) unsafe fn forward(table: RawView, ids: &View<'_>, out: RawView) {
    let bytes = table.shape()[1] * table.dtype().size();
    for (token, id) in host_indices(ids).enumerate() {
        let (source, target) = (table.ptr.add_bytes(id as usize * bytes), out.ptr.add_bytes(token * bytes));
        // SAFETY: the caller's promise.
        unsafe { target.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), bytes) };
    }
}
