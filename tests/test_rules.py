"""Small inputs with their right values."""

import dataclasses
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optax_momentum as om
from tests.helpers import normal, run, scan, stepper, table

DROP = table(0.1, 0.1, 0.01)
CASES = {
    "sum": (lambda: om.momentum(DROP), 1.0, [0.9, 0.71, 0.6829]),
    "velocity": (lambda: om.momentum(DROP, form="velocity"), 1.0, [0.9, 0.71, 0.529]),
    "keras": (lambda: om.keras_sgd(DROP, 0.9), 1.0, [0.9, 0.71, 0.529]),
    "ema": (lambda: om.momentum(0.1, form="ema"), 1.0, [0.99, 0.971, 0.9439]),
    "nesterov": (lambda: om.momentum(0.1, 0.9, True), 1.0, [0.81, 0.539, 0.1951]),
    "no momentum": (lambda: om.momentum(0.1, 0), 1.0, [0.9, 0.8, 0.7]),
    "no rate": (lambda: om.momentum(0), 1.0, [1, 1, 1]),
    "coupled": (lambda: om.momentum(0.1, weight_decay=0.1), 0.0, [0.99, 0.9711, 0.944379]),
    "decoupled": (
        lambda: om.momentum(0.1, weight_decay=0.1, decoupled=True),
        0.0,
        [0.99, 0.9801, 0.970299],
    ),
    "dampening": (lambda: om.torch_sgd(0.1, 0.9, 0.5), 1.0, [0.9, 0.76, 0.584]),
    "maximize": (
        lambda: om.torch_sgd(0.1, 0.9, weight_decay=0.1, maximize=True),
        1.0,
        [1.09, 1.2601, 1.500589],
    ),
    "link": (
        lambda: optax.chain(om.scale_by_momentum(), optax.scale(-0.1)),
        1.0,
        [0.9, 0.71, 0.439],
    ),
}


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_three_steps(self):
        for name, (make, gradient, expected) in CASES.items():
            tx, weight = make(), jnp.float32(1)
            state, step = self.variant(tx.init)(weight), self.variant(stepper(tx))
            for value in expected:
                weight, state = step(weight, state, jnp.float32(gradient))
                assert_allclose(weight, value, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("absent", [None, {"w": None}, {"w": np.zeros((), jax.dtypes.float0)}])
def test_an_absent_gradient_rests_the_leaf(absent):
    one = {"layer": {"w": 1.0}}
    path, _ = run(om.momentum(0.1), one, [one, {"layer": absent}, one])
    assert_allclose([p["layer"]["w"] for p in path], [0.9, 0.9, 0.71], rtol=1e-6)


def test_an_absent_gradient_is_not_decayed_and_not_counted_in_debiasing():
    tx = om.momentum(0.1, form="ema", debias=True)
    path, _ = run(tx, [1.0, 1.0], [[1.0, None], [1.0, 1.0], [1.0, None], [1.0, 1.0]])
    assert_allclose(path, [[0.9, 1], [0.8, 0.9], [0.7, 0.9], [0.6, 0.8]], rtol=1e-6)
    assert run(om.momentum(0.1, weight_decay=0.5), 1.0, [None])[0] == [1.0]


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("beta", [lambda t: jnp.where(t < 100, 0.9, 0.999), 0.999999, 0.0])
def test_debiasing_is_exact(beta, nesterov):
    tx = om.momentum(0.1, beta, nesterov, form="ema", debias=True)

    def step(state, _):
        return tx.update(jnp.float32(0.37), state)[::-1]

    assert_allclose(jax.lax.scan(step, tx.init(1.0), length=300)[1], -0.037, rtol=1e-5)


@pytest.mark.parametrize("gradient", [None, np.zeros((), jax.dtypes.float0), jnp.int32(3)])
@pytest.mark.parametrize("storage", [None, "int8"])
def test_integer_leaves_come_through_exactly(gradient, storage):
    params = {"n": jnp.int32(16777217), "on": jnp.array(True), "w": jnp.float32(1)}
    tx = om.momentum(0.1, accumulator_dtype=storage, weight_decay=0.1, restart=True)
    (*_, last), _ = run(tx, params, [{"n": gradient, "on": None, "w": 1.0}] * 3)
    chex.assert_trees_all_equal_dtypes(last, params)
    assert last["n"] == 16777217 and last["on"] and last["w"] < 1


def test_the_count_saturates():
    tx, most = om.momentum(0.1), np.iinfo(np.int32).max
    state = tx.init(1.0)._replace(count=jnp.int32(most - 1))
    assert run(tx, 1.0, [1.0] * 3, state)[1].count == most


@pytest.mark.parametrize("spell", [float, np.float32, np.float64, np.array, jnp.float32])
def test_every_spelling_of_a_number_gives_the_same_result(spell):
    tx = om.momentum(spell(0.125), spell(0.5), np.True_, weight_decay=spell(0.25))
    assert run(tx, spell(1.0), [spell(1.0)])[0] == [1 - 0.125 * 1.5 * 1.25]


@pytest.mark.parametrize("spell", [int, np.int64, jnp.int32, lambda n: lambda count: n])
def test_integers_serve_as_numbers(spell):
    assert run(om.momentum(spell(1), spell(0)), 5.0, [2])[0] == [3.0]


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.bfloat16, jnp.dtype("bfloat16")])
def test_every_spelling_of_a_dtype(dtype):
    for make in (om.momentum, optax.inject_hyperparams(om.momentum)):
        assert (
            optax.tree.get(make(0.1, 0.9, False, dtype).init(1.0), "velocity").dtype == "bfloat16"
        )


