"""The outcomes so far, one a line. Lines are only ever appended, so a cut-off loses nothing."""

import functools
import hashlib
import json
import pathlib
from typing import NamedTuple

_ROOT = pathlib.Path(__file__).resolve().parents[2]
JOURNAL = "journal.jsonl"
GOOD = ("passed", "skipped")


class Outcome(NamedTuple):
    stage: str
    name: str
    status: str  # "passed", "skipped", "failed", "crashed" or "timed out"
    seconds: float
    detail: str
    source: str


@functools.cache
def source_fingerprint() -> str:
    """Stands in for the commit, as a copied checkout may have no git history."""
    paths = sorted(path for top in ("jaxops", "benchmarks", "tests") for path in (_ROOT / top).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


class Journal:
    def __init__(self, path: pathlib.Path) -> None:
        self.path = path

    def record(self, stage: str, name: str, status: str, seconds: float = 0, detail: str = "") -> None:
        outcome = Outcome(stage, name, status, round(seconds, 1), detail[-4000:], source_fingerprint())
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(outcome._asdict()) + "\n")

    def _lines(self) -> list[str]:
        """Another process may be halfway through the last one."""
        return self.path.read_text(encoding="utf-8").split("\n")[:-1] if self.path.exists() else []

    def __len__(self) -> int:
        return len(self._lines())

    def outcomes(self, stage: str, start: int = 0) -> dict[str, Outcome]:
        """The latest outcome of each case of a stage, among the lines from `start` on."""
        every = (Outcome(**json.loads(line)) for line in self._lines()[start:])
        return {outcome.name: outcome for outcome in every if outcome.stage == stage}

    def settled(self, stage: str) -> set[str]:
        """What a resumed run leaves out. A failure gets another try once the source has changed."""
        return {
            name
            for name, outcome in self.outcomes(stage).items()
            if outcome.status in GOOD or outcome.source == source_fingerprint()
        }
