import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_momentum as om
from benchmarks import tuning
from tests.helpers import scan

OPTIMIZER = om.self_tuning()
SIZE = 24

_rng = np.random.default_rng(0)
_rotation = np.linalg.qr(_rng.normal(size=(SIZE, SIZE)))[0]
HESSIAN = _rotation * np.logspace(-3, 0, SIZE) @ _rotation.T
SOLUTION = _rng.normal(size=SIZE)
DESIGN, TARGETS = _rng.normal(size=(60, SIZE)), _rng.normal(size=60)
ZEROS = np.zeros(SIZE, np.float32)


@jax.jit
def advance(x, state, gradient):
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(x, updates), state


def path(gradient_fn, start, steps):
    """Every point visited. The gradients come from NumPy, so one compiled step serves all."""
    x, state = jnp.asarray(start), OPTIMIZER.init(jnp.asarray(start))
    points = [np.asarray(x)]
    for _ in range(steps):
        with np.errstate(all="ignore"):
            gradient = np.asarray(gradient_fn(points[-1]), x.dtype)
        x, state = advance(x, state, gradient)
        points.append(np.asarray(x))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    return np.array(points)


def bowl(x):
    return HESSIAN @ (x - SOLUTION)


def gap(x):
    return np.sum((x - SOLUTION) @ HESSIAN * (x - SOLUTION), axis=-1) / (SOLUTION @ -bowl(ZEROS))


def steps_to(points, tolerance):
    return np.flatnonzero(gap(points) < tolerance)[0]


def test_keeps_up_with_conjugate_gradients():
    x, residual = np.zeros(SIZE), -bowl(ZEROS)
    direction, points = residual, [x]
    for _ in range(100):
        rate = residual @ residual / (direction @ HESSIAN @ direction)
        x, old, residual = x + rate * direction, residual, residual - rate * HESSIAN @ direction
        direction = residual + (residual @ residual) / (old @ old) * direction
        points.append(x)
    assert steps_to(path(bowl, ZEROS, 150), 1e-4) <= 1.75 * steps_to(np.array(points), 1e-4)


@pytest.mark.parametrize("name", ["logistic_cancer", "huber_cancer"])
def test_halves_the_evaluations_of_the_best_of_a_grid(name, lenient):
    problem = *tuning.flat_problem(name, seed=7), tuning.target_loss(name, seed=7)
    assert 2 * tuning.evaluations(OPTIMIZER, *problem) <= tuning.best_of_grid(*problem) < np.inf


def test_benchmark_counts_each_evaluation():
    # Each step halves x and quarters the loss, and 4**-7 is the first power below 1e-4.
    assert tuning.evaluations(optax.sgd(0.25), lambda x: x @ x, jnp.ones(1), 1e-4) == 7
    assert tuning.evaluations(optax.sgd(1.0), lambda x: x @ x, jnp.ones(1), 1e-4) == np.inf


@pytest.mark.parametrize("scale", [1e-20, 1e-8, 1.0, 1e8, 1e20])
def test_reaches_the_solution_and_stays_at_any_loss_scale(scale):
    best = np.linalg.lstsq(DESIGN, TARGETS)[0]
    design, targets = DESIGN.astype(np.float32), TARGETS.astype(np.float32)
    points = path(lambda x: scale * (design.T @ (design @ x - targets)), ZEROS, 3000)
    assert np.abs(points[80:] - best).max() < 1e-4


def test_scaling_the_loss_by_a_power_of_two_changes_nothing():
    np.testing.assert_array_equal(path(lambda x: 2**27 * bowl(x), ZEROS, 50), path(bowl, ZEROS, 50))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_finds_the_scale_of_the_params(scale):
    assert gap(path(lambda x: bowl(x / scale), ZEROS, 150)[-1] / scale) < 1e-4


def test_stays_at_a_solution_at_the_origin():
    assert np.abs(path(lambda x: DESIGN.T @ (DESIGN @ x), ZEROS + 1, 2000)[300:]).max() < 1e-20


