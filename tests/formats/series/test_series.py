import sys
from pathlib import Path

import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.series import delimited
from cupresso.formats.series.options import ReadOptions, TableOptions, TextOptions, Training
from cupresso.formats.series.series import read_series

from support.peers import external_data

VALUES = [[0.5, -1.25, 3, 7.5], [2.5, 0.125, -4, 1.5], [1.5, 2, 0.001, -0.5]]
CLEAN = "1,0.5,-1.25,3,7.5\n2,2.5,0.125,-4,1.5\n1,1.5,2,1e-3,-0.5\n"
LABEL_LAST = "0.5,-1.25,3,7.5,1\n2.5,0.125,-4,1.5,2\n1.5,2,1e-3,-0.5,1\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
TS = "@classLabel true 1 2\n@data\n0.5,-1.25,3,7.5:1\n2.5,0.125,-4,1.5:2\n1.5,2,1e-3,-0.5:1\n"

pytestmark = pytest.mark.usefixtures("folder")


def read(text, name="series.csv", options=None, **table):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    file = read_series(name, options or ReadOptions(TableOptions(**table)))
    labels = None if file.labels is None else file.labels.tolist()
    return [np.squeeze(each).astype(float).round(6).tolist() for each in file.series], labels


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": "  " + CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": GERMAN,
    "quoted decimal commas": "".join('"' + x.replace(";", '","') + '"\n' for x in GERMAN.split()),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "header": "LABEL,t0,t1,t2,t3\n" + CLEAN,
    "header of numbers": "kind,0,1,2,3\n" + CLEAN,
    "header of wavelengths": "kind,850,852,854,856\n" + CLEAN,
    "pandas' own header": "0,1,2,3,4\n" + CLEAN,
    "pandas' index": ",y,0,1,2,3\n" + "".join(f"{n},{x}\n" for n, x in enumerate(CLEAN.split())),
    "ids": "ID,class,a,b,c,d\n" + "".join(f"s{n},{x}\n" for n, x in enumerate(CLEAN.split())),
    "title": "Export of 3 May, 2024\n\n" + GERMAN,
    "title in a spreadsheet": "Walking trial;;;;\nDate;2024;;;\nClass;a;b;c;d\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "all quoted": "".join('"' + x.replace(",", '"\t"') + '"\n' for x in CLEAN.split()),
    "units under the header": "label,a,b,c,d\n,m,m,m,m\n" + CLEAN,
    "numbered steps out of order": "t10,t9,t8,t7,label\n"
    + "".join(",".join(x.split(",")[::-1]) + "\n" for x in CLEAN.split()),
    "comments": "# A note, on 3 May\n" + CLEAN.replace("\n", "\n# 1,2\n", 1),
    "joined files": "".join(f"\ufefflabel,a,b,c,d\n{x}\n" for x in CLEAN.split()),
    "label last": LABEL_LAST,
    "label last, named": "a,b,c,d,Target\n" + LABEL_LAST,
    "a step in each row": "id,time,value,label\n"
    + "".join(f"s{n},{t},{VALUES[n][t]},{1 + n % 2}\n" for t in (2, 0, 3, 1) for n in range(3)),
    ".ts": TS,
    ".ts in capitals": "\ufeff# A note\r\n" + TS.upper().replace("\n", " \r\n\r\n"),
    ".ts with stamps": "@timeStamps true\n@classLabel true\n@data\n"
    + "".join(
        ",".join(f"(12:0{t},{x})" for t, x in enumerate(row)) + f":{1 + n % 2}\n"
        for n, row in enumerate(VALUES)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form):
    assert read(FORMS[form]) == (VALUES, [1, 2, 1])


