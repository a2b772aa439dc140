"""Estimates the ends of the Hessian's spectrum from Hessian-vector products."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from optax_momentum import _checks, _trees
from optax_momentum._trees import Tree

_Product = Callable[[np.ndarray], np.ndarray]

_LARGEST_DENSE = 256  # Up to here, one product per param is cheaper than iterating, and exact.


def curvature(
    loss_fn: Callable[..., Any],
    params: Tree,
    *args: Any,
    rtol: float = 0.01,
    max_steps: int = 2000,
    seed: int = 0,
) -> tuple[float, float]:
    """The smallest and largest eigenvalue of a loss's Hessian, for `theory.optimal`.

    It runs SciPy's LOBPCG on Hessian-vector products, so call it outside `jax.jit`. The largest
    is rounded up by its error bound, because a rate chosen for too small a value diverges.

    Args:
        loss_fn: Called as `loss_fn(params, *args)`. It returns a real scalar.
        params: Where to measure. Integer leaves are held fixed, and 16-bit leaves are widened.
        *args: Arrays for `loss_fn`, such as the data.
        rtol: The relative error allowed in the smallest. The largest gets a twentieth of it.
        max_steps: The most iterations, of one product each, to spend on either end.
        seed: Seeds the starting vector.

    Returns:
        The smallest and the largest eigenvalue. The smallest is 0 if rounding error hides it.

    Warns:
        RuntimeWarning: If the smallest is negative or 0, or if either has not converged.

    Examples:
        >>> def loss(x):
        ...     return (x[0] ** 2 + 9 * x[1] ** 2) / 2
        >>> smallest, largest = om.curvature(loss, jnp.ones(2))
        >>> print(f"{smallest:.2f} {largest:.2f}")
        1.00 9.00
    """
    rtol = _checks.number("rtol", rtol, _checks.POSITIVE)
    max_steps = _checks.whole("max_steps", max_steps, 1)
    product, size, eps = _hessian(loss_fn, params, args)
    if size <= _LARGEST_DENSE:
        hessian = product(np.eye(size))
        smallest, largest = np.linalg.eigvalsh((hessian + hessian.T) / 2)[[0, -1]]
        noise = eps * max(abs(smallest), abs(largest))
        error = 4 * noise
    else:
        start = np.random.default_rng(seed).standard_normal((size, 1))
        noise = eps * np.linalg.norm(product(start)) / np.linalg.norm(start)
        largest, error = _extreme(product, start, "largest", rtol / 20, noise, max_steps)
        noise = max(noise, eps * abs(largest))
        smallest, _ = _extreme(product, start, "smallest", rtol, noise, max_steps)
        error += 4 * noise
    if smallest <= noise:
        smallest = smallest if smallest < -noise else 0.0
        shape = "negative, so the loss is not convex" if smallest else "0 within rounding error"
        message = f"The smallest curvature, {smallest:.3g}, is {shape} here. Use `self_tuning`."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return float(smallest), float(largest + error)


def _hessian(loss_fn: Callable[..., Any], params: Tree, args: Any) -> tuple[_Product, int, float]:
    """The Hessian as a function of real columns, with its size and its relative precision."""
    leaves, parts = [], {}
    for i, (path, leaf) in enumerate(x for x in _trees.entries(params) if x[1] is not None):
        dtype = _trees.param_dtype(path, leaf)
        leaves.append(leaf)
        if _trees.is_trainable(dtype):
            x = jnp.asarray(leaf, _trees.working_dtype([dtype]))
            parts[i] = (x.real, x.imag) if _trees.is_complex(dtype) else (x,)
    eps = max((float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(parts)), default=0.0)
    point, unravel = ravel_pytree(parts)
    if not point.size:
        raise ValueError("`params` has no floating-point entries, so there is no curvature.")

    @jax.jit
    def times(vector: jax.Array, point: jax.Array, args: Any) -> jax.Array:
        def loss(flat: jax.Array) -> jax.Array:
            moved = {i: jax.lax.complex(*x) if x[1:] else x[0] for i, x in unravel(flat).items()}
            tree = _trees.rebuild(params, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])
            return loss_fn(tree, *args)

        # Reverse over reverse, since a `custom_vjp` in the loss has no forward mode.
        with jax.default_matmul_precision("highest"):
            return jax.grad(lambda flat: _trees.inner(jax.grad(loss)(flat), vector))(point)

    def product(columns: np.ndarray) -> np.ndarray:
        result = np.stack([times(x.astype(point.dtype), point, args) for x in columns.T], axis=1)
        if not np.isfinite(result).all():
            raise ValueError(
                "The Hessian of `loss_fn` is not finite at `params`. Measure at a point where the "
                "loss is smooth."
            )
        return result.astype(np.float64)

    return product, point.size, eps


def _extreme(
    product: _Product, vector: np.ndarray, end: str, rtol: float, noise: float, max_steps: int
) -> tuple[float, float]:
    """One end of the spectrum, and the residual that bounds its error."""
    from scipy.sparse.linalg import lobpcg  # Slow to import, and needed only here.

    steps = 0
    while True:
        vector = vector / np.linalg.norm(vector)
        image = product(vector)
        value = np.vdot(vector, image).item()
        residual = float(np.linalg.norm(image - value * vector))
        # LOBPCG's tolerance is absolute, so it is tightened as the estimate shrinks.
        tolerance = max(rtol * abs(value), 2 * noise)
        # A random vector can pass by luck when nearly all the eigenvalues are equal.
        if residual <= (tolerance if steps else 2 * noise):
            return value, residual
        if steps >= max_steps:
            warnings.warn(
                f"The {end} curvature has not converged after {steps} steps: it is {value:.3g} or "
                f"beyond, with a residual of {residual:.3g}. Raise `max_steps`.",
                RuntimeWarning,
                stacklevel=3,
            )
            return value, residual
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It is judged above, on a fresh product.
            _, vector, history = lobpcg(
                product,
                vector,
                tol=min(tolerance / 2, residual / 100) if not steps else tolerance / 2,
                maxiter=max_steps - steps,
                largest=end == "largest",
                retResidualNormsHistory=True,
            )
        steps += max(len(history), 1)