def test_rests_on_zero_gradients_and_then_starts_as_usual():
    calls = iter(range(1000))
    points = path(lambda x: bowl(x) * (next(calls) >= 200), ZEROS, 350)
    assert not points[:201].any()
    assert gap(points[-1]) < 1e-4


def test_follows_a_loss_that_changes_after_convergence():
    calls = iter(range(1000))
    points = path(lambda x: x - SOLUTION * (1 if next(calls) < 100 else -1), ZEROS, 400)
    np.testing.assert_allclose(points[[100, -1]], [SOLUTION, -SOLUTION], atol=1e-5)


@pytest.mark.parametrize(
    "gradient_fn",
    [
        pytest.param(lambda x: np.clip(x - 1000, -1, 1), id="constant slope"),
        pytest.param(lambda x: (x - 1000) * np.exp(-np.sum((x - 1000) ** 2) / 1e6), id="plateau"),
        pytest.param(lambda x: x * (x**2 - 1e6), id="negative curvature"),
        pytest.param(lambda x: (x - 1000) / (1 + np.sum((x - 1000) ** 2)), id="flattens far away"),
    ],
)
def test_crosses_regions_without_positive_curvature(gradient_fn):
    start = np.linspace(1, 1.01, SIZE, dtype=np.float32)
    np.testing.assert_allclose(path(gradient_fn, start, 400)[-1], 1000, rtol=1e-4)


def test_rosenbrock():
    def gradient(p):
        x, y = p[::2], p[1::2]
        return np.stack([400 * x * (x**2 - y) + 2 * (x - 1), 200 * (y - x**2)], axis=1).ravel()

    start = np.tile(np.float32([-1.2, 1]), SIZE // 2)
    np.testing.assert_allclose(path(gradient, start, 100)[-1], 1, atol=1e-3)


def test_stays_finite_on_a_loss_without_a_minimum():
    points = path(np.ones_like, ZEROS, 300)
    assert np.isfinite(points).all()
    assert points[-1, 0] < -1e10


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_takes_back_a_step_that_left_the_domain(bad):
    points = path(lambda x: np.where(x > 0, 1 - 1e-3 / x, bad), ZEROS + 5, 200)
    assert (points <= 0).any()
    np.testing.assert_allclose(points[-1], 1e-3, rtol=1e-3)


def test_waits_out_non_finite_gradients_at_the_start():
    calls = iter(range(1000))
    points = path(lambda x: bowl(x) * (np.nan if next(calls) < 50 else 1), ZEROS, 200)
    assert not points[:51].any()
    assert gap(points[-1]) < 1e-4


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    "slope", [lambda r: r, np.sign, lambda r: r * (r > 0)], ids=["square", "absolute", "often zero"]
)
def test_minibatches_do_not_blow_it_up(slope, batch):
    rng = np.random.default_rng(1)

    def gradient(x):
        rows = rng.integers(len(DESIGN), size=batch)
        return DESIGN[rows].T @ slope(DESIGN[rows] @ x - TARGETS[rows])

    assert np.abs(path(gradient, ZEROS + 1, 2000)).max() < 20


def test_notices_noise_that_looks_like_progress():
    rng = np.random.default_rng(2)
    points = path(lambda x: rng.normal(size=500), np.zeros(500, np.float32), 2000)
    lengths = np.linalg.norm(np.diff(points, axis=0), axis=1)
    assert lengths[-100:].max() < 1e-3 * lengths[:30].max()


def test_mixed_tree_keeps_each_leafs_precision(x64):
    goal = {"wide": np.array([1 / 3, -2 / 7]), "complex": np.array([1 / 3 + 2j / 7])}
    params = jax.tree.map(jnp.zeros_like, goal) | {
        "narrow": jnp.zeros((), jnp.float32),
        "frozen": jnp.ones(2, jnp.float32),
        "empty": jnp.zeros((0, 2), jnp.float32),
        "integer": jnp.array([2**31 - 1], jnp.int32),
    }
    first = state = OPTIMIZER.init(params)
    for _ in range(60):
        gradients = {k: w * (params[k] - goal[k]) for k, w in (("wide", 1), ("complex", 30))}
        gradients |= {"narrow": params["narrow"] - 0.5, "empty": params["empty"]}
        updates, state = OPTIMIZER.update(gradients | {"frozen": None, "integer": None}, state, x=1)
        assert all(updates[k].dtype == params[k].dtype for k in params)
        params = optax.apply_updates(params, updates)
    for key, value in (goal | {"narrow": 0.5, "frozen": 1, "integer": 2**31 - 1}).items():
        np.testing.assert_allclose(params[key], value, rtol=0, atol=1e-12)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)


