"""Rounds an update so that it survives `optax.apply_updates` on a 16-bit param."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_momentum import _terms
from optax_momentum._rounding import (
    INWARDS,
    OUTWARDS,
    drop_bits,
    from_bits,
    is_narrow,
    round_to,
    to_bits,
)
from optax_momentum._terms import Terms

ROUNDINGS = ("compensated", "stochastic", "nearest")

_LAST_BIT = np.uint32(1 << 16)  # Of a bfloat16, read as a float32.


def deliver(
    step: Terms, param: jax.Array, residual: jax.Array | None, dtype: Any, random: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """An update of `dtype` that moves each weight to a 16-bit neighbour of weight + step.

    Without a residual the neighbour is drawn at random. With one, it is whichever leaves less
    owing, and the new residual is what is then owed.
    """
    weight = param.astype(jnp.float32)

    def total(factor: float, terms: Terms) -> jax.Array:
        return _terms.total(_terms.scaled(factor, terms), weight).astype(jnp.float32)

    def target(sign: float) -> jax.Array:
        return total(sign, [*step, (1.0, param)])

    def update(sign: float, side: jax.Array) -> jax.Array:
        move = sign * round_to(param.dtype, target(sign), side) - weight
        return round_to(dtype, move, None) if is_narrow(dtype) else move

    if residual is None:
        return update(1.0, random).astype(dtype), None

    exact = target(1.0)
    owed = from_bits(to_bits(residual.astype(jnp.float32)) & ~_LAST_BIT)
    outwards = (round_to(param.dtype, exact + owed, None) > exact) == (exact > 0)
    landed = round_to(param.dtype, weight + update(1.0, _side(outwards)), None)
    # `exact` has lost the step's last digits, so the step is summed again. Doubled, it shares no
    # product with `exact`, which is then compiled to round just as its mirror image below.
    missed = (total(2.0, step) - 2 * (landed - weight)) / 2
    # Rounded at random, or steps far smaller than the residual would be lost in their turn.
    owed = drop_bits(lax.stop_gradient(owed + missed), 17, random)

    # The update must share no array with the above, or XLA spends a param-sized temporary on it.
    # So it reads the choice from the new residual's last bit, and computes the mirror image.
    owed = jnp.where(owed == 0, jnp.finfo(jnp.float32).tiny, owed)  # A subnormal would be flushed.
    residual = from_bits(to_bits(owed) | jnp.where(outwards, _LAST_BIT, 0)).astype(residual.dtype)
    outwards = (to_bits(residual.astype(jnp.float32)) & _LAST_BIT) != 0
    return update(-1.0, _side(outwards)).astype(dtype), residual


def _side(outwards: jax.Array) -> jax.Array:
    return jnp.where(outwards, OUTWARDS, INWARDS)
