"""The places that a gather or scatter addresses, as jax.lax wants them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._backends.xla.ordered_scatter import SCATTERS
from jaxops._core.arrays import align, cast
from jaxops._ir.addressing import Addressing, Slice
from jaxops._ir.labels import Label, Term, volume
from jaxops._ir.reductions import Reduction


@dataclasses.dataclass(frozen=True)
class Windows:
    """An addressing in XLA's terms: a table of starts, and a window that is read or written at each."""

    addressing: Addressing
    sizes: dict[Label, Any]
    entries: Term
    batch: Term
    started: tuple[int, ...]  # the axes of x that `starts` has a column for
    starts: jax.Array
    is_plain: bool  # whether `starts` is just the caller's indices, so that it is sorted if they are

    @classmethod
    def of(cls, addressing: Addressing, x: Any, indices: Sequence[Any], batching: bool = True) -> "Windows":
        sizes = addressing.sizes(x, indices)
        strided = [pick.label for pick in addressing.picks if isinstance(pick, Slice) and pick.step != 1]
        entries = tuple(label for label in addressing.read if label in (*addressing.entries, *strided))
        batch = tuple(label for label in addressing.x if label in entries and batching)
        shape = [sizes[label] for label in entries]
        dtype = jnp.result_type(jnp.int32, *indices)
        columns = {}
        for axis, (label, pick) in enumerate(zip(addressing.walked, addressing.picks)):
            start, step = (pick.start, pick.step) if isinstance(pick, Slice) else (0, 1)
            if isinstance(pick, int):
                columns[axis] = align(indices[pick], addressing.indices[pick], entries).astype(dtype)
            elif label in entries and label not in batch:
                columns[axis] = start + step * lax.broadcasted_iota(dtype, shape, entries.index(label))
            elif start:
                columns[axis] = jnp.array(start, dtype)
        full = [jnp.broadcast_to(column, shape) for column in columns.values()]
        starts = jnp.stack(full, -1) if full else jnp.zeros((*shape, 0), dtype)
        return cls(
            addressing, sizes, entries, batch, tuple(columns), starts, not strided and not addressing.batch
        )

    @property
    def window(self) -> Term:
        return tuple(label for label in self.addressing.window if label not in self.entries)

    @property
    def term(self) -> Term:
        """XLA places the window among the entries anywhere, but in the order of x."""
        window = iter(self.window)
        return tuple(label if label in self.entries else next(window) for label in self.addressing.read)

    def numbers(self, kind: Any, term: Term) -> Any:
        walked = self.addressing.walked
        return kind(
            tuple(term.index(label) for label in self.window),
            tuple(axis for axis, label in enumerate(walked) if label not in (*self.window, *self.batch)),
            self.started,
            tuple(walked.index(label) for label in self.batch),
            tuple(self.entries.index(label) for label in self.batch),
        )

    @property
    def flags(self) -> dict[str, Any]:
        return {
            "indices_are_sorted": self.addressing.is_sorted and self.is_plain,
            "unique_indices": self.addressing.is_unique,
            "mode": "promise_in_bounds" if self.addressing.in_bounds else "drop",
        }

    def spread(self, updates: Any, own: Term, term: Term) -> jax.Array:
        return jnp.broadcast_to(align(updates, own, term), [self.sizes[label] for label in term])

    def read(self, x: Any, fill: Any) -> jax.Array:
        """Labelled `term`."""
        window = [self.sizes[label] if label in self.window else 1 for label in self.addressing.walked]
        numbers = self.numbers(lax.GatherDimensionNumbers, self.term)
        return lax.gather(x, self.starts, numbers, window, fill_value=fill, **self.flags)

    def write(self, x: Any, updates: Any, own: Term, reduction: Reduction) -> jax.Array:
        numbers = self.numbers(lax.ScatterDimensionNumbers, self.term)
        updates = self.spread(cast(jnp.asarray(updates), x.dtype), own, self.term)
        return SCATTERS[reduction](x, self.starts, updates, numbers, **self.flags)

    def sliced(self, updates: Any, own: Term, label: Label, start: Any, length: int) -> tuple["Windows", Any]:
        """Some of the entries along `label`, and their updates."""
        starts = lax.dynamic_slice_in_dim(self.starts, start, length, self.entries.index(label))
        part = lax.dynamic_slice_in_dim(updates, start, length, own.index(label)) if label in own else updates
        return dataclasses.replace(self, sizes=self.sizes | {label: length}, starts=starts), part

    def slicing(self, entries: int) -> tuple[Label, int]:
        """The label to cut, and the length of slices in which about so many `entries` can meet."""
        label = max(self.addressing.meeting, key=self.sizes.__getitem__)
        return label, max(self.sizes[label] * entries // volume(self.addressing.meeting, self.sizes), 1)

    def in_slices(self, updates: Any, own: Term, entries: int) -> Iterator[tuple["Windows", Any]]:
        label, length = self.slicing(entries)
        for start in range(0, self.sizes[label], length):
            yield self.sliced(updates, own, label, start, min(length, self.sizes[label] - start))
