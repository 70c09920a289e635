import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feint import InputError
from feint.io.readers.delimited import parse_rows, read_rows
from feint.io.readers.table import read_table
from feint.io.speech.listing import read_listing
from feint.io.tables.sheet import holds_features
from feint.io.tables.table import Expected, load_table
from feint.io.text.corpus import open_corpus
from feint.training.box_table import _from_text

COLUMN_COUNT = 7000
NAMES = [f"gene{index}" for index in range(COLUMN_COUNT)]
VALUES = np.random.default_rng(0).normal(size=(2, COLUMN_COUNT))


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_every_kind_of_file_reads_with_lines_above_the_field_size_limit(delimiter, tmp_path):
    def write_file(header, *records):
        path = tmp_path / "data.csv"
        rows = [header + NAMES, *(record + row for record, row in zip(records, VALUES.tolist(), strict=True))]
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
        assert path.stat().st_size > 2 * csv.field_size_limit()
        return path

    path = write_file(["label"], [0], [1])
    table = load_table(path, None, Expected(NAMES, COLUMN_COUNT, [0, 1]))
    assert holds_features(path) and np.array_equal(table.values, VALUES) and table.labels.tolist() == [0, 1]
    path = write_file(["filename", "label"], ["a.png", 3], ["b.png", 4])
    assert read_table(path, ["a.png", "b.png"]).labels.tolist() == [3, 4]
    path = write_file(["text", "label"], ["one, two", 0], ["three; four", 1])
    assert open_corpus(path, None, None).texts == ["one, two", "three; four"]
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).touch()
    path = write_file(["file", "transcript"], ["a.wav", "one"], ["b.wav", "two"])
    assert read_listing(path, None, None).transcripts == ["one", "two"]
    path = write_file(["left", "top", "right", "bottom"], [1, 2, 3, 4], [5, 6, 7, 8])
    assert _from_text(path) == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_a_quote_in_a_tsv_transcript_is_an_ordinary_character(tmp_path):
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).touch()
    (tmp_path / "clips.tsv").write_text('file\ttranscript\na.wav\t"Stop, he said\nb.wav\tgo\n')
    assert read_listing(tmp_path / "clips.tsv", None, None).transcripts == ['"Stop, he said', "go"]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    records=st.lists(
        st.lists(st.text('a,;|\t"\n ', max_size=4).map("x{}x".format), min_size=2, max_size=2), max_size=4
    ),
    delimiter=st.sampled_from(",;|"),
)
def test_rows_round_trip_through_the_csv_writer(records, delimiter, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["text", "label"], *records])
    assert [cells for _, cells in read_rows(path, lambda cells: cells[0] == "text")][1:] == records


def test_an_unclosed_quote_is_reported_at_the_line_where_it_opens(tmp_path):
    with pytest.raises(InputError, match="Line 2 "):
        parse_rows(["text,label\n", '"one,0\n', "two,1\n"], ",", tmp_path, verbatim=True)


def test_text_labels_in_exponent_notation_are_numbers(tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\none,2.000000e+00\ntwo,1.000000e+01\n")
    assert open_corpus(tmp_path / "texts.csv", None, None).source.labels(np.arange(2)).tolist() == [2, 10]
