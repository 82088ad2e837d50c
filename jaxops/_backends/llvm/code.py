"""A thin layer over llvmlite.ir: integers with operators, loops, branches and tables.

Code is written in SSA form as it should run, so no optimisation pass is needed before code generation.
Every integer and every address is 64 bits wide.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

BYTE, I16, I32, WORD = (ir.IntType(bits) for bits in (8, 16, 32, 64))
Value = Any  # llvmlite has no type annotations


@dataclasses.dataclass(frozen=True, eq=False)
class Int:
    """`variable + constant`. The constant is kept apart, so that it ends up in an address's displacement."""

    code: "Code"
    variable: Value | None
    constant: int = 0

    @property
    def value(self) -> Value:
        if self.variable is None:
            return WORD(self.constant)
        return self.code.once("add", self.variable, self.constant) if self.constant else self.variable

    def distance_from(self, other: "Int") -> int | None:
        """`self - other`, if that is known before the code runs."""
        return self.constant - other.constant if self.variable is other.variable else None

    def _apply(self, operation: str, other: "Int | int") -> "Int":
        return Int(self.code, self.code.once(operation, self.value, self.code.integer(other).value))

    def __add__(self, other: "Int | int") -> "Int":
        other = self.code.integer(other)
        variables = [x.variable for x in (self, other) if x.variable is not None]
        total = self.code.once("add", *variables) if len(variables) == 2 else next(iter(variables), None)
        return Int(self.code, total, self.constant + other.constant)

    def __sub__(self, other: "Int | int") -> "Int":
        return self + -other if isinstance(other, int) else self._apply("sub", other)

    def __mul__(self, other: "Int | int") -> "Int":
        if isinstance(other, Int):
            return self._apply("mul", other)
        if self.variable is None or other == 0:
            return Int(self.code, None, self.constant * other)
        scaled = self.variable if other == 1 else self.code.once("mul", self.variable, other)
        return Int(self.code, scaled, self.constant * other)

    def __floordiv__(self, other: "Int | int") -> "Int":
        return self if other == 1 else self._apply("udiv", other)

    def __mod__(self, other: int) -> "Int":
        return self.code.integer(0) if other == 1 else self._apply("urem", other)

    def __and__(self, other: int) -> "Int":
        return self._apply("and_", other)

    def compared(self, relation: str, other: "Int | int") -> Value:
        return self.code.builder.icmp_signed(relation, self.value, self.code.integer(other).value)

    def is_within(self, count: "Int | int") -> Value:
        """Whether `0 <= self < count`."""
        return self.code.builder.icmp_unsigned("<", self.value, self.code.integer(count).value)

    def at_most(self, other: "Int | int") -> "Int":
        return self.code.select(self.compared("<", other), self, other)

    def at_least(self, other: "Int | int") -> "Int":
        return self.code.select(self.compared(">", other), self, other)


