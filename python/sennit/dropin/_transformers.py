"""What an already imported transformers remembers of the packages."""

import importlib.metadata
import linecache
import re
import sys
from collections.abc import Sequence

_CACHED = re.compile("distribution_mapping|flash_attn|flash_linear|mamba|causal_conv1d")
_MODELS = "transformers.models.", "transformers_modules."


def forget_packages() -> None:
    checks = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    for name, check in checks.items():
        if _CACHED.search(name) and hasattr(check, "cache_clear"):
            check.cache_clear()
    # Older versions take this on import, and share it among their modules.
    if (mapping := checks.get("PACKAGE_DISTRIBUTION_MAPPING")) is not None:
        mapping.clear()
        mapping.update(importlib.metadata.packages_distributions())


def modules_that_bound(packages: Sequence[str]) -> list[str]:
    """The imported modeling modules that chose between one of these and their own code."""
    either = f"(?:{'|'.join(packages)})"
    use = re.compile(rf'\n\s*(?:from|import) {either}\b|_with_fallback\(\s*"\w+",\s*"{either}"')
    return [
        name
        for name, module in list(sys.modules.items())
        if name.startswith(_MODELS) and name.rpartition(".")[2].startswith("modeling")
        if use.search("".join(linecache.getlines(vars(module).get("__file__") or "")))
    ]
