//! Every test that runs kernels in the emulator. They share one program, so that it can tell which kernels never ran.

mod attention_cache;
mod attention_cpu;
mod attention_hopper;
mod attention_portable;
mod coverage;
mod decode;
mod decoder;
mod faults;
mod gdn_hopper;
mod group_level;
mod harness;
mod hopper;
mod layer;
mod layer_allocating;
mod portable;
mod portable_chunked;
mod probe;
mod reports;
mod ssd_chunks;
mod ssd_cpu;
mod ssd_hopper;
mod ssd_portable;
mod ssd_update;
mod staging;
mod twins;
mod warp_level;
