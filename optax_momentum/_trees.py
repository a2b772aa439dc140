"""Pairs the leaves of params-shaped trees, and checks each pair.

The checks read only shapes and dtypes, so under `jax.jit` they cost nothing per step.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Path = tuple[str, ...]

_BOX = jax.tree_util.GetAttrKey("value")


def to_path(keys: Sequence[Any]) -> Path:
    """Spells a key path the same way whether or not Flax has boxed the leaf."""
    if keys and keys[-1] == _BOX:
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def is_box(node: Any) -> bool:
    """Whether a node only wraps a value, as a Flax Variable does."""
    inside = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [keys for keys, _ in inside] == [(_BOX,)]


def unbox(box: Any) -> Any:
    """What a box wraps."""
    return jax.tree.leaves(box, is_leaf=lambda child: child is not box)[0]


def name(path: Path) -> str:
    """Names a leaf in an error message."""
    return f"leaf '{'/'.join(path)}'" if path else "the only leaf"


def is_hole(node: Any) -> bool:
    """Whether a node stands where Equinox or `optax.masked` took something out."""
    return node is None or isinstance(node, optax.MaskedNode)


def entries(tree: Tree) -> list[tuple[Path, Any]]:
    """Lists the leaves with their paths, and the holes as `None`."""
    flat = jax.tree.leaves_with_path(tree, is_leaf=is_hole)
    return [(to_path(keys), None if is_hole(x) else x) for keys, x in flat]


def paths(tree: Tree) -> list[Path]:
    """Lists the path of each leaf."""
    return [path for path, leaf in entries(tree) if leaf is not None]


def rebuild(like: Tree, leaves: Iterable[Any]) -> Tree:
    """A tree with the structure of `like` and these leaves."""
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def pair(
    tree: Tree, like: Tree, what: str, *, in_holes: Literal["skip", "refuse"], prefix: bool = False
) -> list[Any]:
    """Lists what `tree` holds for each leaf of `like`.

    A `None` covers a whole subtree, and with `prefix` any value does. `in_holes` says what to do
    with a value where `like` has a hole.
    """
    leaves, structure = cast(tuple[list[Any], Any], jax.tree.flatten(tree))
    if structure == jax.tree.structure(like):
        return leaves
    given = dict(entries(tree))
    wanted = dict(entries(like))
    used, leaves = set(), []
    for path, leaf in wanted.items():
        cover = _longest_prefix(path, given)
        if leaf is None:
            if prefix:
                used.add(cover)
        elif cover is None or not (cover == path or prefix or given[cover] is None):
            raise ValueError(
                f"There is no entry for {name(path)} in {what}. Pass a tree with the "
                "structure of the params that `init` was given."
            )
        else:
            used.add(cover)
            leaves.append(given[cover])
    for path, value in given.items():
        if value is None or path in used:
            continue
        cover = _longest_prefix(path, wanted)
        if in_holes == "refuse" or cover is None or wanted[cover] is not None:
            raise ValueError(
                f"There is an entry for {name(path)} in {what}, but the optimizer has no such "
                "leaf. Pass a tree with the structure of the params that `init` was given."
            )
    return leaves


def _longest_prefix(path: Path, among: dict[Path, Any]) -> Path | None:
    return next((path[:n] for n in range(len(path), -1, -1) if path[:n] in among), None)


def is_trainable(dtype: Any) -> bool:
    """Whether leaves of this dtype move. Integer and boolean leaves come through unchanged."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_complex(dtype: Any) -> bool:
    """Whether the dtype has an imaginary part."""
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def working_dtype(dtypes: Iterable[Any]) -> np.dtype:
    """The narrowest dtype, float32 at least, that holds all of these."""
    wide = (d for d in dtypes if is_trainable(d) and np.dtype(d).itemsize >= 4)
    return functools.reduce(np.promote_types, wide, np.dtype("float32"))


def scalar_dtype(tree: Tree) -> np.dtype:
    """The real dtype in which to compute a step's scalars for these arrays."""
    return jnp.finfo(working_dtype({x.dtype for x in jax.tree.leaves(tree)})).dtype


def param_dtype(path: Path, param: Any) -> np.dtype:
    """The dtype of a param at `init`, which must be one that an update can be added to."""
    if not isinstance(param, int | float | complex) and not (
        hasattr(param, "shape") and hasattr(param, "dtype")
    ):
        raise TypeError(
            f"In the params, {name(path)} is a {type(param).__name__}, not an array. Pass only "
            "arrays; in Equinox, `eqx.filter(model, eqx.is_array)`."
        )
    dtype = getattr(param, "dtype", type(param))
    numeric = jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, jnp.bool_)
    if not numeric or (is_trainable(dtype) and np.dtype(dtype).itemsize < 2):
        raise TypeError(
            f"In the params, {name(path)} has dtype {dtype}, which cannot be trained. Cast it to "
            "a float of 16 bits or more, or leave it out of the params."
        )
    return jax.dtypes.canonicalize_dtype(dtype)


def as_array(leaf: Any) -> Any:
    """Makes an array of a Python number, which `jax.jit` does too unless it is disabled."""
    return jnp.asarray(leaf) if isinstance(leaf, int | float | complex) else leaf


def check_leaf(path: Path, what: str, leaf: Any, shape: tuple[int, ...], dtype: Any) -> None:
    """Refuses a leaf that would be broadcast, or would lose its imaginary part."""
    if leaf.shape != shape:
        raise ValueError(
            f"The {what} for {name(path)} has shape {leaf.shape}, but the param has shape "
            f"{shape}. Reshape, transpose or reduce it to match."
        )
    if is_complex(leaf.dtype) and not is_complex(dtype):
        raise TypeError(
            f"The {what} for {name(path)} is {leaf.dtype}, but the param is real. Take its real "
            "part, or call `init` with a complex param."
        )


def gradient_for(path: Path, gradient: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array | None:
    """Checks a gradient against its leaf. Returns it in the update's dtype, or `None` to rest."""
    if gradient is None:
        return None
    gradient = as_array(gradient)
    check_leaf(path, "gradient", gradient, shape, dtype)
    if not is_trainable(dtype):
        if is_trainable(gradient.dtype):
            raise TypeError(
                f"The gradient for {name(path)} is {gradient.dtype}, but the param is {dtype} and "
                "cannot take small steps. Make the param a float, or its gradient None."
            )
        return None
    if gradient.dtype == jax.dtypes.float0:
        return None
    if is_trainable(gradient.dtype) and is_complex(gradient.dtype) == is_complex(dtype):
        return gradient
    return gradient.astype(dtype)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The real inner product of two arrays of one dtype."""
    # `vdot` flattens its arguments, which fails on Explicit meshes and gathers on Auto ones.
    return jnp.sum(jnp.real(jnp.conj(a) * b))
