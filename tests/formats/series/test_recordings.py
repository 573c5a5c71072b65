"""Tables with a step in each row: their columns, times, windows and groups."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cupresso.errors import CupressoError
from cupresso.search import read_series

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(autouse=True)
def only_warnings(caplog):
    caplog.set_level("WARNING", "cupresso")


def read(text, **keywords):
    Path("a.csv").write_bytes(text.encode())
    return read_series("a.csv", **keywords)


def first_channels(data):
    return [series[:, 0].tolist() for series in data.X.each()]


def recording(rows=40, subjects=2, **changes):
    """The channel `row` counts the rows, and each subject sits and then walks."""
    steps = np.tile(np.arange(rows), subjects)
    columns = {
        "Time (s)": steps / 50,
        "subject": np.repeat([f"{n:03}" for n in range(subjects)], rows),
        "count": np.arange(rows * subjects),
        "ay": np.cos(np.arange(rows * subjects)).round(3),
        "activity": np.where(steps < rows // 2, "sit", "walk"),
    }
    return pd.DataFrame(columns | changes)


def test_windows_lie_within_one_subject_and_one_class():
    data = read(recording().to_csv(index=False), window=8, stride=6)
    starts = [first + offset for first in (0, 20, 40, 60) for offset in (0, 6, 12)]
    assert first_channels(data) == [list(range(start, start + 8)) for start in starts]
    assert data.y.tolist() == (["sit"] * 3 + ["walk"] * 3) * 2
    assert data.groups.tolist() == data.ids["subject"].tolist() == ["000"] * 6 + ["001"] * 6
    assert (data.start[1], data.end[1]) == (0.12, 0.26)
    assert {'Channels: "count", "ay"', 'Label: "activity"', 'Time: "Time (s)"'} < set(data.notes)


def test_a_data_frame_and_a_workbook_are_read_like_text():
    frame = recording(**{"Time (s)": pd.date_range("2024-03-01", periods=80, freq="s")})
    expected = read(frame.to_csv(index=False), window=5)
    with pd.ExcelWriter("a.xlsx") as workbook:
        pd.DataFrame({"About": ["A trial"]}).to_excel(workbook, sheet_name="Cover")
        frame.to_excel(workbook, sheet_name="Data", startrow=2, startcol=1)
    for source in (frame, frame.set_index("Time (s)"), "a.xlsx"):
        data = read_series(source, window=5)
        np.testing.assert_array_equal(data.X, expected.X)
        np.testing.assert_equal((data.y, data.groups), (expected.y, expected.groups))
        assert data.end[0] == "2024-03-01 00:00:04"


@pytest.mark.parametrize(
    "frame",
    [
        recording(),
        recording(id=range(80)),
        recording().rename(columns={"subject": "id"}),
        recording().rename(columns={"Time (s)": "Uhr"}),
        recording(60).drop(columns=["Time (s)", "subject", "count"]).assign(az=0.5),
    ],
    ids=["time", "row numbers", "ids", "unknown time", "no time"],
)
def test_a_recording_is_never_read_as_a_series_in_each_row(frame):
    with pytest.raises(CupressoError, match="continuous recording, give --window"):
        read(frame.to_csv(index=False))
    assert read(frame.to_csv(index=False), window=10).X.values.shape[1] == 10


def test_a_recording_with_no_header_has_its_columns_named_by_number():
    text = recording().to_csv(index=False, header=False)
    with pytest.raises(CupressoError, match='"1" rises from row to row'):
        read(text)
    data = read(text, window=20, time_column="1", group="2", label_column="last")
    assert (data.X.values.shape, data.y.tolist()) == ((4, 20, 2), ["sit", "walk"] * 2)


def test_rows_that_look_like_steps_can_be_declared_series():
    data = read("date,jan,feb,label\n2023,1,2,a\n2024,3,4,b\n", series_in_rows=True)
    assert first_channels(data) == [[1, 2], [3, 4]]
    assert data.ids["date"].tolist() == ["2023", "2024"]


def test_times_and_ids_are_no_channels_unless_chosen():
    frame = recording(window=np.arange(80) // 10, device_id=7, notes="fine")
    data = read(frame.to_csv(), ignore="NOTES")
    assert (data.X.values.shape, data.X.source.columns) == ((8, 10, 2), ("count", "ay"))
    assert 'Columns left out: "device_id", "notes"' in data.notes
    chosen = read(frame.to_csv(), channels=["ay", "device_id"]).X.values
    np.testing.assert_allclose(chosen.reshape(80, 2), frame[["ay", "device_id"]], 1e-6)


def test_a_duration_is_a_channel_and_not_the_time():
    data = read("id,date,time in bed\n1,2024-03-02,6\n1,2024-03-01,8\n")
    assert first_channels(data) == [[8, 6]]


def test_ids_may_start_again_for_each_subject():
    data = read("subject,id,v,label\na,1,0,x\na,1,1,x\nb,1,2,x\nb,1,3,x\n")
    assert first_channels(data) == [[0, 1], [2, 3]]


def test_a_channel_that_behaves_like_an_id_draws_a_warning(caplog):
    read(recording(100, age=np.repeat([30, 40], 100)).to_csv(), window=10)
    assert '"age" hardly changes' in caplog.text
    assert '"ay"' not in caplog.text


def spelled(pattern, start=datetime(2024, 3, 12, 11), step=timedelta(hours=7)):
    return [(start + n * step).strftime(pattern) for n in range(4)]


STAMPS = {
    "fractions left out": [f"2024-03-01T10:00:{s}Z" for s in ("00", "00.5", "01", "01.5")],
    "end of summer time": [
        f"2024-10-27 {s}" for s in ("02:00+02:00", "02:30+02:00", "02:00+01:00", "02:30+01:00")
    ],
    "short hours": [f"2024-03-01 {hour}:00" for hour in (8, 9, 10, 11)],
    "day first": spelled("%d/%m/%Y %H:%M"),
    "month first": spelled("%m/%d/%y %I:%M:%S %p"),
    "dots": spelled("%d.%m.%Y", datetime(2024, 2, 1), timedelta(days=20)),
    "month names": spelled("%d %b %Y", step=timedelta(days=30)),
    "within one day": spelled("%d/%m/%Y %H:%M:%S,%f", step=timedelta(seconds=0.25)),
    "times of day": ["9:59:59", "9:59:59.5", "10:00:00", "10:00:00.5"],
    "nanoseconds": [str(1709287200 * 10**9 + n * 10**7) for n in range(4)],
}


def stamped(stamps, order=(0, 1, 2, 3)):
    return "id;time;v\n" + "".join(f"1;{stamps[n]};{n}\n" for n in order)


@pytest.mark.parametrize("name", STAMPS)
def test_rows_are_sorted_by_their_parsed_times(name, caplog):
    assert first_channels(read(stamped(STAMPS[name], (2, 0, 3, 1)))) == [[0, 1, 2, 3]]
    assert not caplog.messages


def test_a_recording_may_pass_midnight(caplog):
    clocks = ["23:59:58", "23:59:59", "00:00:00", "00:00:01"]
    dates = ["01/02/2024"] * 2 + ["02/02/2024"] * 2
    both = pd.DataFrame({"Date": dates, "Time": clocks, "v": range(4)})
    for text in stamped(clocks), both.to_csv():
        assert first_channels(read(text, window=4)) == [[0, 1, 2, 3]]
    assert not caplog.messages


def test_dates_that_sort_in_two_ways_need_a_flag():
    text = stamped(["01/02/2024", "02/01/2024", "03/01/2024", "01/03/2024"])
    with pytest.raises(CupressoError, match=r':2: "01/02/2024" .* --time_format=dayfirst'):
        read(text)
    assert first_channels(read(text, time_format="dayfirst")) == [[1, 2, 0, 3]]
    for time_format in "monthfirst", "%m/%d/%Y":
        assert first_channels(read(text, time_format=time_format)) == [[0, 3, 1, 2]]


def test_stamps_that_cannot_be_parsed_keep_the_order_of_the_file(caplog):
    assert first_channels(read(stamped(["dusk", "dawn", "noon", "eve"]))) == [[0, 1, 2, 3]]
    assert ':2: "dusk" is not a time' in caplog.text


def test_a_gap_draws_a_warning_and_no_window_spans_it(caplog):
    text = stamped([0, 1, 2, 5, 6], range(5))
    assert first_channels(read(text)) == [[0, 1, 2, 3, 4]]
    assert "1 gap(s) in time are closed. The first is at line 5." in caplog.text
    assert first_channels(read(text, window=2, max_gap=1)) == [[0, 1], [3, 4]]
    assert first_channels(read(text, window=2, max_gap=2)) == [[0, 1], [2, 3]]


def test_a_clock_that_starts_again_does_not_mix_two_recordings():
    data = read(recording(subject="a").to_csv(), window=20)
    assert np.ravel(first_channels(data)).tolist() == list(range(80))


def test_missing_values_are_an_error_dropped_or_interpolated():
    text = "id,v,label\n1,0,a\n1,,a\n1,n/a,a\n1,6,a\n2,7,b\n2,8,b\n"
    with pytest.raises(CupressoError, match=r":3: a value is missing.* --missing"):
        read(text)
    assert first_channels(read(text, missing="interpolate")) == [[0, 2, 4, 6], [7, 8]]
    for data in read(text, missing="drop"), read(text, window=2):
        assert (first_channels(data), data.y.tolist()) == ([[7, 8]], ["b"])


def test_rows_with_no_label_are_in_no_window():
    data = read("v,label\n0,a\n1,\n2,a\n3,a\n4,?\n5,b\n6,b\n", window=2)
    assert first_channels(data) == [[2, 3], [5, 6]]


def test_the_target_of_a_window_is_the_mean_of_its_rows():
    data = read("v,target\n0,0.5\n1,1.5\n2,4\n3,5\n", window=2)
    assert data.y.tolist() == [1, 4.5]


def test_recordings_are_the_groups_if_there_are_no_subjects():
    data = read(recording(subjects=3).rename(columns={"subject": "session"}).to_csv(), window=10)
    assert data.groups.tolist() == np.repeat(range(3), 4).tolist()


@pytest.mark.parametrize("stride", [1, 3, 10, 13])
@pytest.mark.parametrize("has_one_class_each", [False, True])
def test_too_few_recordings_are_cut_into_blocks_that_share_no_row(stride, has_one_class_each):
    frame = recording(800, 1)
    if has_one_class_each:
        frame["subject"] = frame["activity"]
    data = read_series(frame, window=10, stride=stride)
    owners = {}
    for rows, group in zip(first_channels(data), data.groups, strict=True):
        assert {owners.setdefault(row, group) for row in rows} == {group}
    assert [len(set(data.groups[data.y == label])) for label in ("sit", "walk")] == [8, 8]
    assert len(owners) > 600
    assert any("contiguous blocks" in note for note in data.notes)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"window": 30}, "no window of 30 steps fits"),
        ({"window": 0}, "--window is 0"),
        ({"stride": 2}, "needs --window"),
        ({"window": 2, "channels": "cuont"}, 'no header names a column "cuont".* mean "count"'),
        ({"window": 2, "channels": "ay", "ignore": "ay"}, "has a role already"),
        ({"window": 2, "ignore": "count,ay"}, "left for the values"),
        ({"window": 2, "group": "site"}, "--group needs two values"),
        ({"window": 2, "missing": "zero"}, "must be drop or interpolate"),
        ({"window": 2, "time_format": "%Y-%m"}, ':2: "0.0" is not a time'),
        ({"window": 2, "encoding": "rot13"}, "--encoding is"),
        ({"windw": 2}, 'Did you mean "window"'),
    ],
)
def test_a_wrong_option_is_named(keywords, message):
    frame = recording(site=1) if "group" in keywords else recording()
    with pytest.raises(CupressoError, match=message):
        read(frame.to_csv(index=False), **keywords)


def test_an_id_is_needed_in_every_row():
    with pytest.raises(CupressoError, match=':4: "id" is empty'):
        read("id,v\n1,0\n1,1\n,2\n")
