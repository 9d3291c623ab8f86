//! What blocks keep between calls, and the checks of the caller's pools.

use super::checks::{self, MAX_CAPACITY, MAX_SIZE, within};
use super::parts::leading;
use super::space::Space;
use crate::op::check;
use crate::tensor::RawView;
use crate::{DType, Device, Result, TensorSpec, View, ViewMut, error::ensure};

/// How a cache grows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheKind {
    /// One for each sequence, in a pool `[slots, ..]`. A slot is dense, and all such pools have as many slots.
    State,
    /// One for each token, in a pool `[pages, page_size, ..]`, or `[rows, capacity, ..]` without a table. Its last stride
    /// is 1, and all such pools share their first two sizes.
    Keys,
}

/// One of a block's caches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheSpec {
    /// The block's index.
    pub block: usize,
    /// Such as `"keys"` or `"state"`.
    pub name: &'static str,
    /// What it is kept for.
    pub kind: CacheKind,
    /// That of one sequence's, or one token's.
    pub spec: TensorSpec,
}

impl CacheSpec {
    /// A dense pool of `slots` states, or of `pages` times `page_size` keys.
    pub fn pool(&self, slots: usize, pages: usize, page_size: usize) -> Result<TensorSpec> {
        let outer: &[usize] = if self.kind == CacheKind::State { &[slots] } else { &[pages, page_size] };
        TensorSpec::new(self.spec.dtype(), &[outer, self.spec.shape()].concat())
    }

    fn check(&self, pool: &RawView, expected: TensorSpec) -> Result<()> {
        check::spec((self.name, Some(pool)), expected)?;
        let (name, strides, size) = (self.name, pool.strides(), pool.dtype().size() as i64);
        let outer = match self.kind {
            CacheKind::State => {
                ensure!(
                    pool.narrowed(0, 0..1).is_dense(),
                    "{name} has strides {strides:?}: expected no gaps in a slot"
                );
                &strides[..usize::from(self.spec.bytes().is_multiple_of(16))]
            }
            CacheKind::Keys => {
                ensure!(strides.last() == Some(&1), "{name} has strides {strides:?}: expected a last stride of 1");
                &strides[..strides.len() - 1]
            }
        };
        let bytes = if pool.device == Device::Cpu { size } else { 16 };
        ensure!(
            pool.ptr.is_aligned_to(bytes as usize)
                && outer.iter().all(|stride| *stride > 0 && stride * size % bytes == 0),
            "{name} is at {:?} with strides {strides:?}: expected positive multiples of {bytes} bytes",
            pool.ptr
        );
        Ok(())
    }
}

/// A pool for each of a decoder's caches, and the sizes that they share.
pub(super) struct Pools {
    pub views: Vec<RawView>,
    /// `None` for a model without states.
    pub slots: Option<usize>,
    /// The first two sizes of the keys' pools, if the model has any.
    pub keys: Option<[usize; 2]>,
    pub table: Option<RawView>,
}

impl Pools {
    pub fn new(specs: &[CacheSpec], caches: &[ViewMut<'_>], table: Option<View<'_>>) -> Result<Self> {
        let (given, wanted) = (caches.len(), specs.len());
        ensure!(given == wanted, "caches has {given} pools, but the decoder has {wanted} caches");
        let first = |kind| specs.iter().zip(caches).find(|(spec, _)| spec.kind == kind).map(|(_, pool)| pool.view());
        let slots = first(CacheKind::State).map(|pool| leading(&pool));
        let keys = first(CacheKind::Keys).map(|pool| [leading(&pool), pool.shape().get(1).copied().unwrap_or(1)]);
        let [pages, page_size] = keys.unwrap_or([1; 2]);
        checks::size("the number of slots", slots.unwrap_or(1), MAX_SIZE)?;
        checks::size("the first size of the keys' pools", pages, MAX_CAPACITY)?;
        checks::size("the second size of the keys' pools", page_size, MAX_CAPACITY)?;
        for (index, (spec, pool)) in specs.iter().zip(caches).enumerate() {
            let checked = spec.check(&pool.raw, spec.pool(slots.unwrap_or(1), pages, page_size)?);
            within(format_args!("caches[{index}], of block {}", spec.block), checked)?;
        }
        let table = table.map(|table| table.raw).filter(|_| keys.is_some());
        if let Some(table) = &table {
            let shape = table.shape();
            let fits =
                matches!(*shape, [rows, columns] if rows > 0 && (1..=MAX_CAPACITY / page_size).contains(&columns));
            ensure!(fits, "table has shape {shape:?}: expected [rows, pages], with room for 1 to 2^30 keys in a row");
            checks::dense("table", table, TensorSpec::of(DType::I32, shape))?;
        }
        Ok(Self { views: caches.iter().map(|pool| pool.raw).collect(), slots, keys, table })
    }

    /// Pools with a slot and `capacity` keys for each of `rows`, for measuring a pass.
    pub fn imagined(specs: &[CacheSpec], space: &mut Space, rows: usize, capacity: usize) -> Result<Self> {
        checks::size("capacity", capacity, MAX_CAPACITY)?;
        let views = specs.iter().map(|spec| Ok(space.take(spec.pool(rows, rows, capacity)?))).collect::<Result<_>>()?;
        Ok(Self { views, slots: Some(rows), keys: Some([rows, capacity]), table: None })
    }

    /// The most keys of one sequence.
    pub fn capacity(&self) -> usize {
        self.keys.map_or(MAX_CAPACITY, |[_, size]| size * self.table.map_or(1, |table| table.shape()[1]))
    }

    /// How many sequences the table has, or else the keys' pools.
    pub fn homes(&self) -> Option<usize> {
        self.keys.map(|[rows, _]| self.table.map_or(rows, |table| table.shape()[0]))
    }

    /// The pools and what else is `written` are on the device, and overlap nothing.
    pub fn check_apart(&self, written: &[check::Named<'_>], read: &[check::Named<'_>], device: Device) -> Result<()> {
        let table = [("table", self.table.as_ref())];
        check::devices(read, device).and(check::devices(&table, device))?;
        let all = Vec::from_iter(self.views.iter().map(|pool| ("a cache", Some(pool))).chain(written.iter().copied()));
        check::writable(&all, &[read, &table], device)
    }
}
