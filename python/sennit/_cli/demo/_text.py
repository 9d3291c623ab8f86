"""The text that the demo learns, and how arbitrary bytes are shown."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

MIN_BYTES = 4096
MAX_BYTES = 64 << 20
_NOT_LIBRARY_CODE = {"dist-packages", "encodings", "pydoc_data", "site-packages", "test"}


@dataclass(frozen=True)
class Text:
    """Bytes as a uint8 tensor, of which the last tenth is never trained on."""

    name: str
    data: torch.Tensor

    @classmethod
    def load(cls, path: Path | None) -> "Text":
        """Reads `path`, or else Python's standard library."""
        name = "Python's standard library" if path is None else repr(str(path))
        try:
            data = _standard_library() if path is None else _head(path)
        except OSError as error:
            raise ValueError(f"cannot read {name}: {error.strerror}") from None
        if len(data) < MIN_BYTES:
            problem = f"has only {len(data)} bytes" if data else "is empty"
            raise ValueError(f"{name} {problem}: give --text a file of {MIN_BYTES} bytes or more")
        if len(data) > MAX_BYTES:
            name = f"the first {MAX_BYTES >> 20} MiB of {name}"
        return cls(name, torch.frombuffer(bytearray(data[:MAX_BYTES]), dtype=torch.uint8))

    @property
    def training(self) -> torch.Tensor:
        return self.data[: -(len(self.data) // 10)]

    @property
    def held_out(self) -> torch.Tensor:
        return self.data[-(len(self.data) // 10) :]

    def entropy(self) -> float:
        """Bits per byte for a model that knows only how often each byte occurs."""
        shares = torch.bincount(self.data).double() / len(self.data)
        shares = shares[shares > 0]
        return float((shares * shares.reciprocal().log2()).sum())


def printable(text: str, encoding: str | None) -> str:
    """Escapes what a terminal would obey or cannot encode. Newlines and tabs stay."""
    shown = "".join(
        c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode()
        for c in text.replace("\r\n", "\n")
    )
    encoding = encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _standard_library() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    packages = (p for p in root.glob("*/*.py") if p.parent.name not in _NOT_LIBRARY_CODE)
    return b"".join(p.read_bytes() for p in sorted([*root.glob("*.py"), *packages]) if p.is_file())
