"""What the kernels need to know of a CPU: its vectors, its register tiles and its caches."""

import dataclasses
import functools

LINE_BYTES = 64
PAGE_BYTES = 4096
KIB = 1024
# Shuffles within this many bytes are cheap on every CPU, and a load can fill any such part of a register.
SHUFFLE_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Vectors:
    """One family of CPUs. Cache sizes are those of its smallest common member, for one core."""

    name: str
    nbytes: int
    registers: int
    # The largest register tiles, as vectors by broadcast numbers. Each leaves room for its operands.
    tiles: tuple[tuple[int, int], ...]
    level1_bytes: int
    level2_bytes: int


AVX512 = Vectors("avx512", 64, 32, ((4, 6), (3, 8), (2, 12), (1, 16), (6, 4), (8, 2)), 32 * KIB, 1024 * KIB)
AVX2 = Vectors("avx2", 32, 16, ((2, 6), (3, 4), (1, 12), (4, 2), (6, 1)), 32 * KIB, 512 * KIB)
# SSE has no multiply-add, so a product needs a register of its own. NEON has twice as many as this uses.
BITS128 = Vectors("128-bit", 16, 16, ((2, 4), (3, 3), (1, 8), (4, 2), (6, 1)), 32 * KIB, 256 * KIB)
FAMILIES = (AVX512, AVX2, BITS128)


@dataclasses.dataclass(frozen=True)
class Processor:
    """What LLVM compiles for."""

    model: str
    features: frozenset[str]

    @functools.cached_property
    def vectors(self) -> Vectors:
        if {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= self.features:
            return AVX512
        return AVX2 if {"avx2", "fma"} <= self.features else BITS128

    @property
    def converts_float16(self) -> bool:
        """Without an instruction for it, LLVM calls a library that may not be loaded."""
        return "f16c" in self.features or "sse2" not in self.features


def in_lines(nbytes: int) -> int:
    """Rounded up to whole cache lines, which threads then do not share."""
    return nbytes + -nbytes % LINE_BYTES


def transposable(pieces: int, piece_bytes: int, neighbours: int) -> int:
    """How many vectors, out of `neighbours` whose pieces lie side by side, to move in one transposition."""
    return next(
        count
        for count in (4, 2, 1)
        if count == 1
        or (count <= neighbours and pieces % count == 0 and count * piece_bytes <= SHUFFLE_BYTES)
    )