class Code:
    """The body of a function that takes words and returns one."""

    def __init__(self, module: ir.Module, name: str, arity: int, hides_counters: bool = False) -> None:
        """`hides_counters` keeps LLVM from rewriting loops with a counter for each address, which is slow."""
        self.module, self.hides_counters = module, hides_counters
        self.function = ir.Function(module, ir.FunctionType(WORD, [WORD] * arity), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Int(self, argument) for argument in self.function.args]
        self._known: dict[tuple[Any, ...], Value] = {}
        self._variables: list[list[Value]] = []

    def integer(self, number: "Int | int") -> Int:
        return number if isinstance(number, Int) else Int(self, None, int(number))

    def once(self, operation: str, left: Value, right: Value) -> Value:
        """The instruction's result, shared with the same instruction earlier in this basic block."""
        key = (
            self.builder.block.name,
            operation,
            id(left),
            right if isinstance(right, int) else (id(right),),
        )
        if key not in self._known:
            operand = WORD(right) if isinstance(right, int) else right
            # The operands are kept too, so that nothing else takes their ids.
            self._known[key] = (getattr(self.builder, operation)(left, operand), left, right)
        return self._known[key][0]

    def select(self, condition: Value, chosen: Int | int, otherwise: Int | int) -> Int:
        return Int(
            self, self.builder.select(condition, self.integer(chosen).value, self.integer(otherwise).value)
        )

    def every_lane(self, number: Int | int, kind: ir.VectorType) -> Value:
        narrow = self.builder.trunc(self.integer(number).value, kind.element)
        single = self.builder.bitcast(narrow, ir.VectorType(kind.element, 1))
        return self.builder.shuffle_vector(single, single, ir.VectorType(I32, kind.count)(None))

    def pointer(self, address: Int, kind: ir.Type) -> Value:
        return self.builder.inttoptr(address.value, kind.as_pointer())

    def address_of(self, symbol: Value) -> Int:
        return Int(self, self.builder.ptrtoint(symbol, WORD))

    def load(self, address: Int, kind: ir.Type = WORD) -> Int:
        value = self.builder.load(self.pointer(address, kind))
        return Int(self, value if kind == WORD else self.builder.sext(value, WORD))

    def store(self, address: Int, number: Int | int, kind: ir.Type = WORD) -> None:
        value = self.integer(number).value
        value = value if kind == WORD else self.builder.trunc(value, kind)
        self.builder.store(value, self.pointer(address, kind))

    def take_next(self, counter: Int) -> Int:
        """What an int32 held before it was raised by one."""
        self.store(counter, (taken := self.load(counter, I32)) + 1, I32)
        return taken

    def atomic_load(self, address: Int) -> Int:
        return Int(self, self.builder.load_atomic(self.pointer(address, WORD), "acquire", 8))

    def atomic(self, operation: str, address: Int, number: Int | int) -> Int:
        """Returns what was there before."""
        pointer = self.pointer(address, WORD)
        return Int(self, self.builder.atomic_rmw(operation, pointer, self.integer(number).value, "acq_rel"))

    def on_stack(self, nbytes: int) -> Int:
        """Zeroed memory for a small struct. Call it before any loop or branch."""
        kind = ir.ArrayType(WORD, -(-nbytes // 8))
        memory = self.builder.alloca(kind)
        self.builder.store(kind(None), memory)
        return self.address_of(memory)

    def call_named(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an intrinsic, a function of the C library or an earlier function of this module."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.builder.call(function, arguments)

    def call(self, function: str | Int, *arguments: Int | int) -> Int:
        """Call a function of words, by its name or its address."""
        values = [self.integer(argument).value for argument in arguments]
        if isinstance(function, str):
            return Int(self, self.call_named(function, WORD, *values))
        pointer = self.pointer(function, ir.FunctionType(WORD, [WORD] * len(values)))
        return Int(self, self.builder.call(pointer, values))

    def prefetch(self, address: Int) -> None:
        """Start to fetch a cache line. This never faults, whatever the address."""
        self.call_named(
            "llvm.prefetch.p0i8", ir.VoidType(), self.pointer(address, BYTE), I32(0), I32(2), I32(1)
        )

    def finish(self, result: Int | int = 0) -> None:
        self.builder.ret(self.integer(result).value)

    @contextlib.contextmanager
    def variables(self, values: Iterable[Value]) -> Iterator[list[Value]]:
        """A list whose items keep what is assigned to them inside `when`, `loop` and `counting`.

        Each is an `Int` or one of LLVM's values.
        """
        self._variables.append([self.integer(x) if isinstance(x, int) else x for x in values])
        yield self._variables[-1]
        self._variables.pop()

    def _arrives(self, phi: Value, item: Value, block: Any) -> None:
        if isinstance(phi, Int):
            with self.builder.goto_block(block):
                phi, item = phi.variable, self.integer(item).value
        phi.add_incoming(item, block)

    def _phi(self, item: Value, block: Any) -> Value:
        """An item that is this one on arrival from that block."""
        phi = Int(self, self.builder.phi(WORD)) if isinstance(item, Int) else self.builder.phi(item.type)
        self._arrives(phi, item, block)
        return phi

    @contextlib.contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        before, earlier = self.builder.block, [list(values) for values in self._variables]
        with self.builder.if_then(condition, likely):
            yield
            after = self.builder.block
        for values, olds in zip(self._variables, earlier):
            for at, (new, old) in enumerate(zip(values, olds)):
                if new is not old:
                    values[at] = self._phi(old, before)
                    self._arrives(values[at], new, after)

    def updated_when(
        self, condition: Value, values: Sequence[Value], update: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """`update() if condition else values`."""
        with self.variables(values) as merged, self.when(condition):
            merged[:] = update()
        return merged

    @contextlib.contextmanager
    def _cycle(self, carried: list[Value]) -> Iterator[tuple[Any, Any]]:
        before, (body, after) = self.builder.block, (self.builder.append_basic_block() for _ in range(2))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        slots = [(values, at) for values in (carried, *self._variables) for at in range(len(values))]
        firsts = [values[at] for values, at in slots]
        phis = [self._phi(first, before) for first in firsts]
        for phi, (values, at) in zip(phis, slots):
            values[at] = phi
        yield body, after
        for phi, first, (values, at) in zip(phis, firsts, slots):
            self._arrives(phi, values[at], self.builder.block)
            if values[at] is phi:
                values[at] = first
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, carried: list[Value] | None = None) -> Iterator[Int]:
        """Count from `start` up to `stop`, which must be greater.

        What the body assigns to the items of `carried` reaches the next round and the code after the loop.
        """
        start, stop = self.integer(start), self.integer(stop)
        if stop.distance_from(start) == 1:
            yield start
            return
        first, last, before = start.value, stop.value, self.builder.block
        with self._cycle([] if carried is None else carried) as (body, after):
            index = phi = self.builder.phi(WORD)
            phi.add_incoming(first, before)
            if self.hides_counters:
                index = self.builder.asm(ir.FunctionType(WORD, [WORD]), "", "=r,0", [phi], side_effect=False)
            yield Int(self, index)
            following = self.builder.add(index, WORD(1), flags=["nuw", "nsw"])
            phi.add_incoming(following, self.builder.block)
            self.builder.cbranch(self.builder.icmp_signed("!=", following, last), body, after)

    @contextlib.contextmanager
    def counting(self, start: Int | int, stop: Int | int, likely: bool | None = None) -> Iterator[Int]:
        """A loop that may have no rounds."""
        with self.when(self.integer(start).compared("<", stop), likely), self.loop(start, stop) as index:
            yield index

    @contextlib.contextmanager
    def repeat(self, carried: list[Value] | None = None) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Yields a function that leaves it on a condition."""
        with self._cycle([] if carried is None else carried) as (body, after):

            def leave_if(condition: Value) -> None:
                with self.when(condition, likely=False):
                    self.builder.branch(after)

            yield leave_if
            self.builder.branch(body)

    def constant_bytes(self, data: bytes) -> Int:
        kind = ir.ArrayType(BYTE, len(data))
        symbol = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("table"))
        # llvmlite would escape the bytes one at a time, in Python.
        escaped = ir.FormattedConstant(kind, 'c"\\' + data.hex("\\") + '"')
        symbol.initializer, symbol.global_constant = escaped, True
        symbol.linkage, symbol.align = "private", 8
        return Int(self, symbol.ptrtoint(WORD))

    def row(self, table: np.ndarray, index: Int) -> list[Int]:
        """`table[index]`, computed where a column is regular and read from memory where it is not."""
        if index.variable is None:
            return [self.integer(number) for number in table[index.constant]]
        shapes: dict[bytes, Int] = {}
        found = []
        for column in table.T:
            rise = column - column[0]
            if (key := rise.tobytes()) not in shapes:
                shapes[key] = self._element(rise, index)
            found.append(shapes[key] + int(column[0]))
        return found

    def _element(self, column: np.ndarray, index: Int) -> Int:
        slope = int(column[-1]) // max(len(column) - 1, 1)
        if np.array_equal(column, slope * np.arange(len(column))):
            return index * slope
        return self.items(column, index, 1)[0]

    def items(self, table: np.ndarray, index: Int, count: int) -> list[Int]:
        """`table[index : index + count]`, read from memory."""
        dtype, kind = (np.int32, I32) if np.abs(table).max() < 2**31 else (np.int64, WORD)
        start, size = self.constant_bytes(table.astype(dtype).tobytes()), kind.width // 8
        return [self.load(start + (index + at) * size, kind) for at in range(count)]
