"""The packages that we stand in for, as `importlib.metadata` sees them."""

import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple


class Package(NamedTuple):
    version: str
    distributions: tuple[str, ...]


PACKAGES = {
    "fla": Package("0.6.2", ("fla-core", "flash-linear-attention")),
    "mamba_ssm": Package("2.3.2", ("mamba_ssm",)),
    "causal_conv1d": Package("1.7.0", ("causal_conv1d",)),
    "flash_attn": Package("2.8.3", ("flash_attn",)),
}


class Distribution(importlib.metadata.Distribution):
    """One that has metadata and no files."""

    def __init__(self, name: str, package: str) -> None:
        fields = {"Metadata-Version": "2.1", "Name": name, "Version": PACKAGES[package].version}
        fields["Summary"] = "Served by sennit.dropin"
        metadata = "".join(f"{key}: {value}\n" for key, value in fields.items())
        self._texts = {"METADATA": metadata, "top_level.txt": f"{package}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