@pytest.mark.parametrize("form", FORMS)
def test_the_parser_of_wide_tables_agrees_in_chunks_of_any_size(form, monkeypatch):
    monkeypatch.setattr(delimited, "_WIDE", 2)
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 1)
    assert read(FORMS[form]) == (VALUES, [1, 2, 1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_of_excel(encoding):
    text = "id;temp °C;label\r\n1;1,5;café\r\n1;2,5;café\r\n"
    assert read(text.encode(encoding)) == ([[1.5, 2.5]], ["café"])


def test_another_encoding_can_be_named():
    options = ReadOptions(text=TextOptions(encoding="cp1251"))
    assert read("шип,1,2\n".encode("cp1251"), options=options)[1] == ["шип"]


def test_a_mark_that_may_separate_thousands_needs_the_decimal_mark():
    def values(text, decimal=""):
        return read(text, options=ReadOptions(text=TextOptions(decimal=decimal)))[0]

    for text in 'a,"1,971",850\n', "a\t1,971\t850\n", "a;1.971;850\n", 'a,"1,971",0.5\n':
        with pytest.raises(CupressoError, match="--decimal=point"):
            values(text)
    assert values('a,"1,971",850\n', "point") == values("a;1.971;850\n", "comma") == [[1971, 850]]
    assert values('a,"1,971",850\n', "comma") == [[1.971, 850]]
    assert values("a;1,971;2,004\n") == [[1.971, 2.004]]
    with pytest.raises(CupressoError, match='"1,5" is not a number'):
        values('a,"1,5",850\n', "point")


@pytest.mark.parametrize(
    ("cells", "task", "expected"),
    [
        (["007", "7", "10"], None, ["007", "7", "10"]),
        (["1.1", "1.10"], "classification", ["1.1", "1.10"]),
        (["1.0000000e+00", "2.0", "2"], None, [1, 2, 2]),
        (["1.10", "2.5"], None, [1.1, 2.5]),
        (["007", "1.10"], "regression", [7, 1.1]),
        (["NA", "EU"], None, ["NA", "EU"]),
    ],
)
def test_classes_keep_their_spelling(cells, task, expected):
    text = "label,t0,t1\n" + "".join(f"{cell},1,2\n" for cell in cells)
    assert read(text, options=ReadOptions(task=task))[1] == expected


def test_the_label_may_end_rows_of_any_length():
    assert read("1,2,3,up\n4,5,down\n") == ([[1, 2, 3], [4, 5]], ["up", "down"])


def test_only_tables_need_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert read(TS)[0] == VALUES
    with pytest.raises(CupressoError, match=r'needs pandas.* extra "search"'):
        read(CLEAN)


def test_a_table_beyond_the_limits_is_refused():
    with pytest.raises(CupressoError, match="200,000 columns"):
        read("1," * 200_001)
    with open("huge.csv", "wb") as file:
        file.truncate((1 << 30) + 1)
    with pytest.raises(CupressoError, match="limit of 1 GiB"):
        read_series("huge.csv")


def test_channels_and_unequal_lengths():
    expected = [[[1, 4], [2, 5], [3, 6]], [[7, 9], [8, 0]]], ["up", "down"]
    assert read("@classlabel true up down\n@data\n1,2,3:4,5,6:up\n7,8:9,0:down") == expected
    assert read("id,x,y,label\n0,1,4,up\n0,2,5,up\n0,3,6,up\n1,7,9,down\n1,8,0,down") == expected
    np.savez("a.npz", X=[expected[0][0], [*expected[0][1], [0, 0]]], Y=expected[1], lengths=[3, 2])
    assert read(Path("a.npz").read_bytes()) == expected


@pytest.mark.parametrize("padding", ["", "\t", "\tNaN"])
def test_a_row_may_end_early(padding):
    assert read(f"1\t5\t6\t7.5\n2\t8\t9{padding}\n", "a.TSV") == ([[5, 6, 7.5], [8, 9]], [1, 2])


def test_words_are_one_class_in_any_case_but_letters_are_not():
    labels = ["Walk", "WALK", "Walk", "a", "A"]
    assert read("".join(f"{x},1,2\n" for x in labels))[1] == ["Walk"] * 3 + ["a", "A"]


def test_a_table_to_predict_may_have_labels_or_none():
    bare = "".join(line[2:] + "\n" for line in CLEAN.split())
    options = ReadOptions(training=Training(4, 1), needs_labels=False)
    assert read(bare, options=options) == read(bare, label_column="none") == (VALUES, None)
    assert read(CLEAN, options=options)[0] == VALUES


def test_columns_come_in_the_order_of_training():
    text = "id,b,a,label\n0,1,2,up\n0,3,4,up\n"
    assert read(text, options=ReadOptions(training=Training(2, 2, ["a", "b"])))[0] == [
        [[2, 1], [4, 3]]
    ]


def test_a_class_called_y_is_no_header():
    assert read("y,1,2\nn,3,4\ny,5,6\n")[1] == ["y", "n", "y"]


def test_the_label_column_can_be_named():
    text = "a,fat,b\n1.5,2.5,3.5\n4.5,5.5,6.5\n"
    assert read(text, label_column="Fat") == ([[1.5, 3.5], [4.5, 6.5]], [2.5, 5.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.125", "NaN"), r":2: a value is missing \(NaN\)"),
        (CLEAN.replace("0.125", ""), ":2: a value is missing"),
        (CLEAN.replace("0.125", "0.l25"), ':2: "0.l25" is not a finite number'),
        (CLEAN.replace("-1.25", "oops"), ':1: "oops" is not a finite number'),
        (CLEAN.replace("\n2,", "\n,"), ":2: the label is missing|which column"),
        (GERMAN.replace("0,125", "1.125"), "one decimal mark"),
        ("label,a,b\n1,0,5,1,5\n2,1,5,2,5\n", ":2: there are 5 cells under a header of 3"),
        ("1.5,2.5,3.5\n4.5,5.5,6.5\n0.5,1.5,2.5\n", "not clear which column holds the labels"),
        ("id,v,label\n0,1,a\n0,2,b\n", ':3: the series "0" changes its label'),
        (CLEAN + "Total,4.5,1,2,8.5\n", ":4: this looks like a row of totals"),
        ("id,v,label\n0,oops,a\n0,2,a\n", ':2: "oops" is not'),
        ("label,t0\n1.1,1\n1.10,2\n", '"1.1" and "1.10" are two classes or one amount'),
        ('a,1,2\nb,"3,4\n', "quote left open"),
        ("", "no rows of numbers"),
        (CLEAN.encode("utf-16-le"), "not text in .* --encoding"),
        (b"PK\x03\x04 cut short", "cannot be read as an .npz"),
        (TS.replace("0.125", "?"), r":4: a value is missing \(NaN\)"),
        (TS.replace("1.5:2", "1.5"), ":4: "),
        (TS.replace("1.5:2", "1.5:1,2,3,4:2"), ":4: this series has 2 channel"),
        ("@targetlabel true\n@data\n1,2:x", ':3: the target "x" is not a number'),
        ("@data\n", "no series after @data"),
    ],
)
def test_mistakes_are_named_with_their_line(text, message):
    with pytest.raises(CupressoError, match=message):
        read(text)


def test_an_npz_is_never_unpickled():
    np.savez("a.npz", X=np.array([[1], [2, 3]], object))
    with pytest.raises(CupressoError, match="plain arrays"):
        read_series("a.npz")


@pytest.mark.external
def test_the_archives_files_have_their_published_sizes():
    folder = external_data() / "data/timeseries"
    for line in (folder / "SOURCES.tsv").read_text().splitlines()[1:]:
        name, task, train, test, channels, *_ = line.split("\t")
        for part, count in (("TRAIN", train), ("TEST", test)):
            file = read_series(folder / name / f"{name}_{part}.ts")
            assert (file.task, len(file.labels), file.series[0].shape[1]) == (
                task,
                int(count),
                int(channels),
            )
    ts, tsv = (read_series(folder / f"GunPoint/GunPoint_TRAIN.{x}") for x in ("ts", "tsv"))
    np.testing.assert_allclose(ts.series, tsv.series, 1e-6)
    np.testing.assert_array_equal(ts.labels, tsv.labels)
