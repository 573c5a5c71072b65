import numpy as np
import pytest

from cupresso.backends.ir.program import Program
from cupresso.backends.lowering import PlanOptions
from cupresso.backends.plan import Plan, Workspace

from support.backends import backend_named
from support.programs import variable


@pytest.fixture(params=["reference", "cpu", "cuda"])
def backend(request):
    return backend_named(request.param)


def counting(workspace, size):
    """A plan that adds 1 to a persistent tensor, and keeps the value from before."""
    ops, count = Program(), variable(workspace.backend, np.zeros(size))
    before = ops.keep(ops.copy(count))
    ops.assign(count, count + 1)
    return Plan(ops, workspace), before


def test_a_plan_goes_on_after_a_larger_one_has_replaced_its_memory(backend):
    workspace = Workspace(backend)
    (small, small_result), (large, large_result) = counting(workspace, 64), counting(workspace, 640)
    small.run()
    large.run()
    memory = workspace.memory
    for turn in (1, 2):
        for plan, result in [(small, small_result), (large, large_result)]:
            plan.run()
            assert (backend.read(result) == turn).all()
    assert workspace.memory is memory


def test_a_host_step_sees_what_came_before_it_at_every_run(backend):
    ops, x, seen = Program(), variable(backend, np.zeros(64)), []
    (tripled,) = ops.host(lambda array: [seen.append(array[0]) or 3 * array], [x + 1], [(64,)])
    ops.assign(x, tripled + 1)
    plan = Plan(ops, Workspace(backend))
    for _ in range(3):
        plan.run()
    assert seen == [1, 5, 17]


@pytest.mark.parametrize(("split", "labels"), [(False, [""]), (True, ["first", "second"])])
def test_marks_cut_segments_only_on_request(split, labels):
    backend, ops = backend_named("reference"), Program()
    x = variable(backend, np.zeros(2))
    for label in ("first", "second"):
        ops.mark(label)
        ops.assign(x, x + 1)
    assert [
        segment.label for segment in Plan(ops, Workspace(backend), PlanOptions(split)).segments()
    ] == labels
