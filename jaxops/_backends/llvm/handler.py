"""The native functions that XLA calls for every kernel. A call runs without Python and without the GIL.

It finds the kernel's record by the call's key, and shares the kernel's tasks among XLA's threads.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir

from jaxops._backends.llvm import structs
from jaxops._backends.llvm.code import WORD, Code, Int
from jaxops._backends.llvm.cpus import LINE_BYTES, PAGE_BYTES
from jaxops._backends.llvm.structs import At

MAX_BUFFERS = 64
# A thread's scratch memory starts with this many zero bytes, and lasts for all the tasks that it takes.
SCRATCH_HEADER_BYTES = LINE_BYTES
BUCKETS = 1024
HUGE_PAGE_BYTES = 2**21
MADV_HUGEPAGE = 14


def _request(code: Code, struct: Any) -> At:
    request = At(struct, code.on_stack(ctypes.sizeof(struct)))
    request["struct_size"] = ctypes.sizeof(struct)
    return request


def _aligned(address: Int, nbytes: int) -> Int:
    return (address + (nbytes - 1)) & -nbytes


def _bucket(code: Code, key: Int) -> Int:
    return code.address_of(code.module.globals["buckets"]) + (key & (BUCKETS - 1)) * 8


def _publish(code: Code) -> None:
    """publish(record), by one thread at a time. Readers take no lock."""
    record = At(structs.Record, code.arguments[0])
    bucket = _bucket(code, record["key"])
    record["next"] = code.atomic_load(bucket)
    code.atomic("xchg", bucket, record.address)
    code.finish()


def _find(code: Code) -> None:
    """find(key) is the record, or 0."""
    (key,) = code.arguments
    carried = [code.atomic_load(_bucket(code, key)).value]
    with code.repeat(carried) as leave_if:
        record = At(structs.Record, Int(code, carried[0]))
        leave_if(record.address.compared("==", 0))
        leave_if(record["key"].compared("==", key))
        carried[0] = record["next"].value
    code.finish(record.address)


def _work(code: Code) -> None:
    """work(job) takes runs of tasks until none is left. They get shorter, so that threads end together."""
    job = At(structs.Job, code.arguments[0])
    stage = At(structs.Stage, job["stage"])
    memory = code.call("malloc", stage["scratch_bytes"] + (SCRATCH_HEADER_BYTES + LINE_BYTES))
    scratch, tasks = _aligned(memory, LINE_BYTES), stage["tasks"]
    with code.when(memory.compared("!=", 0)):
        for offset in range(0, SCRATCH_HEADER_BYTES, 8):
            code.store(scratch + offset, 0)
    with code.repeat() as leave_if:
        left = (tasks - code.atomic_load(job.field("taken"))).at_least(0)
        share = (left // (job["team"] * 4)).at_least(1)
        first = code.atomic("add", job.field("taken"), share)
        leave_if(first.compared(">=", tasks))
        last = (first + share).at_most(tasks)
        with code.when(memory.compared("!=", 0)):
            code.call(stage["function"], job["buffers"], scratch, first, last)
        with code.when(memory.compared("==", 0)):
            code.atomic("xchg", job.field("failed"), 1)
        code.atomic("add", job.field("done"), last - first)
    code.call("free", memory)
    code.finish()


def _release(code: Code) -> None:
    """release(job). A helper may start long after the call has returned, so the last holder frees the job."""
    job = At(structs.Job, code.arguments[0])
    with code.when(code.atomic("sub", job.field("holders"), 1).compared("==", 1)):
        code.call("free", job.address)
    code.finish()


def _help(code: Code) -> None:
    code.call("work", *code.arguments)
    code.finish(code.call("release", *code.arguments))


def _run_stage(code: Code) -> None:
    """run_stage(frame, stage, buffers) is nonzero if memory ran out.

    The caller may be one of the pool's threads. It takes tasks too, and then waits only for tasks that are
    running, so a pool that is busy or absent cannot deadlock it.
    """
    frame, stage = At(structs.Frame, code.arguments[0]), At(structs.Stage, code.arguments[1])
    api, count = At(structs.Api, frame["api"]), code.on_stack(8)
    counting, scheduling, destroying = (
        _request(code, struct) for struct in (structs.CountThreads, structs.Schedule, structs.DestroyError)
    )
    job = At(structs.Job, code.call("malloc", ctypes.sizeof(structs.Job)))
    with code.when(job.address.compared("==", 0)):
        code.finish(1)
    with code.when(stage["threads"].compared(">", 1)):
        error = code.call(api["pool_threads"], counting.fill(context=frame["context"], count=count))
        with code.when(error.compared("!=", 0)):
            code.call(api["error_destroy"], destroying.fill(error=error))
    team = code.load(count).at_most(stage["threads"]).at_least(1)
    job.fill(
        stage=stage.address, buffers=code.arguments[2], team=team, taken=0, done=0, failed=0, holders=team
    )
    scheduling.fill(
        context=frame["context"], task=code.address_of(code.module.globals["help"]), data=job.address
    )
    with code.when(team.compared(">", 1)), code.loop(1, team):
        error = code.call(api["pool_schedule"], scheduling.address)
        with code.when(error.compared("!=", 0)):
            code.call(api["error_destroy"], destroying.fill(error=error))
            code.call("release", job.address)
    code.call("work", job.address)
    with code.repeat() as leave_if:
        leave_if(code.atomic_load(job.field("done")).compared("==", stage["tasks"]))
        code.call("sched_yield")
    failed = code.atomic_load(job.field("failed"))
    code.call("release", job.address)
    code.finish(failed)


def _ask_for_huge_pages(code: Code, start: Int, nbytes: Int) -> None:
    """A large buffer is new to the process, and faulting it in 4 KiB at a time takes longer than the work."""
    if sys.platform == "linux":
        with code.when(nbytes.compared(">=", 2 * HUGE_PAGE_BYTES)):
            length = (nbytes - PAGE_BYTES) & -PAGE_BYTES
            code.call("madvise", _aligned(start, PAGE_BYTES), length, MADV_HUGEPAGE)


class _Call:
    """A function that XLA calls with a frame, and which returns 0 or an error."""

    def __init__(self, code: Code, version: tuple[int, int]) -> None:
        """XLA first asks each such function for its version."""
        self.code, self.frame = code, At(structs.Frame, code.arguments[0])
        self._creating = _request(code, structs.CreateError)
        extension = At(structs.Extension, self.frame["extension_start"])
        with (
            code.when(extension.address.compared("!=", 0)),
            code.when(extension["type"].compared("==", structs.METADATA_EXTENSION)),
        ):
            metadata = At(structs.Metadata, extension["metadata"])
            metadata.inner("version").fill(major=version[0], minor=version[1])
            metadata["traits"] = 0
            code.finish()

    def fail_if(self, condition: Any, message: Int) -> None:
        with self.code.when(condition):
            request = self._creating.fill(message=message, code=structs.INTERNAL_ERROR)
            self.code.finish(self.code.call(At(structs.Api, self.frame["api"])["error_create"], request))

    def item(self, name: str, index: Int | int) -> Int:
        return self.code.load(self.frame.inner(name)["items"] + index * 8)

    def record(self) -> Any:
        """XLA sorts the attributes by name: the description, then the key."""
        key = self.code.load(At(structs.Scalar, self.item("attrs", 1))["value"])
        return At(structs.Record, self.code.call("find", key))


def _instantiate(code: Code, version: tuple[int, int], resolver: int) -> None:
    """Runs while the caller waits for a program to load. Later, Python might be exiting and never answer."""
    call = _Call(code, version)
    with code.when(call.record().address.compared("==", 0)):
        text = At(structs.Text, call.item("attrs", 0))
        fault = code.call(code.integer(resolver), text["start"], text["length"])
        call.fail_if(fault.compared("!=", 0), fault)
    code.finish()


def _execute(code: Code, version: tuple[int, int]) -> None:
    """A kernel's buffers are shared memory, the result, then the operands."""
    buffers, call = code.on_stack(8 * MAX_BUFFERS), _Call(code, version)
    frame, item, fail_if, record = call.frame, call.item, call.fail_if, call.record()
    fail_if(record.address.compared("==", 0), code.constant_bytes(b"a jaxops CPU kernel was not loaded\0"))

    result = At(structs.Buffer, item("rets", 0))["data"]
    code.store(buffers + 8, result)
    with code.loop(0, frame.inner("args")["size"]) as index:
        code.store(buffers + 16 + index * 8, At(structs.Buffer, item("args", index))["data"])
    out_of_memory = code.constant_bytes(b"a jaxops CPU kernel ran out of memory\0")
    shared = code.call("malloc", record["shared_bytes"] + LINE_BYTES)
    fail_if(shared.compared("==", 0), out_of_memory)
    code.store(buffers, _aligned(shared, LINE_BYTES))
    _ask_for_huge_pages(code, result, record["result_bytes"])
    _ask_for_huge_pages(code, shared, record["shared_bytes"])
    with code.loop(0, structs.MOST_STAGES) as number:
        stage = At(structs.Stage, record.field("stages") + number * ctypes.sizeof(structs.Stage))
        with code.when(stage["tasks"].compared(">", 0)):
            failed = code.call("run_stage", frame.address, stage.address, buffers).compared("!=", 0)
            with code.when(failed):
                code.call("free", shared)
            fail_if(failed, out_of_memory)
    code.call("free", shared)
    code.finish()


def handler_module(version: tuple[int, int], resolver: int) -> ir.Module:
    """`resolver(description, length)` publishes the record of a new key, and returns 0 or a message."""
    module = ir.Module()
    buckets = ir.GlobalVariable(module, ir.ArrayType(WORD, BUCKETS), "buckets")
    buckets.initializer = buckets.value_type(None)
    _publish(Code(module, "publish", 1))
    _find(Code(module, "find", 1))
    _work(Code(module, "work", 1))
    _release(Code(module, "release", 1))
    _help(Code(module, "help", 1))
    _run_stage(Code(module, "run_stage", 3))
    _instantiate(Code(module, "instantiate", 1), version, resolver)
    _execute(Code(module, "execute", 1), version)
    return module
