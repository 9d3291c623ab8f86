"""Runs code that imports `fla`, `mamba_ssm`, `causal_conv1d` or `flash_attn` on sennit's kernels.

import sennit.dropin
sennit.dropin.install()
from fla.ops.kda import chunk_kda  # ours
"""

import importlib.util
import sys
import warnings

from . import _transformers
from ._finder import FINDER
from ._packages import PACKAGES

__all__ = ["install", "uninstall"]


def install(*names: str) -> tuple[str, ...]:
    """Makes imports of these packages resolve to sennit, whether or not they are installed.

    Args:
        names: Any of "fla", "mamba_ssm", "causal_conv1d" and "flash_attn". None means all, except
            for "flash_attn" where Transformer Engine is installed.

    Returns:
        The names that it took over.

    Raises:
        RuntimeError: One of the real packages is already imported. Nothing changes then.
    """
    for name in names:
        if not isinstance(name, str) or name not in PACKAGES:
            raise ValueError(f"install() got {name!r}: expected any of {', '.join(PACKAGES)}")
    chosen = tuple(dict.fromkeys(names)) or _unless_named()
    for name in chosen:
        if name not in FINDER.packages and sys.modules.get(name) is not None:
            raise RuntimeError(
                f"{name} is already imported: call sennit.dropin.install() before it is, "
                "or keep it by naming only the other packages"
            )
    if FINDER in sys.meta_path:
        sys.meta_path.remove(FINDER)
    sys.meta_path.insert(0, FINDER)
    if new := [name for name in chosen if name not in FINDER.packages]:
        FINDER.packages.update(new)
        _transformers.forget_packages()
        if bound := _transformers.modules_that_bound(new):
            message = f"imported before sennit.dropin.install(), so unchanged: {', '.join(bound)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return chosen


def uninstall() -> None:
    """Removes the finder and its modules. What other code has imported from them keeps working."""
    if FINDER in sys.meta_path:
        sys.meta_path.remove(FINDER)
    for name in list(sys.modules):
        if name.partition(".")[0] in FINDER.packages:
            del sys.modules[name]
    if FINDER.packages:
        FINDER.packages.clear()
        _transformers.forget_packages()


def _unless_named() -> tuple[str, ...]:
    has_engine = "transformer_engine" in sys.modules or importlib.util.find_spec(
        "transformer_engine"
    )
    if not has_engine or "flash_attn" in FINDER.packages:
        return tuple(PACKAGES)
    warnings.warn(
        "sennit.dropin leaves flash_attn alone, because Transformer Engine is installed and would "
        "import its private functions: install('flash_attn') takes it over all the same",
        RuntimeWarning,
        stacklevel=3,
    )
    return tuple(name for name in PACKAGES if name != "flash_attn")
