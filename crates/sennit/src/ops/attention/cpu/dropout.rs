//! Dropout's mask. `kernels/attention/portable/terms.cuh` makes the same one, and explains it.

/// What a sequence's tags are made from.
#[derive(Clone, Copy)]
pub(super) struct Salt(u64);

fn mix(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}

impl Salt {
    pub fn new(seed: i64, sequence: usize) -> Self {
        let mut x = (seed as u64).wrapping_add((sequence as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ x >> 31)
    }

    pub fn query_tag(self, head: usize, query: usize) -> u32 {
        mix(mix((self.0 as u32).wrapping_add(head as u32)) ^ query as u32) | 1
    }

    pub fn key_tag(self, key: usize) -> u32 {
        mix((self.0 >> 32) as u32 ^ key as u32) | 1
    }
}

/// The random bits of a query's and a key's weight.
#[inline(always)]
pub(super) fn draw(one_tag: u32, other_tag: u32) -> u32 {
    let product = u64::from(one_tag) * u64::from(other_tag);
    (product >> 32) as u32 ^ product as u32
}
