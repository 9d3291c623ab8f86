//! Encodes tensor maps, and refuses what the real driver refuses.

use sennit::hook::{Swizzle, TensorMap, TensorMapSpec};
use sennit::{Error, Result};

const TAG: u64 = 0x7061_6d72_6f73_6e65;

/// The words are the fields of `Map` in `runtime/tma.cpp`.
pub fn encode(spec: &TensorMapSpec) -> Result<TensorMap> {
    let (element, swizzle) = (spec.dtype.size(), spec.swizzle == Swizzle::Bytes128);
    let row_bytes = spec.box_sizes[0] * element;
    let rules = [
        (spec.base.address() != 0 && spec.base.address().is_multiple_of(16), "the base is a multiple of 16, not null"),
        (spec.sizes.iter().all(|size| (1..=1 << 32).contains(size)), "sizes are 1 to 2^32"),
        (spec.stride_bytes.iter().all(|&s| s % 16 == 0 && s < 1 << 40), "strides are multiples of 16 below 2^40"),
        (spec.box_sizes.iter().all(|size| (1..=256).contains(size)), "a box's sizes are 1 to 256"),
        (row_bytes.is_multiple_of(16), "a box's row is a multiple of 16 bytes"),
        (!swizzle || row_bytes == 128, "a swizzled row has 128 bytes (shorter ones are not emulated)"),
    ];
    if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
        return Err(Error::Runtime(format!("a tensor map breaks the rule that {rule}: {spec:?}")));
    }
    let sizes = [&spec.sizes[..], &[element], &spec.stride_bytes, &spec.box_sizes].concat();
    let words = [TAG, spec.base.address(), swizzle.into()].into_iter().chain(sizes.into_iter().map(|s| s as u64));
    let mut map = TensorMap::default();
    map.opaque.iter_mut().zip(words).for_each(|(slot, word)| *slot = word);
    Ok(map)
}
