import csv

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_pastacc.experiments.streams import csv_stream
from lightning_pastacc.experiments.tables import read_table

CLEAN = "load,sky,price\n" + "".join(
    f"{row}.5,{('sun', 'rain', 'fog')[row % 3]},{('up', 'down')[row % 2]}\n" for row in range(24)
)
BODY = CLEAN.split("\n", 1)[1]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def stream(tmp_path, text, **options):
    (tmp_path / "stream.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return csv_stream(tmp_path / "stream.csv", **options)


def test_stream_keeps_order_and_scales_on_the_early_training_rows(tmp_path):
    data = stream(tmp_path, CLEAN)
    load = data.train.tensors[0][:, 0]
    assert (data.ordered, data.class_names, data.shape, len(load)) == (True, ("down", "up"), (4,), 18)
    assert load[:12].mean() == pytest.approx(0, abs=1e-6)
    assert load[:12].std(correction=0) == pytest.approx(1)
    assert (load.diff() > 0).all()
    inputs, labels = (torch.cat(pair) for pair in zip(data.train.tensors, data.test.tensors))
    order = inputs[:, 0].argsort()
    assert labels[order].tolist() == [1, 0] * 12
    assert inputs[order, 1:].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 0]] * 8


@pytest.mark.parametrize(
    "text",
    [
        EUROPEAN,
        EUROPEAN.split("\n", 1)[1],
        "\ufeffPrices, by day;;\r\n;;\r\n" + EUROPEAN.replace("\n", "\r\n\r\n"),
        "sep=;\n" + EUROPEAN,
        "Prices\n\n" + CLEAN + ",,\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        BODY,
    ],
    ids=range(9),
)
def test_a_spreadsheets_copy_gives_the_clean_result(tmp_path, text):
    clean, saved = stream(tmp_path, CLEAN), stream(tmp_path, text)
    assert saved.class_names == clean.class_names
    torch.testing.assert_close(saved.train.tensors + saved.test.tensors, clean.train.tensors + clean.test.tensors)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "holds no table"),
        ("a,b\n", "no rows"),
        (CLEAN.replace("\n3.5", "\n"), "line 5, column 'load': '' is empty"),
        (CLEAN.replace("\n3.5", "\nn/a"), "line 5, column 'load': 'n/a' is not a number"),
        (CLEAN.replace("\n3.5", '\n"1,003.5"'), "line 5.*thousands"),
        (CLEAN.replace("\n3.5", "\n1e999"), "line 5.*too large"),
        (CLEAN.replace("\n3.5", "\n3,5"), "line 5 has 4 cells"),
        (CLEAN.replace("\n3.5", '\n"3.5'), "quotes"),
        (CLEAN.replace(".5", "%"), "line 2.*is not a number"),
        (CLEAN.replace(".5", " kg"), "24 different texts"),
        (EUROPEAN.replace("\n3,5", "\n1.234"), "line 5.*is not a number"),
        ("a;b\n" + "1.234;x\n999;y\n" * 4, "decimals or thousands"),
        (CLEAN.replace("sky", "load"), "two columns are named 'load'"),
        (CLEAN.replace("load", ""), "column 1 has no name"),
        (CLEAN.replace("load", "2024"), "names or data"),
        ("0,1,2\n" + "1.5,2.5,1\n" * 9, "names or data"),
        ("a,b\n" + "".join(f"1,{row}.5\n" for row in range(9)), "does not hold classes"),
    ],
    ids=range(18),
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        stream(tmp_path, text)


def test_options_choose_the_columns(tmp_path):
    assert stream(tmp_path, CLEAN, label="Sky").class_names == ("fog", "rain", "sun")
    assert stream(tmp_path, BODY, label=2, ignore=[3]).shape == (1,)
    assert stream(tmp_path, CLEAN, categorical=["load"]).shape == (24 + 3,)
    assert stream(tmp_path, CLEAN.replace("load", "2024"), header=True).shape == (4,)
    with pytest.raises(ValueError, match=r"no column 'cost'.*'price'"):
        stream(tmp_path, CLEAN, label="cost")


def test_labels_are_numbers_by_value_and_otherwise_text(tmp_path):
    assert stream(tmp_path, "a,b\n" + "1,10\n2,9\n3,9.0\n" * 4).class_names == ("9", "10")
    assert stream(tmp_path, "a,b\n" + "1,NA\n2,None\n3,07\n" * 4).class_names == ("07", "NA", "None")


def test_spellings_of_one_label_are_merged_or_pointed_out(tmp_path, caplog):
    assert stream(tmp_path, "a,b\n" + "1,\u00e9\n2,e\u0301\n3,up\n4,Up\n" * 4).class_names == ("Up", "up", "\u00e9")
    assert "['up', 'Up'] count as different" in caplog.text


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    rows=st.lists(st.tuples(st.floats(-1e20, 1e20), st.text('ab;,"\t\né', max_size=5)), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter, decimal):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        cells = [(f"{number:.17e}".replace(".", decimal), text) for number, text in rows]
        csv.writer(file, delimiter=delimiter).writerows([("number", "text"), *cells])
    table = read_table(path)
    np.testing.assert_array_equal(table.numbers("number"), [number for number, _ in rows])
    assert list(table.cells["text"]) == [text.strip() for _, text in rows]
