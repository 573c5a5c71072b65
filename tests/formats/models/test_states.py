import h5py
import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models.blobs import StoredBlob
from cupresso.formats.models.states import StoredState, read_state, write_state
from cupresso.formats.models.weights import StoredLayer, read_weights, write_weights
from cupresso.protos import caffe_pb2 as pb

from support.peers import run_real_caffe

both_formats = pytest.mark.parametrize("hdf5", [False, True], ids=["binary", "hdf5"])

RESUME = pb.ResumeState(seed=7, losses=[0.5], nets=[{"sources": [{"key": b"\0\xff"}]}])
# More than ten, because HDF5 lists "10" before "2".
HISTORY = [StoredBlob(np.full((2, 1), index, np.float32)) for index in range(12)]
STATE = StoredState(40, "runs/größe.caffemodel", 3, HISTORY, RESUME)


@both_formats
@pytest.mark.parametrize("resume", [RESUME, None], ids=["ours", "plain"])
def test_state_comes_back_whatever_its_file_is_called(tmp_path, hdf5, resume):
    write_state(tmp_path / "s", StoredState(40, STATE.learned_net, 3, HISTORY, resume), hdf5)
    state = read_state(tmp_path / "s")
    assert (state.iteration, state.learned_net, state.current_step) == (40, STATE.learned_net, 3)
    assert [blob.data.tolist() for blob in state.history] == [[[n], [n]] for n in range(12)]
    assert state.resume == resume


def test_hdf5_state_has_the_types_that_caffe_insists_on(tmp_path):
    write_state(tmp_path / "s", STATE, hdf5=True)
    with h5py.File(tmp_path / "s") as file:
        for name in ("iter", "current_step"):
            assert (file[name].shape, file[name].dtype) == ((1,), "<i4")
        string = file["learned_net"].id.get_type()
        assert string.get_size() == len(STATE.learned_net.encode()) + 1
        assert string.get_strpad() == h5py.h5t.STR_NULLTERM
        assert set(file["history"]) == {str(index) for index in range(12)}


def test_hdf5_state_written_by_hand_is_read(tmp_path):
    with h5py.File(tmp_path / "s", "w") as file:
        file["iter"], file["current_step"], file["learned_net"] = 5, 0, "w.h5"
        file.create_dataset("history/0", data=np.ones(3), compression="gzip")
    state = read_state(tmp_path / "s")
    assert (state.iteration, state.learned_net) == (5, "w.h5")
    np.testing.assert_array_equal(state.history[0].data, np.ones(3, np.float32), strict=True)


@both_formats
def test_wrong_and_damaged_states_are_named(tmp_path, hdf5):
    path = tmp_path / "s"
    write_weights(path, "net", [StoredLayer("a", {0: HISTORY[0]})], hdf5)
    with pytest.raises(CupressoError, match="it holds weights"):
        read_state(path)
    write_state(path, STATE, hdf5)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(CupressoError, match="truncated"):
        read_state(path)
    path.write_bytes(b"")
    with pytest.raises(CupressoError, match="empty"):
        read_state(path)


def test_a_binary_state_cut_at_any_byte_is_refused(tmp_path):
    path = tmp_path / "s"
    write_state(path, StoredState(1, "w", 3, HISTORY[:2], RESUME), hdf5=False)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CupressoError):
            read_state(path)


@pytest.mark.caffe
@both_formats
def test_real_caffe_resumes_our_snapshot_and_we_read_its_next(tmp_path, hdf5):
    (tmp_path / "solver").write_text(f"""
        base_lr: 1 momentum: 0.5 lr_policy: "fixed" max_iter: 6 snapshot_prefix: "real"
        snapshot_format: {"HDF5" if hdf5 else "BINARYPROTO"}
        net_param {{
          layer {{ name: "x" type: "DummyData" top: "x" dummy_data_param {{
            shape {{ dim: 1 dim: 3 }} data_filler {{ value: 1 }} }} }}
          layer {{ name: "fc" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
            inner_product_param {{ num_output: 2 bias_term: false }} }}
        }}""")
    suffix = ".h5" if hdf5 else ""
    weights = np.float32([[1, 2, 3], [4, 5, 6]])
    layers = [
        StoredLayer("fc", {0: StoredBlob(weights)}),
        StoredLayer("fc/other", {0: StoredBlob(-weights)}),
    ]
    write_weights(tmp_path / f"ours.caffemodel{suffix}", "net", layers, hdf5)
    ours = StoredState(5, f"ours.caffemodel{suffix}", 2, [StoredBlob(8 * weights)], RESUME)
    write_state(tmp_path / f"ours.solverstate{suffix}", ours, hdf5)

    arguments = ["--solver=solver", f"--snapshot=ours.solverstate{suffix}"]
    run_real_caffe("caffe", "train", *arguments, cwd=tmp_path)

    state = read_state(tmp_path / f"real_iter_6.solverstate{suffix}")
    assert (state.iteration, state.current_step, state.resume) == (6, 2, None)
    step = 0.5 * 8 * weights + 1  # The loss is the sum of the weights, so each gradient is 1.
    np.testing.assert_array_equal(state.history[0].data, step)
    trained = {layer.name: layer for layer in read_weights(tmp_path / state.learned_net)}
    np.testing.assert_array_equal(trained["fc"].blobs[0].data, weights - step)


@pytest.mark.parametrize("entry", [np.dtype("f4"), h5py.Empty("f4"), np.bytes_(b"1")])
def test_history_that_is_no_array_of_numbers_is_damage(tmp_path, entry):
    write_state(tmp_path / "s", STATE, hdf5=True)
    with h5py.File(tmp_path / "s", "a") as file:
        file["history/12"] = entry
    with pytest.raises(CupressoError, match="damaged"):
        read_state(tmp_path / "s")


def test_a_path_that_windows_cannot_decode_counts_as_damage(tmp_path, monkeypatch):
    content = pb.SolverState(iter=1, learned_net="ab", current_step=0).SerializeToString()
    (tmp_path / "state").write_bytes(content.replace(b"ab", b"\xff\xfe"))
    monkeypatch.setattr("os.fsdecode", lambda name: name.decode("utf-8", "surrogatepass"))
    with pytest.raises(CupressoError, match="damaged"):
        read_state(tmp_path / "state")