@pytest.mark.parametrize(
    "mask",
    [
        {"a": {"w": True, "b": False}, "c": {"w": False}},
        {"a": {"w": np.True_, "b": jnp.array(False)}, "c": False},
        lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        lambda params: jax.tree.map(lambda p: jnp.array(p.ndim > 1), params),
    ],
)
def test_masks(mask):
    params = {"a": {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}, "c": {"w": jnp.ones(1)}}
    tx = om.momentum(0.1, weight_decay=0.5, weight_decay_mask=mask)
    for wrapped in (tx, optax.masked(tx, {"a": True, "c": False})):
        (after,), _ = run(wrapped, params, [optax.tree.zeros_like(params)])
        assert_allclose([x.item() for x in jax.tree.leaves(after)], [1, 0.95, 1])


def test_wide_and_complex_leaves_keep_their_precision(x64):
    params = [jnp.float64(1), jnp.float32(1), jnp.complex128(1j), jnp.complex64(1j)]
    (*_, last), state = run(om.momentum(table(0.1), form="ema", debias=True), params, [params] * 3)
    chex.assert_trees_all_equal_dtypes(params, last, state.velocity)
    assert_allclose([last[0], last[2]], [0.7, 0.7j], rtol=1e-15)


def test_a_wider_accumulator_can_be_asked_for(x64):
    params = [jnp.float32(1), jnp.complex64(1)]
    state = om.momentum(0.1, accumulator_dtype="complex128").init(params)
    assert [v.dtype for v in state.velocity] == [jnp.float64, jnp.complex128]


def test_a_real_gradient_moves_a_complex_leaf():
    tx = om.momentum(0.5, weight_decay=1.0)
    assert run(tx, jnp.complex64(2j), [jnp.float32(1)])[0] == [-0.5 + 1j]


def test_restart_clears_the_velocity_and_not_the_schedule():
    tx = om.momentum(table(1, 1, 1, 0.25), 0.5, restart=True)
    path, state = run(tx, 0.0, [4.0, -1.0, -1.0, -1.0])
    assert_array_equal(path, [-4, -4, -3, -2.625])
    assert state.count == 4


def test_restart_judges_the_new_velocity_over_the_whole_tree():
    tx = om.momentum(1.0, 0.5, restart=True)
    assert run(tx, 0.0, [1.0, -1.0])[1].velocity == -0.5
    assert run(tx, [0.0, 0.0], [[4.0, 1.0], [-1.0, 1.0]])[1].velocity == [1.0, 1.5]


def test_restart_coasts_on_a_zero_gradient_and_counts_coupled_decay():
    assert run(om.momentum(1.0, 0.5, restart=True), 0.0, [4.0, 0.0])[1].velocity == 2
    # The second gradient is 3 - 4 with its decay, against a new velocity of 1.
    tx = om.momentum(1.0, 0.5, weight_decay=1.0, restart=True)
    assert run(tx, 0.0, [4.0, 3.0])[1].velocity == 0


def test_restart_begins_debiasing_again():
    tx = om.momentum(1.0, 0.5, form="ema", debias=True, restart=True)
    assert run(tx, 0.0, [8.0, -1.0, 3.0])[0] == [-8, -8, -11]


def test_restart_nearly_matches_the_best_beta():
    curvatures = jnp.geomspace(1e-3, 1.0, 100)

    def steps(beta, restart):
        tx = om.momentum(1.0, beta, nesterov=True, restart=restart)
        loss = scan(
            tx,
            normal(0, 100),
            lambda x, t: curvatures * x,
            3000,
            record=lambda x, state: jnp.sum(curvatures * x**2),
        )[2]
        return 3000 - jnp.argmax(loss[::-1] > 1e-10 * loss[0])

    best = jax.vmap(lambda beta: steps(beta, False))(jnp.linspace(0.85, 0.99, 57)).min()
    assert int(steps(0.999, True)) <= 1.25 * int(best)
    assert steps(0.999, False) > 5 * best


def test_a_new_optimizer_with_the_same_settings_is_not_compiled_again():
    weight = jnp.ones(2)
    make = lambda rate: om.momentum(rate, weight_decay=0.1, weight_decay_mask=lambda p: True)  # noqa: E731
    state, first, second = make(0.1).init(weight), make(jnp.float32(0.1)), make(jnp.float32(0.2))
    expected = 2 * first.update(weight, state, weight)[0]
    with jax.no_tracing():
        updates, _ = second.update(weight, state, weight)
    assert_allclose(updates, expected)


def test_a_new_optimizer_reads_its_functions_afresh():
    @dataclasses.dataclass
    class Setting:  # Unhashable too.
        value: float

        def __call__(self, _):
            return self.value

    rate, mask, beta = Setting(0.5), Setting(True), Setting(0.5)
    for values, expected in [((0.5, True, 0.5), 0.0), ((0.25, False, 0.75), 0.75)]:
        rate.value, mask.value, beta.value = values
        tx = om.momentum(
            rate, beta, form="ema", debias=True, weight_decay=1, weight_decay_mask=mask
        )
        state = om.set_velocity(tx.init(1.0), (1 + mask.value) * (1 - beta.value**2), count=2)
        assert_allclose(run(tx, 1.0, [1.0], state)[0], expected, atol=1e-6)


def test_with_jit_disabled_and_nans_trapped():
    with jax.disable_jit(), jax.debug_nans():
        tx = om.momentum(table(0.5), 0.5, False, "bfloat16", weight_decay=1.0)
        assert run(tx, 1.0, [1.0])[0] == [0.0]


def test_importing_starts_no_backend_and_loads_no_extra():
    code = """
import sys, jax, optax_momentum as om
om.momentum(0.1, weight_decay=1e-4), om.aggmo(0.1), om.torch_sgd(*om.one_cycle(1, 10))
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert len(jax.devices("cpu")) == 3
assert not {"torch", "keras", "matplotlib", "flax", "chex"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