def test_state_is_four_buffers_and_a_few_numbers():
    state = OPTIMIZER.init(jnp.zeros(10_000))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 40_000 + 50


def test_empty_tree_and_saturating_count():
    state = OPTIMIZER.init({})._replace(count=jnp.int32(2**31 - 1))
    updates, state = OPTIMIZER.update({}, state)
    assert (updates, state.count) == ({}, 2**31 - 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_refuses_16_bit_params(dtype):
    with pytest.raises(TypeError, match=r"leaf 'w'.*float32"):
        OPTIMIZER.init({"w": jnp.zeros(2, dtype)})


def test_refuses_a_gradient_of_the_wrong_shape():
    with pytest.raises(ValueError, match="shape"):
        OPTIMIZER.update(jnp.ones(1), OPTIMIZER.init(jnp.ones(3)))


def test_derivative_through_it_is_right_early_and_long_after_convergence(x64):
    def solve(stiffness, steps):
        def step(carry, i):
            x, state = carry
            new = advance(x, state, jnp.stack([1.0, 3.0, stiffness]) * (x - 1) + x**3)
            return jax.tree.map(functools.partial(jnp.where, i < steps), new, carry), None

        x = jnp.zeros(3)
        return jax.lax.scan(step, (x, OPTIMIZER.init(x)), jnp.arange(500))[0][0].sum()

    run = jax.jit(jax.vmap(jax.value_and_grad(solve)))
    values, slopes = run(jnp.array([9 - 1e-6, 9 + 1e-6, 9, 9]), jnp.array([4, 4, 4, 500]))
    np.testing.assert_allclose(slopes[2], (values[1] - values[0]) / 2e-6, rtol=1e-4)
    root = np.roots([1, 0, 9, -9]).real.max()  # Of 9(x − 1) + x³, differentiated implicitly below.
    np.testing.assert_allclose(slopes[3], (1 - root) / (9 + 3 * root**2), rtol=1e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_params_follow_the_same_path(axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(axis_type,))
    shard = functools.partial(jax.device_put, device=NamedSharding(mesh, P("x")))
    x = shard(ZEROS)
    state = OPTIMIZER.init(x)
    text = advance.lower(x, state, x).compile().as_text()
    assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))
    reduced = [
        line.split(" all-reduce(")[0] for line in text.splitlines() if " all-reduce(" in line
    ]
    assert reduced and all(result.count("[") == result.count("[]") for result in reduced)
    for _ in range(5):
        x, state = advance(x, state, shard(bowl(np.asarray(x)).astype(np.float32)))
    assert all(leaf.sharding.is_equivalent_to(x.sharding, 1) for leaf in state.basis)
    np.testing.assert_allclose(x, path(bowl, ZEROS, 5)[-1], atol=1e-3)


@pytest.mark.parametrize("width", [0.02, 0.05, 0.2])
def test_it_stays_in_a_narrow_well(width):
    z = jnp.linspace(-1, 1, 200)

    def loss(p):
        peak = p[0] * jnp.exp(-((z - p[1]) ** 2) / 2 / p[2] ** 2)
        return jnp.mean((peak - jnp.exp(-(z**2) / 2 / width**2)) ** 2)

    start = jnp.array([0.8, 0.6 * width, 1.2 * width])
    final = scan(om.self_tuning(), start, lambda p, t: jax.grad(loss)(p), 100)[0]
    assert loss(final) < 1e-6 * loss(start)
