//! Which implementation serves a call, and why.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// An implementation of an operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// The kernels tuned for H100 and H200.
    Hopper,
    /// The kernels for every GPU from compute capability 8.0 on.
    Portable,
    /// Threads and vector instructions on the host.
    Cpu,
}

impl Route {
    /// `"hopper"`, `"portable"` or `"cpu"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hopper => "hopper",
            Self::Portable => "portable",
            Self::Cpu => "cpu",
        }
    }

    /// The route that `SENNIT_ROUTE` names at this moment, if it is set.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        match std::env::var_os("SENNIT_ROUTE") {
            Some(name) if !name.is_empty() => name.to_string_lossy().parse().map(Some).map_err(|_| {
                Error::Value(format!("SENNIT_ROUTE is {name:?}: expected hopper, portable or cpu, or leave it unset"))
            }),
            _ => Ok(None),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        [Self::Hopper, Self::Portable, Self::Cpu]
            .into_iter()
            .find(|route| route.name() == name)
            .ok_or_else(|| Error::Value(format!("route is {name:?}: expected hopper, portable or cpu")))
    }
}

/// The route that a plan took.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The operation's name, such as `"chunk_kda"`.
    pub op: &'static str,
    /// The route.
    pub route: Route,
    /// Why it was taken, in words for a user.
    pub reason: &'static str,
    /// Whether a GPU call left the tuned route without being told to. This is worth a warning.
    pub fell_back: bool,
}
