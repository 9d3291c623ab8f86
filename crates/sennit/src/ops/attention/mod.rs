//! Softmax attention.
#![allow(dead_code)]

mod cache;
mod call;
mod hopper;
mod portable;
