"""What every result has: a status, notes, and tables that show as text, in a notebook and as a page."""

from collections.abc import Sequence
from typing import Any

from jaxmiss.errors import check_choice, warn
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.report import figures
from jaxmiss.report.document import Document
from jaxmiss.report.text import Summary


def status_label(code: Any, notes: Sequence[str]) -> str:
    """The name of a kernel's status, after warning with the `notes` if it is not a valid fit."""
    status = Status(int(code))
    if status > Status.BOUNDARY:
        warn(" ".join([f"Status {status.label}.", *notes]))
    return status.label


def worst(*labels: str) -> Status:
    return max((Status[label.upper()] for label in labels), default=Status.OK)


class Result:
    """`status` is ``"ok"``, ``"boundary"`` (valid, with a variance at zero), ``"unreliable"`` (the data are too thin
    for the method), ``"not_converged"`` or ``"not_identified"``. `notes` says in words what was dropped or changed.
    """

    status: str
    notes: tuple[str, ...]

    @property
    def _valid(self) -> bool:
        """Whether there is a proper maximum, and so standard errors."""
        return worst(self.status) <= Status.UNRELIABLE

    def _document(self) -> Document:
        raise NotImplementedError

    def summary(self) -> Summary:
        """The tables and the notes, as text."""
        return Summary(self._document().text())

    def to_html(self) -> str:
        """A page with the tables, the notes and any plots, which needs no other file."""
        return self._document().html()

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self._document().fragment()


class Plotted(Result):
    """A result whose figure is made of named panels."""

    title: str
    _height = 4.0

    def _panels(self) -> dict[str, figures.Panel]:
        raise NotImplementedError

    def _choices(self) -> dict[str, figures.Panel]:
        """The panels, and any that are drawn only on request."""
        return self._panels()

    def plot(self, kind: str | None = None) -> Any:
        """A matplotlib figure of all the panels, or of one `kind`. An unknown kind is told the others."""
        if kind is None:
            return figures.figure(self.title, self._panels().values(), self._height)
        check_choice("kind of plot", kind, panels := self._choices())
        return figures.figure(self.title, [panels[kind]], self._height)
