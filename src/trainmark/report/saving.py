"""The report that a run leaves in its folder."""

from collections.abc import Callable
from pathlib import Path

from trainmark.core import owned
from trainmark.core.folder import IS_OURS, REPORT, reopened
from trainmark.core.result import Result


def save_report(result: Result, complain: Callable[[str], object]) -> Path | None:
    """Write the page and return its path. A failure is only reported, so that it cannot cost the result."""
    if result.folder is None:
        return None
    try:
        from trainmark.report.html import page

        text = page.render(result)
        with reopened(result) as deadline:
            deadline.run(owned.write_text, result.folder / REPORT, text, IS_OURS[REPORT])
    except OSError as error:
        complain(f"The result is saved, but {REPORT} could not be written: {error.strerror}")
    except Exception as error:
        complain(f"The result is saved, but {REPORT} could not be drawn: {type(error).__name__}: {error}")
    else:
        return result.folder / REPORT
    return None
