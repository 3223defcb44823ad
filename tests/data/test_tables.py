"""CSV and TSV files as people save them: each gives the clean file's rows, or an error whose remedy works."""

import csv
import re
import shlex

import pytest

from tests.support.preparation import run_script
from verl_like import ConfigError, DataError, load_config
from verl_like.config.files.saved import as_yaml
from verl_like.config.overrides.sweeps import expand_sweeps
from verl_like.data.files import read_records
from verl_like.data.rows import read_rows
from verl_like.data.supervised_formats import choose_parser
from verl_like.sampling.input_rows import settle_answer_types

HEADERS = ["Unit Price", "Größe", "Order No.", "unit.price", "Qty (pcs)", "Weight [kg]", "Ann's", "a=b", "2024", "No"]


class Table(list):
    """A file's records, as `settle_answer_types` takes them."""

    def __init__(self, file):
        super().__init__(read_records(str(file)))
        self.files = [str(file)]


@pytest.fixture
def save(tmp_path):
    def write(content, name="t.csv", encoding="utf-8", separator=","):
        with (tmp_path / name).open("w", encoding=encoding, newline="") as stream:
            if isinstance(content, str):
                stream.write(content)
            else:
                csv.writer(stream, delimiter=separator).writerows(content)
        return tmp_path / name

    return write


def read_cells(file):
    return [record for _, record in read_records(str(file))]


def configure(*keys, algorithm="grpo"):
    return load_config([f"algorithm={algorithm}", "model.path=m", "data.prompt_key=note", *keys])


def read(file, config):
    settle_answer_types(config.data, [table := Table(file)])
    return read_rows([table], config.data, parse=choose_parser(config.data))


def read_column(file, *keys):
    return [row.ground_truth["n"] for row in read(file, configure("data.answer_key=[n]", *keys))]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("cells", "named", "type_name", "values"),
    [
        (["7", "4.00638E+12"], "4.00638E+12", "number", [7, 4006380000000]),
        (["007", "4,00638E+12"], "4,00638E+12", "text", ["007", "4,00638E+12"]),
        (["A-1", "1E+11", "B-2"], "1E+11", "text", ["A-1", "1E+11", "B-2"]),
        (["3", "1.250", "12.000"], "1.250", "number", [3, 1.25, 12]),
    ],
)
def test_an_ambiguous_number_needs_a_type(save, separator, cells, named, type_name, values):
    file = save([["note", "n"], *(["hi", cell] for cell in cells)], separator=separator)
    setting = f"+data.answer_types.n={type_name}"
    with pytest.raises(DataError, match=f"line 3: n holds '{re.escape(named)}'.*{re.escape(setting)}"):
        read_column(file)
    assert read_column(file, setting) == values


@pytest.mark.parametrize("cells", [["1e-5", "2.5", "1E-05", "6.02e+23", "1E+05"], ["1.250", "2.5"], ["1.125", "0.125"]])
def test_ordinary_numbers_need_none(save, cells):
    file = save([["note", "n"], *(["hi", cell] for cell in cells)], separator=";")
    assert read_column(file) == list(map(float, cells))


def test_the_type_of_a_column_that_is_named_like_a_secret_is_saved():
    config = configure("data.answer_key=[Issue key]", "+data.answer_types.Issue key=text")
    assert "Issue key: text" in as_yaml(config)


def test_any_header_can_be_listed_typed_as_the_error_says_and_saved(save, tmp_path):
    file = save([["note", *HEADERS], *([cell] * (len(HEADERS) + 1) for cell in ("1", "2", "N/A"))])
    keys = [f"data.answer_key=[{','.join(HEADERS)}]"]
    config = configure(*keys)
    for header in HEADERS:
        with pytest.raises(DataError) as refusal:
            read(file, config)
        keys += shlex.split(str(refusal.value).partition("as text with ")[2].removesuffix("."))
        config.data.answer_types[header] = "text"
    assert expand_sweeps(keys) == ([tuple(keys)], set())
    (tmp_path / "config.yaml").write_text(as_yaml(config := configure(*keys)))
    for each in (config, load_config([], str(tmp_path / "config.yaml"))):
        assert read(file, each)[0].ground_truth == dict.fromkeys(HEADERS, "1")


def test_lists_of_columns_are_still_quoted_and_swept():
    keys = ['data.answer_key=["city, state","a=b,c"]', "+data.answer_types.a=b,c=text"]
    data = configure(*expand_sweeps(keys)[0][0]).data
    assert (data.answer_key, data.answer_types) == (["city, state", "a=b,c"], {"a=b,c": "text"})
    assert expand_sweeps(["data.answer_key=[a,b],[c]"])[0] == [("data.answer_key=[a,b]",), ("data.answer_key=[c]",)]
    with pytest.raises(ConfigError, match=r"""'key=\["a"""):
        configure('data.answer_key=["a, b",Größe]')


