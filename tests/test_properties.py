"""Seeded random cases against the float64 reference, and identities between the rules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optax_momentum as om
from tests import reference
from tests.helpers import f64, normal, relative_error, run, scan, table

STEPS = 8
SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (13, 5), (2, 3, 4), (1031,), (37, 41)]


def random_options(rng, rule):
    def number(low, high):
        values = rng.uniform(low, high, STEPS).astype(np.float32).tolist()
        return values if rng.random() < 0.5 else values[0]

    def coin():
        return bool(rng.integers(2))

    options = {"lr" if rule == "torch_sgd" else "learning_rate": number(0.01, 0.3)}
    if coin():
        options["weight_decay"] = number(0, 0.5)
    if rule == "torch_sgd":
        options |= {"momentum": number(0.1, 0.99), "maximize": coin()}
        if coin() and isinstance(options["momentum"], list):
            options["momentum"][0] = options["momentum"][4] = 0.0
        return options | ({"nesterov": True} if coin() else {"dampening": number(0, 1)})
    options["restart"] = coin()
    if rule == "keras_sgd":
        return options | {"momentum": number(0, 0.99), "nesterov": coin()}
    options["decoupled"] = coin()
    if rule == "aggmo":
        return options | {"betas": tuple(rng.choice([0, 0.5, 0.99], rng.integers(1, 4)))}
    options["beta"] = number(0, 0.99)
    if rule == "qhm":
        return options | {"nu": number(0, 1)}
    form = str(rng.choice(["sum", "ema", "ema", "velocity"]))
    return options | {"form": form, "nesterov": coin(), "debias": form == "ema" and coin()}


def random_tree(rng, leaves):
    """Nests the leaves, in order, in random containers."""
    if len(leaves) == 1 and rng.random() < 0.7:
        return leaves[0]
    cut = rng.integers(1, len(leaves) + 1)
    parts = [random_tree(rng, part) for part in (leaves[:cut], leaves[cut:]) if part]
    return [tuple(parts), [None, *parts], dict(zip("ab", parts, strict=False))][rng.integers(3)]


@pytest.mark.parametrize("seed", range(60))
def test_against_the_reference(seed, x64):
    rng = np.random.default_rng(seed)
    rule = ["momentum", "momentum", "qhm", "aggmo", "torch_sgd", "keras_sgd"][seed % 6]
    options = random_options(rng, rule)
    storage = [None, None, None, "bfloat16", "int8"][seed % 5]
    dtypes = ["float32", "float64", "bfloat16", "float16"]
    if storage is None:
        dtypes += ["complex64", "complex128"]
    if options.get("restart"):  # Rounding could flip the decision.
        storage, dtypes = None, ["float64", "complex128"]
    specs = [(SHAPES[rng.integers(len(SHAPES))], rng.choice(dtypes)) for _ in range(3)]

    def draw(shape, dtype):
        real, imaginary = rng.standard_normal((2, *shape))
        return jnp.asarray(real + 1j * imaginary if "complex" in dtype else real, dtype)

    params = [draw(*spec) for spec in specs]
    gradients = [[draw(*spec) for spec in specs] for _ in range(STEPS)]
    for t in (0, 3):
        gradients[t][0] = None
    decayed = [bool(b) for b in rng.integers(2, size=3)]
    nest = jax.tree.structure(random_tree(rng, [0, 1, 2])).unflatten

    tx = getattr(om, rule)(
        **{k: table(*v) if isinstance(v, list) else v for k, v in options.items()},
        accumulator_dtype=storage,
        weight_decay_mask=nest(decayed),
        weight_rounding=["compensated", "stochastic"][rng.integers(2)],
    )
    path, state = run(tx, nest(params), map(nest, gradients))
    chex.assert_trees_all_equal_shapes_and_dtypes(path[-1], nest(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(nest(params)))
    expected = reference.trajectory(getattr(reference, rule), params, gradients, options, decayed)
    for actual, wanted in zip(jax.tree.leaves(path[-1]), expected[-1], strict=True):
        tolerance = max(8 * float(jnp.finfo(actual.dtype).eps), 0.03 if storage else 0)
        assert_allclose(f64(actual), wanted, atol=tolerance * (1 + abs(wanted).max(initial=0)))


@pytest.mark.parametrize("seed", range(5))
def test_identities(seed, x64, lenient):
    rng = np.random.default_rng(seed)
    rate, beta, decay = rng.uniform(0.01, 0.2), rng.uniform(0, 0.99), rng.uniform(0, 0.1)
    start, gradients = normal(seed, 5, float), normal(seed + 100, (12, 5), float)

    def same(first, *others):
        for other in others:
            assert_allclose(*(run(tx, start, gradients)[0] for tx in (first, other)), atol=1e-12)

    for nesterov in (False, True):
        common = {"beta": beta, "nesterov": nesterov, "weight_decay": decay}
        same(
            optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, beta, nesterov)),
            om.momentum(rate, **common),
            om.momentum(rate, **common, form="velocity"),
            om.momentum(rate / (1 - beta), **common, form="ema"),
            om.qhm(rate / (1 - beta), beta, beta if nesterov else 1, weight_decay=decay),
        )
    same(
        optax.sgd(rate, beta), om.aggmo(rate, (beta, beta, beta)), om.aggmo(rate, np.array([beta]))
    )
    same(optax.sgd(rate), om.qhm(rate, beta, 0), om.momentum(rate, 0), om.torch_sgd(rate, 0, 0.5))
    same(optax.ema(beta), om.scale_by_momentum(beta, form="ema", debias=True))


@pytest.mark.parametrize(("beta", "tolerance"), [(0.9, 2e-6), (0.999, 2e-4), (0.999999, 4e-3)])
def test_a_million_steps_of_debiasing_do_not_drift(beta, tolerance):
    tx, gradient = om.momentum(1.0, beta, form="ema", debias=True), jnp.array([1, 0.37, -911.3])

    def step(state, _):
        return tx.update(gradient, state)[::-1]

    updates = jax.lax.scan(step, tx.init(gradient), length=10**6)[1]
    assert abs(f64(updates) / f64(gradient) + 1).max() < tolerance


@pytest.mark.parametrize(("rounding", "tolerance"), [("compensated", 0.004), ("stochastic", 0.04)])
def test_a_million_steps_of_rounding_do_not_drift(rounding, tolerance):
    # The weights slide from 2 to 1 in steps 8,000 times smaller than their spacing. Stochastic
    # rounding resolves a step only as finely as float32 weights do, so it gets a step they hold.
    step = 1e-6 if rounding == "compensated" else 2**-20
    tx = om.momentum(step / 10, 0.9, False, "bfloat16", weight_rounding=rounding)
    weights, state, _ = scan(tx, jnp.full(64, 2, jnp.bfloat16), jnp.ones(64), 10**6)
    assert abs(f64(weights).mean() - (2 - 1e6 * step)) < tolerance
    assert abs(f64(om.get_velocity(state)).mean() - 10) < 0.05


def test_a_long_run_in_int8_does_not_drift():
    gradient = normal(0, 1024)
    _, state, _ = scan(om.momentum(0.0, 0.9, False, "int8"), gradient, gradient, 10**6)
    assert relative_error(om.get_velocity(state), 10 * gradient) < 0.03
