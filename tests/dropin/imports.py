"""What `install` and `uninstall` do to imports. It runs in a process of its own."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest

import sennit
from sennit.dropin import install, uninstall

EVERY = "fla", "mamba_ssm", "causal_conv1d", "flash_attn"


def write_real_packages(folder):
    for package in "fla", "fla/models", "flash_attn":
        (folder / package).mkdir()
        (folder / package / "__init__.py").write_text("real = True")
    (folder / "fla_core-0.1.dist-info").mkdir()
    (folder / "fla_core-0.1.dist-info" / "METADATA").write_text("Name: fla-core\nVersion: 0.1\n")
    sys.path.insert(0, str(folder))


def check_an_imported_package_is_refused():
    assert importlib.import_module("fla").real
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match="fla is already imported"):
        install("mamba_ssm", "fla")
    with pytest.raises(ValueError, match="'triton': expected any of fla, "):
        install("triton")
    assert sys.meta_path == finders
    del sys.modules["fla"]


def check_transformer_engine_keeps_flash_attn():
    sys.modules["transformer_engine"] = sennit
    with pytest.warns(RuntimeWarning, match="leaves flash_attn alone"):
        assert install() == EVERY[:3]
    assert importlib.import_module("flash_attn").real
    del sys.modules["transformer_engine"], sys.modules["flash_attn"]


def check_availability():
    assert all(importlib.util.find_spec(name).origin == "sennit.dropin" for name in EVERY)
    versions = {"fla_core": "0.6.2", "flash-linear-attention": "0.6.2", "mamba-ssm": "2.3.2"}
    versions |= {"causal_conv1d": "1.7.0", "flash-attn": "2.8.3"}
    assert {name: importlib.metadata.version(name) for name in versions} == versions
    assert "torch" not in sys.modules
    assert importlib.import_module("causal_conv1d").__version__ == "1.7.0"


def check_names():
    from sennit.dropin._names import MODULES

    assert importlib.import_module("fla").ops.kda.gate.fused_kda_gate
    for name, served in MODULES.items():
        module = importlib.import_module(name)
        assert module.__sennit__
        assert importlib.util.find_spec(name) is module.__spec__
        assert all(getattr(module, attribute) is x for attribute, x in served.items())
    assert importlib.util.find_spec("fla.models") is None
    with pytest.raises(ModuleNotFoundError, match=r"keep the real fla, call sennit\.dropin\.ins"):
        importlib.import_module("fla.models")
    with pytest.raises(AttributeError, match="does not serve it"):
        sys.modules["mamba_ssm"].Mamba2  # noqa: B018
    with pytest.raises(ImportError, match="cannot import name 'chunk_gla'"):
        from fla.ops import chunk_gla  # noqa: F401


def main(folder):
    write_real_packages(folder)
    finders = list(sys.meta_path)
    check_an_imported_package_is_refused()
    check_transformer_engine_keeps_flash_attn()
    assert install("flash_attn") == EVERY[3:]
    assert install() == EVERY
    assert sys.meta_path[1:] == finders
    check_availability()
    check_names()

    uninstall()
    assert [each for each in sys.meta_path if "sennit" in type(each).__module__] == []
    assert not [name for name in sys.modules if name.partition(".")[0] in EVERY]
    assert importlib.import_module("fla.models").real
    assert importlib.metadata.version("fla-core") == "0.1"