@pytest.mark.parametrize("separator", ["\t", ",", ";", ", "])
@pytest.mark.parametrize(
    "rows",
    [
        '"a mug please|mug|3\nfoo|bar|2\npizza 12"|pizza|1',
        'a|"mug|3\n\nb|pizza|12"',
        'a|mug|"3\nb||2\nc|pizza|12"',
    ],
)
def test_stray_quotes_do_not_merge_rows(save, separator, rows):
    with pytest.raises(DataError, match=r"lines 2 to 4: each looks like a row.*double each quote"):
        read_cells(save(f"note|item|qty\n{rows}\n".replace("|", separator)))


@pytest.mark.parametrize("separator", ",;\t")
def test_cells_with_line_breaks_and_quotes_are_read(save, separator):
    texts = ["Hi,\nthree mugs", "Hi, Ann\nthanks", "so\n= 1,200", "def f():\n\treturn 1", 'f("a",1)\nok', '"Big" mug']
    texts += ["if a:\n    return (a,b)"]
    rows = [pair for text in texts for pair in ([text, "x"], ["x", text])]
    assert [list(each.values()) for each in read_cells(save([["a", "b"], *rows], separator=separator))] == rows


@pytest.mark.parametrize(("cell", "cause"), [('"Big" mug', "goes on after the closing"), ('"Big mug', "never closed")])
def test_a_cell_that_starts_with_a_quote_is_told_how_to_be_written(save, cell, cause):
    with pytest.raises(DataError, match=f"line 2: .*{cause}") as refusal:
        read_cells(save(f"note\tn\n{cell}\t1\nb\t2\n", "t.tsv"))
    [mended] = re.findall(r"as in (.*) for", str(refusal.value))
    assert read_cells(save(f"note\tn\n{mended}\t1\n", "t.tsv")) == [{"note": '"Big" mug', "n": "1"}]


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("t.tsv", 'note\t"city, state, zip"\na\tb', "city, state, zip"),
        ("t.tsv", "note\tcity,state,zip\na\tb", "city,state,zip"),
        ("t.csv", 'note;"city,state,zip"\na;b', "city,state,zip"),
        ("t.csv", "note;city, state, zip\na;b", "city, state, zip"),
        ("t.csv", '"Unit\nPrice";note\nb;a', "Unit\nPrice"),
        ("t.csv", 'note, "x;y;z"\na, b', "x;y;z"),
    ],
)
def test_a_mark_in_a_name_is_not_the_separator(save, name, text, column):
    assert read_cells(save(text, name)) == [{"note": "a", column: "b"}]


@pytest.mark.parametrize(("header", "suffix"), [("note\tn", "tsv"), ('"note"\t"n"', "tsv"), ("note,n", "csv")])
def test_a_table_named_txt_is_told_its_suffix(save, header, suffix):
    with pytest.raises(DataError, match=rf"rename the file to end in \.{suffix}"):
        read_cells(save(f"{header}\r\n", "t.txt", "utf-16"))


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_column_of_the_answer_loses_the_meaning_of_its_name(save, algorithm):
    names = ["tools", "images", "image", "agent_name", "data_source", "extra_info", "reward_model", "enable_thinking"]
    file = save([["note", *names], ["hi", *(f"my {name}" for name in names)]])
    [row] = read(file, configure(f"data.answer_key=[{','.join(names)}]", algorithm=algorithm))
    assert (row.question, row.tools, row.images, row.agent) == ("hi", (), [], None)
    answer = {name: f"my {name}" for name in names}
    assert row.ground_truth == answer if algorithm == "grpo" else row.response_text == str(answer).replace("'", '"')
    [row] = read(save("note,tools\nhi,saw\n"), configure("data.answer_key=tools", algorithm=algorithm))
    assert (row.ground_truth or row.response_text) == "saw"


def test_kept_columns_named_split_and_index_keep_their_values(save, tmp_path):
    file = save("question,answer,split,index\nq,a,north,A7\n")
    for instruction in ("First.", "Again."):  # The second replaces the first's file.
        options = ["--keep", "split", "index", "--instruction", instruction]
        assert run_script("table", file, tmp_path / "out", *options).returncode == 0
    [row] = read_rows([str(tmp_path / "out/train.parquet")])
    assert row.extra_info == {"split": "north", "index": "A7", "prepared_split": "train", "prepared_index": 0}


def test_the_scripts_hints_add_up(save, tmp_path):
    file = save("question;Qty (pcs);Ann's code\nq;1.250;4.00638E+12\n")
    options = ["--answer_column", "Qty (pcs)", "Ann's code"]
    for _ in range(2):
        refusal = run_script("table", file, tmp_path / "out", *options).stderr
        options += shlex.split(refusal.partition("as text with ")[2].removesuffix(".\n"))
    assert run_script("table", file, tmp_path / "out", *options).returncode == 0
    [row] = read_rows([str(tmp_path / "out/train.parquet")])
    assert row.ground_truth == {"Qty (pcs)": "1.250", "Ann's code": "4.00638E+12"}
