import re
from pathlib import Path

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import assert_close, layer
from support.training import (
    assert_identical,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    small_net,
    weights_of,
    write_noise,
)

MULTIPLIERS = "param { lr_mult: 0.5 decay_mult: 2 } param { lr_mult: 2 decay_mult: 0.25 }"
LINEAR = data_layer() + dense("ip", "data", 3, MULTIPLIERS) + loss_layer("ip")


@pytest.fixture(autouse=True)
def records(folder):
    return write_noise("db")


def loss_and_gradients(records, batch, weights, bias):
    """Of LINEAR on its batch with that number."""
    chosen = (4 * batch + np.arange(4)) % 23
    x, wanted = records[0][chosen].reshape(4, -1) * 0.01, np.eye(3)[records[1][chosen]]
    powers = np.exp(x @ weights.T + bias)
    probabilities = powers / powers.sum(1, keepdims=True)
    errors = (probabilities - wanted) / 4
    return -np.log(probabilities[wanted == 1]).mean(), errors.T @ x, errors.sum(0)


def descend(records, parameters, steps, iter_size=1, clip_gradients=-1, weight_decay=0, **rest):
    """The losses of SGD on LINEAR, with a rate of 0.01 that halves every other step."""
    history, losses = [0, 0], []
    for step in range(steps):
        batches = range(step * iter_size, (step + 1) * iter_size)
        parts = [loss_and_gradients(records, batch, *parameters) for batch in batches]
        loss, *gradients = map(sum, zip(*parts, strict=True))
        losses.append(loss / iter_size)
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
        shrink = clip_gradients / norm if 0 <= clip_gradients < norm else 1
        for n, (lr_mult, decay_mult) in enumerate([(0.5, 2), (2, 0.25)]):
            pull = np.sign(parameters[n]) if rest.get("regularization_type") else parameters[n]
            gradient = gradients[n] * shrink / iter_size + weight_decay * decay_mult * pull
            history[n] = 0.9 * history[n] + 0.01 * 0.5 ** (step // 2) * lr_mult * gradient
            parameters[n] = parameters[n] - history[n]
    return losses


def numbers_after(pattern, logged):
    return [float(found[1]) for line in logged if (found := re.search(pattern + r"(\S+)", line))]


ALL_AT_ONCE = {"iter_size": 3, "clip_gradients": 12, "weight_decay": 0.1, "average_loss": 3}


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        *(
            (backend, settings)
            for backend in ("reference", "cpu")
            for settings in (
                {},
                {"weight_decay": 0.1},
                {"weight_decay": 0.1, "regularization_type": "L1"},
                {"iter_size": 2},
                {"clip_gradients": 1},
                {"clip_gradients": 0, "weight_decay": 0.1},
                ALL_AT_ONCE,
            )
        ),
        pytest.param("cuda", ALL_AT_ONCE, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sgd_follows_its_formula(records, messages, backend, settings):
    schedule = {"base_lr": 0.01, "lr_policy": "step", "gamma": 0.5, "stepsize": 2}
    solver = build_solver(LINEAR, backend, display=1, **schedule, **settings)
    expected = [array.astype(float) for array in weights_of(solver.net).values()]
    losses, window = descend(records, expected, 7, **settings), settings.get("average_loss", 1)
    for _ in range(7):
        solver.step()
    assert_close(weights_of(solver.net), dict(zip(["ip 0", "ip 1"], expected, strict=True)))
    smoothed = [np.mean(losses[: step + 1][-window:]) for step in range(7)]
    assert numbers_after(r"\), loss = ", messages()) == pytest.approx(smoothed, rel=2e-5)


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"lr_policy": "fixed"}, lambda i: 1),
        ({"lr_policy": "step", "gamma": 0.1, "stepsize": 3}, lambda i: 0.1 ** (i // 3)),
        (
            {"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 2, 6]},
            lambda i: 0.5 ** [0, 0, 1, 2, 2, 2, 3, 3][i],
        ),
        ({"lr_policy": "exp", "gamma": 0.9}, lambda i: 0.9**i),
        ({"lr_policy": "inv", "gamma": 0.1, "power": 0.75}, lambda i: (1 + 0.1 * i) ** -0.75),
        ({"lr_policy": "poly", "power": 2}, lambda i: (1 - i / 8) ** 2),
        (
            {"lr_policy": "sigmoid", "gamma": 2, "stepsize": 4},
            lambda i: 1 / (1 + np.exp(8 - 2 * i)),
        ),
    ],
)
def test_each_policy_gives_its_rates(messages, settings, factor):
    # The loss is the bias itself, so each step lowers the bias by the rate.
    net = layer("DummyData", "dummy_data_param { shape { dim: [1, 1] } }", "", "x")
    net += dense("ip", "x", 1, "loss_weight: 1")
    solver = build_solver(net, momentum=0, max_iter=8, display=1, **settings)
    solver.solve()
    rates = [0.05 * factor(iteration) for iteration in range(8)]
    assert numbers_after("lr = ", messages()) == pytest.approx(rates, rel=1e-5)
    assert weights_of(solver.net)["ip 1"] == pytest.approx(-sum(rates))


def test_a_frozen_layer_stays_and_one_that_no_loss_reaches_only_decays():
    net = data_layer() + dense("frozen", "data", 3, "param { lr_mult: 0 }") + dense("aside", "data")
    solver = build_solver(net + loss_layer("frozen"), "cpu", momentum=0, weight_decay=2)
    before = weights_of(solver.net)
    solver.solve()
    after = weights_of(solver.net)
    np.testing.assert_array_equal(after["frozen 0"], before["frozen 0"])
    assert after["frozen 1"].all()
    assert_close(after["aside 0"], before["aside 0"] * 0.9**6)


def test_a_net_with_no_parameters_can_be_solved(messages):
    build_solver(data_layer() + layer("ReLU", "", "data"), "cpu", clip_gradients=1).solve()
    assert messages()[-1] == "Optimization Done."


def test_a_test_net_sees_the_trained_weights_and_reads_on_from_test_to_test(records):
    solver = build_solver(LINEAR, test_iter=2, test_interval=3, base_lr=0.01)
    solver.solve()
    weights = weights_of(solver.net).values()
    expected = np.mean([loss_and_gradients(records, batch, *weights)[0] for batch in (4, 5)])
    assert solver.scores[0].loss == pytest.approx(expected, rel=1e-5)


def test_testing_does_not_disturb_training():
    plain = build_solver(small_net(random=True), "cpu")
    tested = build_solver(None, "cpu", test_iter=[3, 1], test_interval=2, display=1)
    plain.solve()
    tested.solve()
    assert_identical(weights_of(tested.net), weights_of(plain.net))


def test_test_nets_come_inline_then_from_files_then_from_the_net_each_in_its_state():
    Path("test.prototxt").write_text(f'name: "file" {LINEAR}')
    staged = layer("ReLU", 'include { stage: ["own", "extra"] }', "ip", "staged")
    extra = f'test_net: "test.prototxt" test_net_param {{ name: "inline" {LINEAR} }} '
    extra += 'test_state { } test_state { } test_state { stage: "extra" } test_state { }'
    net = f'name: "net" state {{ stage: "own" }} {LINEAR} {staged}'
    solver = build_solver(net, extra=extra, test_iter=[1] * 4, test_interval=1)
    found = [(net.name, len(net.outputs)) for net in solver.test_nets]
    assert found == [("inline", 1), ("file", 1), ("net", 2), ("net", 1)]


def test_sharing_within_a_test_net_does_not_tie_the_train_nets_parameters():
    def chain(settings, *names):
        layers = [dense(name, "ip", 3, settings) for name in names]
        return LINEAR + "".join(layers)

    Path("test.prototxt").write_text(chain('param { name: "w" }', "only", "a", "b"))
    solver = build_solver(
        chain("", "a", "b"), test_net="test.prototxt", test_iter=1, test_interval=1
    )
    trained, tested = weights_of(solver.net), weights_of(solver.test_nets[0])
    assert (trained["a 0"] != trained["b 0"]).all()
    for name, lender in [("only 0", "a 0"), ("a 0", "a 0"), ("b 0", "b 0")]:
        np.testing.assert_array_equal(tested[name], trained[lender])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_bad_label_blocks_every_later_update(backend):
    write_noise("wide", classes=9)
    solver = build_solver(LINEAR.replace('"db"', '"wide"').replace("size: 4", "size: 3"), backend)
    solver.step()
    sound = weights_of(solver.net)
    with pytest.raises(CupressoError, match='layer "loss": label 5 is out of range for 3 classes'):
        solver.solve()
    assert_identical(weights_of(solver.net), sound)
    assert not list(Path().glob("run*"))


def test_a_diverged_run_ends_soon_even_with_no_display():
    solver = build_solver(LINEAR, "cpu", base_lr=1e30, weight_decay=1, max_iter=10**6)
    with pytest.raises(CupressoError, match=r"gradient is NaN or infinite at iteration [12],"):
        solver.solve()
    assert solver.iteration <= 50


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr_policy": None}, "lr_policy is not set"),
        ({"lr_policy": "steps"}, 'Did you mean "step"'),
        ({"lr_policy": "step"}, "needs a stepsize"),
        ({"type": "sgd"}, 'unknown solver type "sgd". Did you mean "SGD"'),
        ({"type": "SGD", "extra": "solver_type: SGD"}, "not both"),
        ({"regularization_type": "l1", "weight_decay": 0.1}, "Use L1 or L2"),
        ({"iter_size": 0}, "iter_size is 0"),
        ({"average_loss": 0}, "average_loss is 0"),
        ({"train_net": "net.prototxt"}, "found (train_)?net and"),
        ({"test_iter": 1}, "needs a test_interval"),
        ({"test_net": "net.prototxt"}, "one test_iter for each test net"),
        ({"test_iter": [1, 1], "extra": "test_state { }"}, "test_state for all 2"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(CupressoError, match=rf"^solver.prototxt(:\d+)?: .*{message}"):
        build_solver(LINEAR, **settings)


def test_the_older_solver_type_is_never_taken_for_sgd():
    assert build_solver(LINEAR, extra="solver_type: SGD").optimiser.rule.name == "SGD"
    try:
        outcome = build_solver(extra="solver_type: NESTEROV").optimiser.rule.name
    except CupressoError as error:
        outcome = str(error)
    assert "Nesterov" in outcome


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"gamma": 0.1}, 'solver.prototxt:8: lr_policy "fixed" ignores gamma.'),
        ({"momentum2": 0.9}, "solver.prototxt:8: SGD ignores momentum2."),
        ({"test_interval": 5}, "solver.prototxt:8: without test_iter, nothing is tested."),
        ({"base_lr": None}, "solver.prototxt: base_lr is not set, so nothing is learnt."),
        (
            {"lr_policy": "exp"},
            'solver.prototxt:3: lr_policy "exp" reads gamma, which is not set and so is 0.',
        ),
    ],
)
def test_settings_that_caffe_passes_over_get_a_warning(messages, settings, warning):
    build_solver(LINEAR, **settings)
    assert warning in messages()
