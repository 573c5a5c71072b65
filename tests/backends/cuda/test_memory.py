"""A job that fits the card must run, whatever was allocated and freed before it."""

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.runtime import tuning
from cupresso.backends.ir.expr import Constant
from cupresso.backends.ir.ops import Map
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.backends.plan import Workspace
from cupresso.errors import CupressoError

from support.gpu import emulated_cupy

MIB = 2**20


@pytest.fixture
def card():
    """A back end, and its emulated machine of 10 MiB."""
    with emulated_cupy(checked=False) as cupy:
        cupy._machine.capacity = 10 * MIB
        return CudaBackend(), cupy._machine


def tuned(backend, rows):
    """The product of a matrix of 1 KiB a row with a small one, before and after tuning."""
    ops = Program()
    ops.matmul(Tensor.dense((rows, 256)), Tensor.dense((256, 2)))
    (product,) = backend.lower(ops.operations[0])
    return product, tuning.with_best_tile(product, backend)


@pytest.fixture
def tunes_everything(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    for name, value in (("_MIN_FLOPS", 0), ("_LONGEST", 0)):
        monkeypatch.setattr(tuning, name, value)


def test_a_workspace_can_grow_to_nearly_all_of_the_card(card):
    backend, machine = card
    workspace, weights = Workspace(backend), []
    for size in (3, 4, 9):
        workspace.reserve(size * MIB)
        weights.append(backend.allocate(2048))
    assert machine.reserved < 9.2 * MIB


def test_the_operands_of_a_trial_go_back_to_the_driver(card, tunes_everything):
    backend, _ = card
    tuned(backend, rows=2048)
    weights = backend.allocate(MIB // 2)
    assert backend.allocate(9 * MIB).size + weights.size == 9.5 * MIB


def test_a_trial_that_does_not_fit_is_left_for_another_day(card, tunes_everything, tmp_path):
    product, result = tuned(card[0], rows=11 * 1024)
    assert result.tile == tuning.with_likely_tile(product).tile
    assert not [*tmp_path.glob("tile_*")]


def test_kernels_and_graphs_get_the_memory_that_arrays_have_freed(card):
    backend, machine = card
    target = Tensor.dense((3,), persistent=True)
    backend.memory(target.buffer)
    filler = backend.allocate(machine.free - 4096)
    fill = [Map((target,), (Constant(2.0),))]
    with pytest.raises(CupressoError, match="out of memory: kernels and their graph need more"):
        backend.prepare(fill)
    del filler
    backend.prepare(fill)()
    np.testing.assert_array_equal(backend.read(target), 2)
