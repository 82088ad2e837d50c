"""What `autotune` measured, in memory and in a JSON file that processes share."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import shutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from jaxops._core.devices import Device
from jaxops._core.operation import Problem
from jaxops._ir.reductions import Reduction

FORMAT = 1
# Raise it when a kernel, its tiles or a spec changes enough to outdate measurements.
KERNEL_VERSION = 4
LOCK_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Tuned:
    """`tiles` and `microseconds` are those of each backend's best candidate."""

    winner: str
    tiles: dict[str, str]
    microseconds: dict[str, float]

    @classmethod
    def parse(cls, entry: Any) -> "Tuned":
        times = {backend: float(time) for backend, time in entry["microseconds"].items()}
        return cls(str(entry["winner"]), dict(entry["tiles"]), times)

    def __str__(self) -> str:
        return ", ".join(f"{backend} {time:.1f} us" for backend, time in self.microseconds.items())


def _plain(value: Any) -> Any:
    """Text that no library's repr has a part in."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Reduction):
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr]
    return (
        list(map(_plain, value)) if isinstance(value, tuple) else getattr(value, "name", None) or str(value)
    )


def _key(device: Device, readable: str, details: Any) -> str:
    digest = hashlib.sha256(json.dumps(_plain(details)).encode()).hexdigest()[:16]
    return f"{device.kind} | kernels {KERNEL_VERSION} | {readable} | {digest}"


def key_of(operation: str, problem: Problem, device: Device) -> str:
    """The digest covers what the readable part leaves out, such as precision and `deterministic`."""
    return _key(device, f"{operation} {problem}", (problem.spec, problem.deterministic))


def plan_key(equation: str, details: Any, device: Device) -> str:
    return _key(device, f"plan {equation}", details)


class TuningCache:
    """A file that cannot be used costs one warning. It is left alone, and results stay in memory."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.entries: dict[str, Tuned] = {}
        self._has_warned = False
        try:
            self.entries = self._read()[1]
        except (OSError, ValueError) as fault:
            self._warn(fault)

    def _warn(self, fault: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"jaxops is leaving its tuning cache {self.path} as it is: {fault}. New results last until "
                "this process ends. Remove the file, or set JAXOPS_CACHE_DIR to another folder."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _read(self) -> tuple[dict[str, Any], dict[str, Tuned]]:
        """The document whole, so that what this version does not know survives a write, and its entries."""
        if not self.path.exists():
            return {"format": FORMAT, "entries": {}}, {}
        try:
            document = json.loads(self.path.read_bytes())
            if document["format"] == FORMAT:
                return document, {key: Tuned.parse(entry) for key, entry in document["entries"].items()}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as fault:
            raise ValueError(f"it is damaged ({type(fault).__name__}: {fault})") from None
        raise ValueError(f"it has format {document['format']!r}, and this jaxops reads format {FORMAT}")

    def _write(self, results: dict[str, Tuned]) -> dict[str, Tuned]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        path = pathlib.Path(os.path.realpath(self.path))  # a rename would replace a link
        with filelock.FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            document, stored = self._read()
            # A rename would replace even a read-only file.
            if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
                raise PermissionError("it is read-only")
            document["entries"] |= {key: dataclasses.asdict(tuned) for key, tuned in results.items()}
            draft = path.with_suffix(".draft")
            with draft.open("w", encoding="utf-8") as file:
                json.dump(document, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        return stored

    @contextlib.contextmanager
    def on_trial(self, key: str) -> Iterator[Callable[[Tuned], None]]:
        """Gives a function that sets an entry until the block ends, even if by an interrupt."""
        earlier = self.entries.get(key)
        try:
            yield functools.partial(self.entries.__setitem__, key)
        finally:
            self.entries.pop(key, None)
            self.entries |= {key: earlier} if earlier else {}

    def store(self, results: dict[str, Tuned]) -> bool:
        """Add results to those of every other process. Returns whether they reached the file."""
        try:
            self.entries |= self._write(results) | results
        except (OSError, ValueError, NotImplementedError) as fault:  # some file systems have no locks
            self.entries |= results
            self._warn(fault)
            return False
        return True


_opened = functools.cache(TuningCache)


def tuning_cache() -> TuningCache:
    if not (folder := os.environ.get("JAXOPS_CACHE_DIR")):
        import platformdirs  # here, so that the GPU check runs from a checkout without it

        folder = platformdirs.user_cache_dir("jaxops", appauthor=False)
    return _opened(pathlib.Path(os.path.expanduser(folder), "tuning.json"))
