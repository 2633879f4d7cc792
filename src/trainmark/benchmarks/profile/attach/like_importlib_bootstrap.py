"""The function that takes the place of each hooked one.

Python's `warnings` passes over the frames of any file whose name holds `importlib` and `_bootstrap`. With
this file's name, a warning that torch aims at its caller still points at the user's line.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch

from .rank import Rank

_is_traced = (
    getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None) or torch._utils.is_compiling
)
_CAN_OMIT_FRAME = sys.version_info >= (3, 11)


def wrapped(hooks: Any, original: Callable[..., Any], before: Callable[..., Any], *details: object) -> Any:
    """`before` is a method of Rank. It gets `details`, then the arguments, which it may replace."""
    skips_nested = before in (Rank.before_forward, Rank.before_mode)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return original(*args, **kwargs)
        after = result = None
        try:
            if skips_nested and hooks.rank.is_in_module:  # the commonest call by far
                return original(*args, **kwargs)
            arguments = list(args)
            after = hooks.guarded(before, hooks.rank, *details, arguments, kwargs)
            return (result := original(*arguments, **kwargs))
        except BaseException as error:
            if _CAN_OMIT_FRAME and error.__traceback__:
                error.__traceback__ = error.__traceback__.tb_next
            raise
        finally:
            if after:
                hooks.rank.has_returned_none = result is None
                hooks.guarded(after)

    return wrapper
