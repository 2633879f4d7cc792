"""Where the training thread is, as another thread sees it."""

from __future__ import annotations

import os
import sys
import traceback
from types import FrameType, TracebackType

_OURS = os.path.dirname(__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_MAX_FRAMES = 40


def _is_library(file: str) -> bool:
    return file.startswith((_OURS, _STANDARD, "<frozen")) or "-packages" + os.sep in file


def _frame_of(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)


def stack(thread: int) -> list[tuple[str, int, str, str]]:
    """The file, line, function and source of each frame, the outermost first."""
    top = _frame_of(thread)
    frames = (
        [each for each in traceback.extract_stack(top) if not each.filename.startswith(_OURS)] if top else []
    )
    if len(frames) > _MAX_FRAMES:
        del frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return [(each.filename, each.lineno or 0, each.name, (each.line or "")[:200]) for each in frames]


def place(thread: int) -> str | None:
    """The innermost line of the user's own code, such as `train.py:12 in main`."""
    frame = _frame_of(thread)
    while frame and frame.f_back and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if not frame:
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"


def is_from_signal_handler(trace: TracebackType | None) -> bool:
    """Whether an exception in our code came from the job's, which only a handler of a signal can cause."""
    torch_folder = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    for frame, _ in traceback.walk_tb(trace):
        file = frame.f_code.co_filename
        is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" + os.sep not in file
        is_handler = frame.f_code.co_name.endswith("handler")  # as the DataLoader's, for a worker that died
        if is_handler or not (is_standard or file.startswith((_OURS, torch_folder))):
            return True
    return False
