"""What `autotune` found, as it is returned and printed."""

import dataclasses
from typing import NamedTuple


class Candidate(NamedTuple):
    """One backend with one set of tiles: its time, or why it has none."""

    backend: str
    tiles: str | None = None
    microseconds: float | None = None
    fault: str | None = None

    def __str__(self) -> str:
        return self.backend if self.tiles is None else f"{self.backend} [{self.tiles}]"


@dataclasses.dataclass(frozen=True)
class TunedOperation:
    """`winner` is None where the operation was not tuned, and `note` then says why."""

    name: str
    plan: str
    candidates: tuple[Candidate, ...] = ()
    winner: Candidate | None = None
    note: str = ""

    def best(self) -> dict[str, Candidate]:
        """Each backend's fastest right candidate."""
        timed = sorted((each for each in self.candidates if each.microseconds), key=time_of)
        return {each.backend: each for each in reversed(timed)}

    def __str__(self) -> str:
        lines = [f"{self.name} {self.plan}"]
        best = self.best()
        for each in sorted(best.values(), key=time_of):
            verdict, speed = "chosen" if each == self.winner else "", time_of(best["xla"]) / time_of(each)
            row = f"{verdict:6}  {each.backend:6} {time_of(each):9.1f} us  {speed:5.2f}x XLA's speed"
            lines.append(f"{row}  {each.tiles}" if each.tiles else row)
        lines += [self.note] * bool(self.note)
        lines += [f"rejected {each}: {each.fault}" for each in self.candidates if each.fault]
        return "\n   ".join(lines)


@dataclasses.dataclass(frozen=True)
class TunedPlan:
    """For each plan of one einsum, the time of the whole function, or why it has none."""

    equation: str
    winner: str
    microseconds: dict[str, float]
    faults: dict[str, str]

    def __str__(self) -> str:
        timed = sorted(self.microseconds.items(), key=lambda pair: pair[1])
        lines = [f"{'chosen' * (plan == self.winner):6}  {time:9.1f} us  {plan}" for plan, time in timed]
        lines += [f"rejected {plan}: {fault}" for plan, fault in self.faults.items()]
        return "\n   ".join([f"Plans of {self.equation}", *lines])


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    summary: str
    operations: tuple[TunedOperation, ...] = ()
    plans: tuple[TunedPlan, ...] = ()

    def __str__(self) -> str:
        operations = (f"{n}. {each}" for n, each in enumerate(self.operations, 1))
        return "\n".join([*map(str, self.plans), *operations, self.summary])

    def __repr__(self) -> str:
        # A notebook shows a cell's last value, and the report has been printed already.
        return f"<Tuning of {len(self.operations)} operations>"


def time_of(candidate: Candidate) -> float:
    assert candidate.microseconds is not None
    return candidate.microseconds
