"""Input past a limit is refused before it is expanded, parsed whole or tokenised whole."""

import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tiny
from tests.support.faults import refusal
from tests.support.runs import WORDS, row, write_lines
from verl_like import ConfigError, DataError, UserError, load_config
from verl_like.cli.commands import run_check, run_generate
from verl_like.data.files import read_records

pytestmark = pytest.mark.timeout(60)


def bomb(reference):
    levels = [f"l{n}: &l{n} [{', '.join([reference.format(n - 1)] * 9)}]" for n in range(1, 10)]
    return "{l0: &l0 x, " + ", ".join(levels) + "}"


VALUES = {
    "aliases": (bomb("*l{}"), "more than 20,000 values"),
    "interpolations": (bomb("'${{..l{}}}'"), "interpolations"),
    "selections": (bomb("'${{oc.select:..l{}}}'"), "interpolations"),
    "nesting": ("{a: " + "[" * 200 + "]" * 200 + "}", "nested more than 32 deep"),
    "size": ("{a: " + "x" * 23 * 2**20 + "}", "more than 1 MiB"),
    "itself": ("&a {a: *a}", "what it is a part of"),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("place", ["config", "defaults", "tools"])
def test_a_file_that_would_expand_without_bound_is_refused(run, tmp_path, capsys, kind, place):
    value, message = VALUES[kind]
    text = (
        f"tools: [{{class_name: calculator, config: {value}}}]"
        if place == "tools"
        else f"algorithm: {{dataflow_kwargs: {value}}}"
    )
    (tmp_path / "given.yaml").write_text(text)
    (tmp_path / "outer.yaml").write_text("defaults: [given]")
    file = tmp_path / ("outer.yaml" if place == "defaults" else "given.yaml")
    given = [f"rollout.multi_turn.tool_config_path={file}"] if place == "tools" else ["--config-name", file]
    assert message in refusal(run_check, [*run.overrides(), *given], capsys)


def test_defaults_that_name_themselves_or_multiply_are_refused(tmp_path):
    (tmp_path / "loop.yaml").write_text("defaults: [loop, _self_]")
    for level in range(9):
        (tmp_path / f"l{level}.yaml").write_text(json.dumps({"defaults": [f"l{level + 1}@p{n}" for n in range(9)]}))
    for name, message in (("loop", "names itself"), ("l0", "more than 64 files")):
        with pytest.raises(ConfigError, match=message):
            load_config([], str(tmp_path / f"{name}.yaml"))


def test_aliases_and_interpolations_within_the_limits_are_read(tmp_path):
    text = "actor: {optim: &o {lr: 0.5}}\ncritic: {optim: {<<: *o, eps: '${actor.optim.lr}'}}"
    (tmp_path / "given.yaml").write_text(text)
    assert load_config([], str(tmp_path / "given.yaml")).critic.optim.eps == 0.5


@pytest.mark.parametrize(
    "given", ["rollout.n=1000000000", "+algorithm.dataflow_kwargs.a=" + "[" * 200 + "]" * 200], ids=len
)
def test_an_override_past_a_limit_is_refused(given):
    with pytest.raises(ConfigError, match=r"at most 65536|nested more than 32"):
        load_config([given])


@pytest.mark.parametrize("handling", ["refused", "dropped", "left", "middle", "sft"])
def test_a_huge_prompt_is_never_tokenised_whole(run, tmp_path, monkeypatch, capsys, handling):
    huge, kind, longest = "start " + "ab " * 2_300_000 + "the end", type(tiny.tokenizer()), [0]
    call = kind.__call__

    def record_lengths(self, text, *arguments, **options):
        longest.extend(map(len, [text] if isinstance(text, str) else text))
        assert max(longest) < 100_000
        return call(self, text, *arguments, **options)

    monkeypatch.setattr(kind, "__call__", record_lengths)
    rows = [row(text, completion="a") if handling == "sft" else row(text) for text in (huge, *WORDS)]
    given = [f"data.train_files={write_lines(tmp_path / 'rows.jsonl', rows)}", "data.max_prompt_length=20"]
    if handling in ("refused", "sft"):
        message = refusal(run_check, run.overrides(*given, *(["algorithm=sft"] if handling == "sft" else [])), capsys)
        assert "row 0" in message and ("has over" in message or "far more tokens" in message)
    else:
        run_check(
            run.overrides(
                *given, "data.filter_overlong_prompts=true" if handling == "dropped" else f"data.truncation={handling}"
            )
        )
        expected = {
            "dropped": "1 rows dropped",
            "left": "| ab ab ab ab the end<bot>",
            "middle": "| <s><user>start abb the end<bot>",
        }
        assert expected[handling] in capsys.readouterr().out


def test_a_small_parquet_file_that_holds_gigabytes_is_read_within_bounds(tmp_path):
    unused = pyarrow.DictionaryArray.from_arrays([0] * 128, ["x" * 6 * 2**20])
    table = pyarrow.table({"prompt": ["a"] * 128, "unused": unused})
    for keeps_type in (False, True):
        pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", compression="zstd", store_schema=keeps_type)
        tracemalloc.start()
        try:
            held = [
                pyarrow.total_allocated_bytes() + tracemalloc.get_traced_memory()[0]
                for _ in read_records(str(tmp_path / "rows.parquet"))
            ]
        finally:
            tracemalloc.stop()
        assert len(held) == 128 and max(held) < 400 * 2**20


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_column_that_is_nested_very_deep_is_refused_or_written_readably(run, tmp_path, capsys, suffix):
    deep = 1
    for _ in range(150):
        deep = {"a": deep}
    rows, source = [row("cat", unused=deep)], tmp_path / f"rows.{suffix}"
    given = run.overrides(f"eval.files={source}", f"eval.output={tmp_path}/out.parquet")
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source, store_schema=False)
        assert "nested" in refusal(run_generate, given, capsys)
    else:
        write_lines(source, rows)
        run_generate(given)
        assert json.loads(pyarrow.parquet.read_table(tmp_path / "out.parquet")["unused"][0].as_py()) == deep


@pytest.mark.parametrize("form", ["lines", "array", "indented"])
def test_json_is_read_the_same_wherever_its_chunks_end(tmp_path, monkeypatch, form):
    rows = [{"text": "é😀\n" * number, "value": [True, None, -1.5e10]} for number in range(9)]
    text = (
        "\n".join(map(json.dumps, rows))
        if form == "lines"
        else json.dumps(rows, indent=1 if form == "indented" else None, ensure_ascii=False)
    )
    for encoding in ("utf-8", "utf-16"):
        (file := tmp_path / "rows.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        for size in (4, 5, 7, 64, 2**20):
            monkeypatch.setattr("verl_like.data.text_files._PIECE_BYTES", size)
            found = list(read_records(str(file)))
            assert [record for _, record in found] == rows and found[-1][0].line == (9 if form == "lines" else None)
    file.write_text(text[:-5], "utf-8")
    with pytest.raises(DataError, match="cut off"):
        list(read_records(str(file)))


def test_a_dataflow_cannot_ask_for_more_samples_than_a_config_can(run):
    with pytest.raises(UserError, match="at most 65536"):
        run.train(dataflow=lambda job: job.rollout(job.actor()).sample(10**9))
