//! Finds a pass its workspace and runs it, or only measures it.

use super::Host;
use super::check::{self, Named};
use super::stage::Staging;
use crate::tensor::RawView;
use crate::{Choice, DType, DevicePtr, Result, Stream, Tensor, TensorSpec, error::ensure};

enum Mode<'w> {
    Measure(&'w mut usize),
    /// With the caller's workspace, or else a new one.
    Own(Option<&'w RawView>),
    Hosted(&'w mut dyn Host, Choice),
    /// Within another pass, which has set aside the bytes that were measured.
    Inside(DevicePtr),
}

/// What an operation hands its pass to.
pub(crate) struct Work<'w> {
    stream: &'w Stream,
    mode: Mode<'w>,
}

impl<'w> Work<'w> {
    /// The bytes of workspace that a pass needs, wherever they start.
    pub(super) fn measure(stream: &Stream, pass: impl FnOnce(Work<'_>) -> Result<()>) -> Result<usize> {
        let mut bytes = 0;
        pass(Work { stream, mode: Mode::Measure(&mut bytes) })?;
        Ok(bytes)
    }

    pub(super) fn own(stream: &'w Stream, workspace: Option<&'w RawView>) -> Self {
        Self { stream, mode: Mode::Own(workspace) }
    }

    pub(super) fn hosted(stream: &'w Stream, host: &'w mut dyn Host, choice: Choice) -> Self {
        Self { stream, mode: Mode::Hosted(host, choice) }
    }

    pub(super) fn inside(stream: &'w Stream, workspace: DevicePtr) -> Self {
        Self { stream, mode: Mode::Inside(workspace) }
    }

    /// The caller's workspace, which must overlap nothing.
    pub(super) fn workspace(&self) -> Result<Named<'w>> {
        let Mode::Own(Some(view)) = self.mode else { return Ok(("workspace", None)) };
        check::device("workspace", view, self.stream.device())?;
        Ok(("workspace", Some(view)))
    }

    /// Copies inputs in, runs `route` on what `describe` returned, and copies outputs back. `describe` is called once
    /// more if it asks for any memory.
    ///
    /// # Safety
    /// What `describe` names is alive on the stream's device, and its outputs overlap nothing.
    pub(crate) unsafe fn run<T: Sync>(
        mut self,
        describe: impl Fn(&mut Staging<'_>) -> T,
        route: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut staging = Staging::new(self.stream, DevicePtr::NULL);
        let mut call = describe(&mut staging);
        let (bytes, owned) = (staging.bytes(), &mut None);
        if bytes > 0 {
            let spec = TensorSpec::new(DType::U8, &[bytes])?;
            let start = match &mut self.mode {
                Mode::Measure(measured) => {
                    **measured = bytes;
                    return Ok(());
                }
                Mode::Own(Some(workspace)) => {
                    let given = workspace.spec().bytes();
                    ensure!(workspace.is_dense(), "workspace has strides {:?}: expected no gaps", workspace.strides());
                    ensure!(given >= bytes, "workspace has {given} bytes, but this call needs {bytes}");
                    workspace.ptr
                }
                Mode::Own(None) => owned.insert(Tensor::empty(self.stream, spec)?).ptr(),
                Mode::Inside(start) => *start,
                Mode::Hosted(host, _) => host.allocate(None, spec, None)?.ptr(),
            };
            staging = Staging::new(self.stream, start);
            call = describe(&mut staging);
        }
        // SAFETY: the caller's promises, and the workspace has the bytes that the same description took before.
        self.direct(|| unsafe { staging.around(|| route(&call)) })
    }

    /// Runs a pass that needs no workspace and no copies. An earlier kernel's fault is raised in its place.
    pub(crate) fn direct(self, pass: impl Fn() -> Result<()> + Sync) -> Result<()> {
        match self.mode {
            Mode::Measure(_) => Ok(()),
            Mode::Inside(_) => pass(),
            Mode::Own(_) => self.stream.raise_fault().and_then(|()| pass()),
            Mode::Hosted(host, choice) => self.stream.raise_fault().and_then(|()| host.queue(choice, &pass)),
        }
    }
}
