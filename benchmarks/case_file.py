"""Read einsum cases from a JSON Lines file."""

import json
import pathlib
from typing import Any

from benchmarks.case import Case, with_gradient
from benchmarks.einsum_case import einsum_case

DTYPES = ("float32", "bfloat16", "float16")
_EXAMPLE = '{"name": "matmul", "equation": "ij,jk->ik", "sizes": {"i": 64, "j": 64, "k": 64}}'


def _field(record: dict[str, Any], key: str, kind: type, wanted: str, default: Any = None) -> Any:
    if key not in record and default is None:
        raise ValueError(f'"{key}" is missing; a line looks like {_EXAMPLE}')
    if not isinstance(value := record.get(key, default), kind):
        raise ValueError(f'"{key}" must be {wanted}, not {json.dumps(value)}')
    return value


def _size(label: str, size: Any) -> int:
    # JSON reads 1e6 as a float.
    if type(size) not in (int, float) or not size >= 1 or size % 1:
        raise ValueError(f"the size of {label} must be a positive whole number, not {json.dumps(size)}")
    return int(size)


def _read_case(line: str, suite: str, scale: float) -> Case:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}; a line looks like {_EXAMPLE}") from None
    if not isinstance(record, dict):
        raise ValueError(f"each line must be one object, like {_EXAMPLE}")
    equation = _field(record, "equation", str, "a string")
    name = _field(record, "name", str, "a string", default=equation)
    sizes = _field(record, "sizes", dict, "an object of labels and sizes")
    if (dtype := record.get("dtype", DTYPES[0])) not in DTYPES:
        raise ValueError(f'"dtype" must be one of {", ".join(DTYPES)}, not {json.dumps(dtype)}')
    case = einsum_case(
        suite, name, equation, {label: _size(label, size) for label, size in sizes.items()}, dtype, scale
    )
    has_gradient = _field(record, "gradient", bool, "true or false", default=False)
    return with_gradient(case, range(len(case.inputs))) if has_gradient else case


def read_cases(path: pathlib.Path, scale: float = 1) -> list[Case]:
    """The cases of a suite that is named after the file. A ValueError names the line at fault."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8; save it in that encoding") from None
    cases: dict[str, Case] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            case = _read_case(line, path.stem, scale)
            if cases.setdefault(case.name, case) is not case:
                raise ValueError(f'an earlier case is also named "{case.name}"')
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise ValueError(f"{path}: no cases; a line looks like {_EXAMPLE}")
    return list(cases.values())
