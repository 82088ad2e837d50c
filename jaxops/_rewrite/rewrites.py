"""What a rule gets, and what it gives for an equation that it replaces."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxops._core.devices import Target
from jaxops._core.options import Options
from jaxops._rewrite.graph import Node, Value
from jaxops._rewrite.survey import Survey

Read = Callable[[Value], Any]
# With fewer elements, a kernel saves microseconds and takes a tenth of a second to compile.
SIZEABLE = 1 << 16


class Situation(NamedTuple):
    survey: Survey
    stored: Collection[Value]  # what the rest of the program needs, as far as that is known yet
    target: Target
    options: Options

    @property
    def takes_all(self) -> bool:
        """A named backend gets all that is recognised, whether or not it gains."""
        return self.options.backend != "auto"


class Rewrite(NamedTuple):
    summary: str
    nodes: Sequence[Node]  # those whose work it does
    inputs: Sequence[Value]
    emit: Callable[[Read], Any]  # gives the equation's result
