"""Divide a rank's time among the parts, by the rules of docs/method/profile.md.

The hooks leave marks. Each mark is a call of `advance` with the time, and then of one other method.
"""

from __future__ import annotations

import collections

from .protocol import (
    CHECKPOINT,
    COLUMNS,
    COMMUNICATION,
    COMPUTE,
    DATA,
    EVALUATION,
    GC,
    OPTIMIZER,
    OTHER,
    PROFILER,
    STARTUP,
)

TRAINS, EVALUATES, MAY_EVALUATE, UNCLEAR, STATELESS = range(5)
"""What the call of a module looks like by itself."""

_UNDECIDED = len(COLUMNS)
"""The column of forward passes that only the next mark can tell from an evaluation, such as a teacher's."""
_BETWEEN = -1
"""A span that hands the time back to the script's own code, as an optimizer's closure does."""
_SEALED = (DATA, CHECKPOINT, EVALUATION, PROFILER)
"""Whatever happens inside a span of these parts belongs to it."""
_MAX_ROWS = 16
_MAX_UNSENT_STEPS = 10_000


class Ledger:
    """A step is a list of rows. Each row but the last ends where all ranks wait for each other."""

    def __init__(self, now: float) -> None:
        self.steps: collections.deque[list[list[float]]] = collections.deque()
        self.has_dropped_steps = False
        self.now = now
        self.training_loader = 0
        self._rows: list[list[float]] = []
        self._row = [0.0] * (_UNDECIDED + 1)
        self._spans: list[int] = []
        self._between = OTHER
        """The part of the time outside all spans."""
        self._has_stepped = self._has_trained = self._has_new_batch = False
        self._looks_ahead = self._looked_ahead = False
        """Whether the model ran in eval mode on this training batch, and on the last one."""
        self._unexplained_s = 0.0
        """The time outside spans since the last batch, backward pass or step."""
        self._loader, self._loader_s, self._evaluation_loader = 0, 0.0, 0

    @property
    def column(self) -> int:
        if self._spans and self._spans[-1] != _BETWEEN:
            return self._spans[-1]
        return self._between if self._has_stepped else STARTUP

    def unfinished(self, extra_s: float, column: int) -> list[list[float]]:
        """The rows since the last step, with `extra_s` more in this column."""
        row = list(self._row)
        row[column] += max(extra_s, 0.0)
        row[EVALUATION] += row.pop()
        return [*self._rows, row]

    def advance(self, now: float) -> None:
        if now > self.now:
            column, seconds, self.now = self.column, now - self.now, now
            self._row[column] += seconds
            if column == OTHER:
                self._unexplained_s += seconds
            elif column == DATA:
                self._loader_s += seconds

    def begin(self, part: int) -> None:
        if (part == COMMUNICATION and not self._has_trained) or (part == GC and not self._has_stepped):
            part = STARTUP if part == COMMUNICATION else self.column
        if part == OPTIMIZER and not self._is_sealed:
            self._decide(COMPUTE)
        if part in (CHECKPOINT, OPTIMIZER) and self._between == EVALUATION and not self._is_sealed:
            self._between = OTHER
        self._spans.append(self._spans[-1] if self._is_sealed and part != GC else part)

    def begin_closure(self, _: None) -> None:
        self.begin(_BETWEEN)

    def end(self, has_met_all: bool) -> None:
        if self._spans:
            self._spans.pop()
        if has_met_all and self._has_trained and len(self._rows) < _MAX_ROWS - 1 and not self._is_sealed:
            self._close_row()

    def begin_fetch(self, loader: int) -> None:
        if self._is_sealed:
            return self.begin(DATA)
        if self._between == _UNDECIDED:  # the last batch got no backward pass
            self._evaluate()
        if loader == self._evaluation_loader:
            return self.begin(EVALUATION)
        if loader != self._loader:
            self._loader, self._loader_s = loader, 0.0
        self._between, self._has_new_batch, self._unexplained_s = OTHER, True, 0.0
        return self.begin(DATA)

    def begin_forward(self, look: int) -> None:
        if self._spans and self._spans[-1] not in (_BETWEEN, OPTIMIZER):  # as when it is recomputed
            return self.begin(self._spans[-1])
        if look == STATELESS:  # a loss or a transform
            return self.begin(COMPUTE if self._between == OTHER else self._between)
        if look == TRAINS:
            self._decide(COMPUTE)
            self._between = COMPUTE
        elif self._is_evaluation(look):
            self._evaluate()
        elif self._between != COMPUTE and not self._is_on_evaluation_batch:
            self._between = _UNDECIDED
        return self.begin(self._between)

    def begin_backward(self, _: None) -> None:
        if not self._is_sealed:
            if self._between == OTHER:  # no forward pass was seen, as inside a compiled function
                self._move(self._unexplained_s, OTHER, COMPUTE)
            self._decide(COMPUTE)
            self._looked_ahead, self._looks_ahead = self._looks_ahead, False
            if self._has_new_batch:
                self.training_loader = self._loader
            self._between, self._unexplained_s, self._loader_s = OTHER, 0.0, 0.0
            self._has_trained, self._has_new_batch, self._evaluation_loader = True, False, 0
        self.begin(COMPUTE)

    def set_mode(self, is_training: bool) -> None:
        """The script has called `train` or `eval` on a model that it trains."""
        if not is_training and self._between == OTHER:
            self._between = EVALUATION
        elif is_training and self._between == EVALUATION:
            self._between = OTHER

    def step(self, _: None) -> None:
        self._close_row()
        if len(self.steps) < _MAX_UNSENT_STEPS:
            self.steps.append(self._rows)
        else:
            self.has_dropped_steps = True
        self._rows, self._has_stepped, self._has_trained, self._unexplained_s = [], True, True, 0.0
        if self._between == COMPUTE and not self._spans:
            self._between = OTHER

    @property
    def _is_sealed(self) -> bool:
        return bool(self._spans) and self._spans[-1] in _SEALED

    @property
    def _is_on_evaluation_batch(self) -> bool:
        return self._between == EVALUATION and bool(self._evaluation_loader)

    def _is_evaluation(self, look: int) -> bool:
        """A pass in eval mode on batch after batch is part of the training, as for pseudo-labels."""
        if look == EVALUATES and self._has_new_batch and self._loader == self.training_loader:
            self._looks_ahead = self._looks_ahead or not self._evaluation_loader
            return not self._looked_ahead
        return look == EVALUATES or (look == MAY_EVALUATE and not self._has_new_batch)

    def _evaluate(self) -> None:
        """The wait for its batches belongs to an evaluation too."""
        self._decide(EVALUATION)
        self._between = EVALUATION
        if self._has_new_batch and self._loader != self.training_loader:
            self._move(self._loader_s, DATA, EVALUATION)
            self._evaluation_loader, self._loader, self._loader_s = self._loader, self.training_loader, 0.0

    def _decide(self, part: int) -> None:
        self._move(self._row[_UNDECIDED], _UNDECIDED, part)
        if self._between == _UNDECIDED:
            self._between = OTHER

    def _move(self, seconds: float, source: int, target: int) -> None:
        seconds = min(seconds, self._row[source])
        self._row[source] -= seconds
        self._row[target] += seconds

    def _close_row(self) -> None:
        *decided, undecided_s = self._row
        self._rows.append(decided)
        self._row = [*(0.0 for _ in decided), undecided_s]
