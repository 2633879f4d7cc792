"""Load the user's own model, given as `FILE.py:FUNC` or `module:FUNC`."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from trainmark.core.errors import UsageError, nearest

_FILE_MODULE = "_trainmark_model"


def build(model: str, batch_size: int) -> tuple[nn.Module, tuple[Any, ...]]:
    source, _, name = model.rpartition(":")
    module = _load_file(Path(os.path.expanduser(source))) if source.endswith(".py") else _import(source)
    if not callable(function := getattr(module, name, None)):
        guess = nearest(name, (key for key, value in vars(module).items() if callable(value)))
        raise UsageError(f"{source} has no function {name}" + (f"; did you mean {guess}?" if guess else ""))
    match function(batch_size):
        case (nn.Module() as network, torch.Tensor() as only_input):
            return network, (only_input,)
        case (nn.Module() as network, [*inputs]):
            return network, tuple(inputs)
        case other:
            kinds = [type(item).__name__ for item in (other if isinstance(other, tuple) else [other])]
            raise UsageError(
                f"{model} must return (module, inputs), an nn.Module and a tuple of its arguments, "
                f"but it returned ({', '.join(kinds)})"
            )


def _import(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _load_file(path: Path) -> ModuleType:
    if _FILE_MODULE not in sys.modules:
        if not path.is_file():
            if str(path).startswith("~"):
                raise UsageError(f"{path} is in the home folder of an unknown user")
            raise UsageError(f"there is no file {path}; give the model as FILE.py:FUNC")
        spec = importlib.util.spec_from_file_location(_FILE_MODULE, path.resolve())
        assert spec and spec.loader
        sys.path.insert(0, str(path.resolve().parent))  # so that it imports its neighbours, as a script does
        sys.modules[_FILE_MODULE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_FILE_MODULE])
    return sys.modules[_FILE_MODULE]
