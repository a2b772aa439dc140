"""Runs the one recurrence behind every linear rule over a pytree.

    g ← sign·g + coupled_decay·p
    v ← keep·v + gain·g
    Δ = −(from_velocity·v + from_gradient·g + from_params·p)

A rule supplies those scalars and never sees an array. Storage and rounding know no rule.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_momentum import _checks, _rounding, _state, _storage, _terms, _trees, _weights
from optax_momentum._checks import Scalar
from optax_momentum._state import Leaf, MomentumState
from optax_momentum._storage import Stored
from optax_momentum._terms import Terms
from optax_momentum._trees import Tree


class Step(NamedTuple):
    """The scalars of one step, with one entry per velocity in the tuples.

    Each is a Python float or a traced scalar, or has one entry per leaf if it was computed from
    `filled`. A term whose scalar is the Python float 0 is never computed.
    """

    keep: tuple[Scalar, ...]
    gain: tuple[Scalar, ...]
    from_velocity: tuple[Scalar, ...]
    from_gradient: Scalar = 0.0
    coupled_decay: Scalar = 0.0
    from_params: Scalar = 0.0
    sign: float = 1.0
    filled: Scalar = None


class _Plan(NamedTuple):
    """What is fixed at compile time.

    It compares by value, because `inject_hyperparams` makes a new optimizer at every step.
    """

    rule: Callable[..., Step]
    constants: tuple[tuple[str, Any], ...]
    mask: _checks.Mask
    restart: bool
    weight_rounding: str


def transformation(
    rule: Callable[..., Step],
    hyperparameters: Mapping[str, tuple[Any, _checks.Range]],
    options: Mapping[str, Any],
    *,
    accumulator_dtype: Any,
    weight_rounding: str,
    weight_decay_mask: Any = None,
    restart: bool = False,
    aggregate: int = 0,
    track_filled: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Makes an Optax transformation of a rule.

    Args:
        rule: A module-level function, called with the hyperparameters' current values and the
            options as keywords.
        hyperparameters: By name, each number or schedule with the range that it must lie in.
        options: The rule's other arguments, which must be hashable.
        accumulator_dtype: As in `momentum`.
        weight_rounding: As in `momentum`.
        weight_decay_mask: As in `momentum`.
        restart: As in `momentum`.
        aggregate: The number of velocities, if the rule has a tuple of them.
        track_filled: Whether the rule also takes `count` and `filled`, and returns `filled`.
    """
    constants, schedules = dict(options), {}
    arrays: dict[str, jax.Array] = {}
    for name, (value, allowed) in hyperparameters.items():
        if callable(value):
            schedules[name] = jax.jit(value, inline=True), allowed
        else:
            value = _checks.number(name, value, allowed)
            (constants if isinstance(value, float) else arrays)[name] = value
    dtype = _checks.accumulator_dtype(accumulator_dtype, _storage.DTYPES)
    plan = _Plan(
        rule,
        tuple(constants.items()),
        _checks.mask(weight_decay_mask),
        _checks.flag("restart", restart),
        _checks.choice("weight_rounding", weight_rounding, _weights.ROUNDINGS),
    )

    def read(count: jax.Array) -> dict[str, jax.Array]:
        return arrays | {
            name: _checks.scheduled(name, schedule(count), allowed, count)
            for name, (schedule, allowed) in schedules.items()
        }

    def init(params: Tree) -> MomentumState:
        compensate = weight_rounding == "compensated"
        state = _state.init(
            params, dtype, aggregate=aggregate, compensate=compensate, track_filled=track_filled
        )
        read(state.count)  # A schedule that starts out of range fails here, outside `jit`.
        return state

    def update(
        updates: Tree, state: MomentumState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MomentumState]:
        like = _state.template(state)
        gradients = _trees.pair(updates, like, "the gradients", in_holes="refuse")
        if params is not None:
            params = _trees.pair(params, like, "`params`", in_holes="skip")
        return _update(plan, read(state.count), gradients, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _update(
    plan: _Plan,
    arrays: dict[str, jax.Array],
    gradients: list[Any],
    state: MomentumState,
    params: list[Any] | None,
) -> tuple[Tree, MomentumState]:
    like, leaves = _state.template(state), _state.unpack(state)
    paths = _trees.paths(like)
    dtype = _state.scalar_dtype(leaves)
    arguments = dict(plan.constants) | {k: jnp.real(x).astype(dtype) for k, x in arrays.items()}
    if state.filled is not None:
        arguments |= {"count": state.count, "filled": state.filled}
    step = plan.rule(**arguments)

    params = [None] * len(leaves) if params is None else params
    decayed = _decayed(plan.mask, like, params)
    moving = {}
    for i, (path, leaf, p) in enumerate(zip(paths, leaves, params, strict=True)):
        stored = leaf.velocities[0]
        g = _trees.gradient_for(path, gradients[i], stored.values.shape, stored.dtype)
        if p is not None:
            _trees.check_leaf(path, "entry of `params`", p, stored.values.shape, stored.dtype)
        if g is not None:
            scalars = _for_leaf(step, i, decayed[i])
            if p is None:
                _refuse_without_param(path, scalars, leaf, plan.weight_rounding)
            moving[i] = scalars, leaf, g, p

    cleared = None
    if plan.restart:
        cleared = jnp.asarray(sum(_slope(*row).astype(dtype) for row in moving.values()) < 0)

    updates = []
    for i, (path, p) in enumerate(zip(paths, params, strict=True)):
        if i in moving:
            seed = state.count, _rounding.leaf_id(path)
            update, leaves[i] = _advance(*moving[i], cleared, seed, plan.weight_rounding)
        else:
            stored = leaves[i].velocities[0]
            update = jnp.zeros_like(stored.values, stored.dtype if p is None else p.dtype)
        updates.append(update)

    filled = state.filled
    if filled is not None:
        moved = np.isin(np.arange(filled.size), list(moving))
        new = step.filled if cleared is None else jnp.where(cleared, 0, step.filled)
        filled = jnp.where(moved, new, filled)
    state = _state.repack(state, leaves, optax.safe_increment(state.count), filled)
    return _trees.rebuild(like, updates), state


# Compiled on its own, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnames="weight_rounding")
def _advance(
    step: Step,
    leaf: Leaf,
    g: jax.Array,
    p: jax.Array | None,
    cleared: jax.Array | None,
    seed: tuple[jax.Array, Any],
    weight_rounding: str,
) -> tuple[jax.Array, Leaf]:
    """One step of one leaf."""
    velocities = []
    direction: Terms = []
    for k, old in enumerate(leaf.velocities):
        terms = _velocity_terms(step, k, old, g, p)
        if cleared is not None:
            terms = _terms.scaled(jnp.where(cleared, 0.0, 1.0), terms)
        new, velocity = _storage.encode(terms, old, _rounding.noise(g.shape, *seed, k + 1))
        velocities.append(new)
        # Reading the stored result spares XLA a copy of the old velocity.
        direction.append((step.from_velocity[k], velocity))
    direction += _terms.scaled(step.from_gradient, _gradient_terms(step, g, p))
    direction.append((step.from_params, p))
    descent = _terms.scaled(-1.0, direction)

    if p is not None and _rounding.is_narrow(p.dtype) and weight_rounding != "nearest":
        random = _rounding.noise(g.shape, *seed, 0)
        update, residual = _weights.deliver(descent, p, leaf.residual, g.dtype, random)
    else:
        update, residual = _terms.total(descent, like=velocity).astype(g.dtype), leaf.residual
    return update, Leaf(tuple(velocities), residual)


def _gradient_terms(step: Step, g: jax.Array, p: jax.Array | None) -> Terms:
    return [(step.sign, g), (step.coupled_decay, p)]


def _velocity_terms(step: Step, k: int, old: Stored, g: jax.Array, p: jax.Array | None) -> Terms:
    inflow = _terms.scaled(step.gain[k], _gradient_terms(step, g, p))
    return [(step.keep[k], _storage.decode(old)), *inflow]


@jax.jit
def _slope(step: Step, leaf: Leaf, g: jax.Array, p: jax.Array | None) -> jax.Array:
    """One leaf's share of g·v, for the new velocity. The old one restarts far too often."""
    like = _storage.decode(leaf.velocities[0])
    terms = [t for k, v in enumerate(leaf.velocities) for t in _velocity_terms(step, k, v, g, p)]
    gradient, velocity = _terms.total(_gradient_terms(step, g, p), like), _terms.total(terms, like)
    return _trees.inner(gradient, velocity)


def _for_leaf(step: Step, index: int, decayed: bool) -> Step:
    """One leaf's scalars, with `None` for each that is known to be 0."""

    def pick(scalar: Scalar) -> Scalar:
        if isinstance(scalar, float):
            return scalar or None
        return scalar[index] if scalar.ndim else scalar

    step = step if decayed else step._replace(coupled_decay=None, from_params=None)
    # `keep` stays: were the old velocity unused, JAX would donate the wrong buffers to the new.
    keep = tuple(0.0 if _checks.is_zero(k) else pick(k) for k in step.keep)
    return jax.tree.map(pick, step._replace(keep=(), filled=None))._replace(keep=keep)


def _decayed(mask: _checks.Mask, like: Tree, params: list[Any]) -> list[bool]:
    """Whether weight decay applies to each leaf."""
    if callable(mask):
        # Without params a mask may still go by names and shapes, which the velocity has too.
        known = all(p is not None for p in params)
        with jax.ensure_compile_time_eval():
            mask = _checks.mask(mask(_trees.rebuild(like, params) if known else like))
    if not isinstance(mask, frozenset):
        return [True] * len(params)
    what = "`weight_decay_mask`"
    return _trees.pair_by_path(dict(mask), like, what, in_holes="skip", prefix=True)


def _refuse_without_param(path: _trees.Path, step: Step, leaf: Leaf, weight_rounding: str) -> None:
    if step.coupled_decay is not None or step.from_params is not None:
        need = "`weight_decay`"
    elif leaf.residual is not None or weight_rounding == "stochastic":
        need = f"Rounding into 16-bit weights (`weight_rounding={weight_rounding!r}`)"
    else:
        return
    raise ValueError(
        f"{need} needs `params`, and there is none for {_trees.name(path)}. Call "
        "`update(grads, state, params)`."
    )
