"""What differs between versions of Triton and jax-triton. Imported only when a kernel is lowered."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import triton
import triton.language as tl

# Among a tile's axes that are equally contiguous, Triton 3.6 spreads threads along the first, and later
# versions along the last. Tiles are laid out to suit.
THREADS_TAKE_FIRST_AXIS = triton.__version__.startswith("3.6.")


def _marked_constant(value: Any) -> Any:
    """Triton 3.6 forgets that the parts of a constant tuple are constants, unless each says so."""
    if not isinstance(value, tuple):
        return tl.constexpr(value)
    parts = list(map(_marked_constant, value))
    if hasattr(value, "_make"):
        return tl.constexpr(value._make(parts))
    is_shape = all(isinstance(part, int) for part in value)
    return tl.tuple(parts) if is_shape else tl.constexpr(tuple(parts))


def triton_call(
    inputs: Sequence[Any],
    outputs: Sequence[jax.ShapeDtypeStruct],
    constants: Mapping[str, Any],
    *,
    in_place: bool,
    fuses: bool,
    **common: Any,
) -> Sequence[jax.Array]:
    """`jax_triton.triton_call`, to which `common` is passed as it is.

    With `in_place` the first output starts as the last input. `fuses` lets a multiplication and an addition
    be rounded as one.
    """
    import jax_triton  # not above, since interpreted kernels run without it

    if jax_triton.__version_info__ < (0, 4):
        for name, value in constants.items():
            common[name] = _marked_constant(value).value if hasattr(value, "_make") else value
        aliases = {len(inputs) - 1: 0} if in_place else {}
        return jax_triton.triton_call(
            *inputs, out_shape=outputs, input_output_aliases=aliases, enable_fp_fusion=fuses, **common
        )
    common |= {**constants, "backend_options": {"enable_fp_fusion": fuses}}
    if not in_place:
        return jax_triton.triton_call(*inputs, out_type=outputs, **common)
    buffer = jax.new_ref(inputs[-1])
    rest = jax_triton.triton_call(*inputs[:-1], inputs[0], buffer, out_type=outputs[1:], **common)
    return [jax.freeze(buffer), *rest]
