"""Python imports this at start-up, because `trainmark profile` puts its folder first on PYTHONPATH.

It arranges for the package `attach` to hook torch once that is imported. It then steps aside, so that the
job has the `sys.path` and the `sitecustomize` that it would have had anyway.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_trainmark_attach"


def _attach() -> None:
    import importlib.util

    path = os.path.join(os.path.dirname(_HERE), "attach", "__init__.py")
    spec = importlib.util.spec_from_file_location(_PACKAGE, path)
    if spec and _PACKAGE not in sys.modules:
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(_PACKAGE + ".start").hook_torch_when_imported()


def _step_aside() -> None:
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import that is under way expects to find one


try:
    if sys.version_info >= (3, 8):
        _attach()
finally:
    _step_aside()
