"""What every Python process of the job does as it starts."""

import contextlib
import os
import sys

from .imports import AfterImport
from .protocol import VARIABLE


def hook_torch_when_imported() -> None:
    if not (invitation := os.environ.get(VARIABLE)):
        return
    finder = AfterImport()

    def hook(_: object) -> None:
        try:
            from .hooks import install

            install(invitation, finder)
        except Exception as error:
            with contextlib.suppress(Exception):
                from .connection import report_failure

                report_failure(invitation, error)

    sys.meta_path.insert(0, finder)
    finder.add("torch", hook)
