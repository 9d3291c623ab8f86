"""Writing results and charts without losing what was there."""

import contextlib
import itertools
import os
import sys
from pathlib import Path


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def keep_copy(path: Path) -> None:
    """Copies an earlier `name.json` to `name.1.json`, or the next number that is free."""
    if not has_content(path):
        return
    for number in itertools.count(1):
        copy = path.with_stem(f"{path.stem}.{number}")
        with contextlib.suppress(FileExistsError), copy.open("xb") as file:
            file.write(path.read_bytes())
            print(f"the earlier {path} is kept as {copy}", file=sys.stderr)
            return


def replace_text(path: Path, text: str) -> None:
    """A run that is stopped here leaves the old text or the new, and never a part."""
    if path.exists() and not path.is_file():  # such as /dev/null, which must stay what it is
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    draft = target.with_name(f"{target.name}.{os.getpid()}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(target)
