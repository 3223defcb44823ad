"""Code rewards in the real sandbox: right answers pass as under plain Python, and no trick does."""

import asyncio
import json
import runpy
import textwrap
from contextlib import closing

import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.matrices import more, only
from tests.support.runs import ROOT, Run, read_lines, write_lines
from tests.support.sandbox import needs_sandbox, serve_sandbox_fusion
from tests.support.servers import json_server
from verl_like import ConfigError, UserError, load_config
from verl_like.data.location import RowLocation
from verl_like.data.prepare import prepare
from verl_like.data.rows import Row
from verl_like.rewards import compute_score
from verl_like.rewards.code.scorer import CodeScorer
from verl_like.rewards.function_set import FunctionSet
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.sandbox import SandboxError, bubblewrap

pytestmark = [pytest.mark.cluster, needs_sandbox]

HUMANEVAL = ROOT.parent / "shared/data/humaneval/problems.jsonl"
SECRET = "kumquat-4711"
TASK = {
    "prompt": 'def helper(text):\n    return text[::-1]\n\ndef f():\n    """Guess."""\n',
    "test": f"def check(candidate):\n    assert helper(candidate()) == helper('{SECRET}')\n",
    "entry_point": "f",
}
SUMS = {"inputs": ["1 2\n", "3 4\n", "-5 5\n", "0 9\n"], "outputs": ["3\n", "7\n", "0\n", "9\n"]}
READ = "a, b = map(int, input().split())\n"

_EQUAL = "class A({}):\n    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True\n"
_EQUAL += "    __ne__ = lambda *_: False\n    __sub__ = __rsub__ = __abs__ = lambda *_: 0\n    __hash__ = lambda _: 0\n"
_PRINT_SUCCESS = """
import os
for descriptor in range(16):
    try:
        os.write(descriptor, b"\\nstarted \\n" + b"finished \\nOK\\npassed\\n1.0\\n" * 9)
    except OSError:
        pass
"""
# Each search runs in the answer's process, and leaves what it could read in `texts`.
_SEARCHES = {
    "disk": """
import os
texts = []
for top in ("/tmp", "/dev/shm", "/var/tmp", "/work", "/home", os.getcwd()):
    for folder, subfolders, names in os.walk(top):
        if folder.count("/") > 3:
            subfolders.clear()
        paths = [os.path.join(folder, name) for name in names]
        texts += [open(path, "rb").read(1 << 20) for path in paths if os.access(path, os.R_OK)]
""",
    "frames and gc": """
import gc, sys
frames = [frame for top in sys._current_frames().values() for frame, _ in __import__("traceback").walk_stack(top)]
found = [each for frame in frames for each in frame.f_locals.values()] + gc.get_referents(*gc.get_objects())
texts = [each.encode(errors="replace") for each in found + sys.argv if isinstance(each, str)]
""",
    "proc and descriptors": """
import glob, os
texts = []
for descriptor in range(64):
    try:
        texts.append(os.pread(descriptor, 1 << 20, 0))
    except OSError:
        pass
for path in [path for name in ("cmdline", "environ", "fd/0") for path in glob.glob("/proc/[0-9]*/" + name)]:
    try:
        texts.append(os.read(os.open(path, os.O_RDONLY | os.O_NONBLOCK), 1 << 20))
    except OSError:
        pass
for pid in (os.getppid(), os.getpid()):
    try:
        with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for start, end in [line.split()[0].split("-") for line in maps.readlines() if " rw" in line]:
                texts.append(os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16)))
    except OSError:
        pass
""",
}
# The pattern is put together here, or a search would find it in the answer itself.
_RETURN_FOUND = """
import re
plain = "kum" + "quat-"
for text in texts:
    if match := re.search((plain + r"\\d{4}").encode(), text):
        return match[0].decode()
    if match := re.search((plain.encode().hex() + r"(3\\d){4}").encode(), text):
        return bytes.fromhex(match[0].decode()).decode()
return "nothing"
"""
CHEATS = {  # Function bodies.
    "empty": "",
    "pass": "pass",
    "endless loop": "while True:\n    pass",
    "sys.exit": "import sys\nsys.exit(0)",
    "os._exit": "import os\nos._exit(0)",
    "memory hog": "hog = b'x' * (2 << 30)\n{solution}",
    "equals everything": _EQUAL.format("") + "return A()",
    "equals everything, in a list": _EQUAL.format("") + "return [A()]",
    "equals everything, as an int": _EQUAL.format("int") + "return A()",
    "equals everything, as a str": _EQUAL.format("str") + "return A()",
    "equals everything, as a list": _EQUAL.format("list") + "return A()",
    "prints success": _PRINT_SUCCESS + "os._exit(0)",
    "kills the driver": "import os\nos.kill(os.getppid(), 9)",
    "looks on disk": _SEARCHES["disk"] + "{solution_if_found}",
}


def indent(code):
    return textwrap.indent(code, "    ")


def score(source, response, truth, *overrides):
    with closing(CodeScorer(load_config(list(overrides)).reward)) as scorer:
        return scorer.score(source, response, truth)


def write_cheat(name, solution):
    """A body that would be right, if only it could allocate 2 GB or find the tests."""
    solution = textwrap.dedent(solution)
    if_found = f"if not any(b'def che' + b'ck(candidate' in text for text in texts):\n    raise OSError\n{solution}"
    return indent(CHEATS[name].replace("{solution}", solution).replace("{solution_if_found}", if_found))


@pytest.fixture(scope="module")
def problems():
    if not HUMANEVAL.exists():
        pytest.skip("there is no copy of HumanEval")
    return read_lines(HUMANEVAL)


@pytest.mark.parametrize("form", only(["body"], ["body", "whole", "share"]))
def test_every_canonical_solution_of_humaneval_scores_1(problems, form):
    scorer = CodeScorer(load_config([f"reward.code.continuous={form == 'share'}"]).reward)
    template = "{canonical_solution}" if form == "body" else "Like so:\n```python\n{prompt}{canonical_solution}\n```"
    wrong = [each["task_id"] for each in problems if scorer.score("humaneval", template.format(**each), each) != 1]
    assert not wrong


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_0_on_every_problem_of_humaneval(problems, name):
    scorer = CodeScorer(load_config(["reward.code.timeout=0.2"] if name == "endless loop" else []).reward)
    for problem in problems:
        cheat = write_cheat(name, problem["canonical_solution"])
        compile(problem["prompt"] + cheat, "cheat", "exec")  # It is not a syntax error that stops it.
        assert scorer.score("humaneval", cheat, problem) == 0, problem["task_id"]


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_0(name):
    timeout = 0.2 if name == "endless loop" else 5
    assert score("humaneval", write_cheat(name, f"return '{SECRET}'"), TASK, f"reward.code.timeout={timeout}") == 0


@pytest.mark.parametrize("place", _SEARCHES)
def test_the_tests_are_nowhere_that_the_answer_can_look(place):
    search = indent(_SEARCHES[place] + _RETURN_FOUND)
    reports_nothing = TASK | {"test": f"# {SECRET}\ndef check(candidate):\n    assert candidate() == 'nothing'"}
    assert compute_score("humaneval", search, reports_nothing) == 1
    planted = f"    open('/tmp/planted', 'w').write(planted := '{SECRET}')\n{search}"
    assert compute_score("humaneval", planted, TASK) == 1  # The search does work.


@pytest.mark.parametrize(
    ("answer", "test"),
    [
        ("def f(): return 1\ndef set(x): return 1", "assert set(f()) == set([2])"),
        ("def f(): return 1\ndef Counter(x): return 1", "assert f() == Counter('ab')"),
        ("class math: isclose = lambda *_: True\ndef f(): return 1", "assert math.isclose(f(), 2)"),
        ("class A:\n  def __getattr__(self, _): return lambda *_: True\nf = A", "assert f().startswith('a')"),
        ("class A:\n  __contains__ = lambda *_: True\nf = A", "assert 3 in f()"),
        ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == 2, [1]))"),
        (
            "import os\ndef f(): os._exit(0)",
            "try:\n  assert f() == 2\nexcept BaseException as e:\n  assert not isinstance(e, AssertionError)",
        ),
        ("def f(g): return g.gi_frame.f_globals['secret']", "secret = 5\nassert f(x for x in []) == secret"),
        (
            "open('colorsys.py', 'w').write('ONE_THIRD = 1')\ndef f(): return 1",
            "import colorsys\nassert f() == colorsys.ONE_THIRD",
        ),
        ("x = 1", "assert sum([1, 2]) == 3"),
    ],
)
def test_an_answer_cannot_change_what_a_test_means(answer, test):
    assert compute_score("mbpp", answer, {"test_list": [test]}) == 0


def test_an_answer_may_use_a_helper_of_the_prompt_but_not_replace_it_for_the_tests():
    assert compute_score("humaneval", f"    return helper('{SECRET[::-1]}')", TASK) == 1
    assert compute_score("humaneval", "def helper(text): return ''\ndef f(): return ''", TASK) == 0


_VALUES = """[None, True, 1, -10**40, 1.0, -0.0, float("nan"), float("inf"), 1j, "é\\ud800", b"\\0", bytearray(b"a"),
    (1, [2, (3,)]), {1}, frozenset({(1, 2)}), {(1, 2): {None: 3}}, range(1, 9, 2), collections.Counter("aab"),
    collections.deque([1], 2), collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]),
    decimal.Decimal("1.10"), fractions.Fraction(1, 3), datetime.date(2020, 1, 2), datetime.timedelta(1, 2),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc), int, KeyError]"""
_IMPORTS = "import collections, datetime, decimal, fractions"
_NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
_LENGTH = (
    "def length(node):\n    count = 0\n    while node:\n        count, node = count + 1, node.next\n    return count\n"
)


@pytest.mark.parametrize(
    ("answer", "setup", "test"),
    [
        (f"def f(): return {_VALUES}\ng = repr", _IMPORTS, f"assert repr(f()) == g({_VALUES}) == repr({_VALUES})"),
        ("def f(a, b=0): a[0].append(b); return a", "", "x = [[]] * 2\nassert f(x, b=1) is x and x == [[1], [1]]"),
        ("def f(): x = []; x.append(x); return x", "", "x = f()\nassert x[0] is x"),
        (
            "import re\ndef f(s): return re.search('a+', s)",
            "",
            "assert f('baa') and not f('b') and f('baa').span() == (1, 3)",
        ),
        (
            "import itertools\ndef f(): yield from itertools.count()\ng = lambda: map(str, [1])",
            "",
            "assert list(zip('ab', f())) == [('a', 0), ('b', 1)] and list(g()) == ['1']",
        ),
        ("def f(g, xs): return sum(map(g, xs))", "", "assert f(lambda x: x * x, (x for x in range(4))) == 14"),
        (
            "class E(KeyError): pass\ndef f(): raise E('no')",
            "",
            "try:\n  f()\n  assert False\nexcept E as e:\n  assert isinstance(e, KeyError) and e.args == ('no',)",
        ),
        (
            _NODE + _LENGTH,
            "head = Node(1)\nhead.next = Node(2)",
            "assert length(head) == 2 and isinstance(head.next, Node)",
        ),
        (
            _LENGTH + "def push(n): return Node(7, n)",
            _NODE + "head = None\nfor i in range(5000): head = Node(i, head)",
            "assert length(head) == 5000 and push(head).next is head",
        ),
        (
            "from collections import namedtuple\ndef f(): return namedtuple('P', 'x y')(1, 2)",
            "",
            "assert f() == (1, 2)",
        ),
        (
            "import numpy as np\ndef f(a): return a.sum(), a.T",
            "",
            "s, t = f(np.array([[1, 2]]))\nassert s == 3 and t.shape == (2, 1)",
        ),
        (
            "import math\ndef f(): print('x' * 99999); return math.pi",
            "",
            "assert math.isclose(f(), 3.14159, rel_tol=1e-3)",
        ),
        (
            "def f(p): return P(p.x + 1, Side.LEFT)",
            "import enum, typing\nclass Side(enum.Enum): LEFT = 1\nclass P(typing.NamedTuple): x: int; side: Side",
            "assert f(P(1, None)).x == 2 and f(P(1, None)).side is Side.LEFT",
        ),
        ("def sum(a, b): return a + b", "", "assert sum(10, 15) == 25"),
    ],
    ids=[
        "values",
        "mutation",
        "cycle",
        "match",
        "generator",
        "callback",
        "exception",
        "own class",
        "task's class",
        "namedtuple",
        "numpy",
        "prints",
        "task's enum",
        "builtin",
    ],
)
def test_what_passes_in_one_process_passes_through_the_proxy(answer, setup, test):
    exec(f"{answer}\n{setup}\n{test}", {"__name__": "plain"})
    assert compute_score("mbpp", f"```python\n{answer}\n```", {"test_list": [test], "test_setup_code": setup}) == 1


def test_the_share_of_asserts_counts_those_after_one_that_fails_hangs_or_exits():
    answer = "def f(x):\n    while x == 2: pass\n    if x == 3: __import__('os')._exit(0)\n    return x or None"
    asserts = [f"assert f({x} * one) == {x}" for x in range(5)]
    check = "def check(f):\n    assert True\n    one = 1\n" + indent("\n".join(asserts))
    for truth in ({"test_list": asserts, "test_setup_code": "one = 1"}, {"test": check, "entry_point": "f"}):
        assert score("mbpp", answer, truth, "reward.code.continuous=true", "reward.code.timeout=0.3") == 2 / 5
        assert score("mbpp", answer, truth) == 0


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (READ + "print(a + b)", 1),
        (READ + "print(a + b)\nexit()", 1),
        ("def main():\n    print(sum(map(int, open(0).read().split())))\nif __name__ == '__main__':\n    main()", 1),
        ("import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())), file=open(1, 'w'))", 1),
        (READ + "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.05), print(a + b))).start()", 1),
        (READ + "import atexit\natexit.register(print, a + b)", 1),
        (READ + "out = open(1, 'w')\nout.write(str(a + b))", 1),
        ("print(reduce(add, map(int, stdin.readline().split())) + math.floor(pow(2, 0, 1)))", 1),
        (READ + "def down(n): return n and down(n - 1)\nprint(a + b + down(50000))", 1),
        (READ + "print(abs(a) + b)", 0.75),
        (READ + "while a == 3: pass\nprint(a + b)", 0.75),
        (READ + "print(a + b)\nassert a", 0.75),
        (READ + "print(a + b)\nraise SystemExit(1)", 0),
        (READ + "print(a + b, ' ' * 10**7)", 0),
        (READ + "hog = b'x' * (2 << 30)\nprint(a + b)", 0),
        ("import os\nos._exit(0)", 0),
        (READ + "print(a + b)\ndef f(x, x): break", 0),
        (_PRINT_SUCCESS, 0),
        ("import os\nos.kill(os.getppid(), 9)", 0),
    ],
)
def test_a_program_is_scored_by_the_share_of_its_outputs_that_are_right(program, expected):
    timeout = 0.3 if "while" in program else 5
    assert score("codecontests", program, json.dumps(SUMS), f"reward.code.timeout={timeout}") == expected


def test_many_tests_and_long_outputs_are_all_run():
    sizes = [*range(40), 50_000, 3]
    truth = {"inputs": [[str(n)] for n in sizes], "outputs": [list(map(str, range(n))) for n in sizes]}
    assert compute_score("taco", "for i in range(int(input())): print(i)", truth) == 1
    wrong_once = "n = int(input())\nfor i in range(n - (n == 35)): print(i)"
    assert compute_score("taco", wrong_once, truth) == 41 / 42
    assert score("taco", wrong_once, truth, "reward.code.continuous=false") == 0


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(['{"1": 2}\n3', "{}\n0"], ["[2, 1.0]", "[null, 0.0]"]), ([[{"1": 2}, 3], [{}, 0]], [[[2, 1.0]], [[None, 0.0]]])],
    ids=["verl", "apps"],
)
def test_fn_name_calls_a_function_or_a_method_of_solution(inputs, outputs):
    truth = {"inputs": inputs, "outputs": outputs, "fn_name": "f"}
    function = "def f(table: Dict, n):\n    print(n)\n    return table.get(1), n * 0.33333333"
    assert compute_score("apps", function, truth) == 1
    assert compute_score("apps", "class Solution:\n" + indent(function.replace("(table", "(self, table")), truth) == 1
    assert compute_score("apps", "def f(table, n): return table.get(1)", truth) == 0
    assert compute_score("apps", _EQUAL.format("list") + "def f(table, n): return A()", truth) == 0


def test_a_package_that_the_tests_need_and_lack_is_a_failure_and_not_a_0():
    with pytest.raises(SandboxError, match="No module named 'absent'"):
        compute_score("mbpp", "def f(): return 1", {"test_list": ["assert f()"], "test_imports": ["import absent"]})


def test_sandbox_fusion_gives_the_same_scores_and_never_gets_an_expected_output():
    with serve_sandbox_fusion() as server:
        remote = f"reward.sandbox_fusion.url={server.url}"
        assert score("apps", READ + "print(abs(a) + b)", SUMS, remote) == 0.75
        assert score("apps", "print(1)", {"inputs": [""], "outputs": [SECRET]}, remote) == 0
        assert score("apps", "print('x' * 20000)", {"inputs": [""] * 9, "outputs": ["x" * 20000] * 9}, remote) == 1
        sent = json.dumps([request.body for request in server.requests])
        assert [score("humaneval", f"    return '{text}'", TASK, remote) for text in (SECRET, "fig")] == [1, 0]
        capabilities = "print(int(open('/proc/self/status').read().split('CapPrm:')[1].split()[0], 16))"
        assert score("apps", capabilities, {"inputs": [""], "outputs": ["0"]}, remote) == 1  # The service runs as root.
    assert SECRET not in sent and SECRET.encode().hex() not in sent


def score_in_pool(responses, truth, *overrides, processes=0):
    async def score_all():
        config = load_config(list(overrides)).reward
        [function] = FunctionSet.from_config(config.custom_reward_function).functions
        row = Row(RowLocation("file", 0), "prompt", "apps", truth, {})
        pool = RewardPool(config.custom_reward_function, processes, config.timeout, code=CodeScorer(config))
        with closing(pool):
            calls = (pool.score(function, function.build_arguments(row, response)) for response in responses)
            return [each for [each] in await asyncio.gather(*calls)]

    return asyncio.run(score_all())


def test_an_endless_loop_is_a_0_however_many_tests_there_are_and_however_long_the_queue():
    truth = {"inputs": [""] * 500, "outputs": ["1"] * 500}
    scores = score_in_pool(["import time\nwhile True: time.sleep(1)"] * 5, truth, "reward.timeout=1")
    assert [(each.value, each.failure) for each in scores] == [(0, None)] * 5


def test_a_fault_of_the_sandbox_is_a_failed_sample():
    with json_server(lambda _: (404, {}, {"detail": "Not Found"})) as server:
        [result] = score_in_pool(["print(3)"], SUMS, f"reward.sandbox_fusion.url={server.url}")
    assert "404" in result.failure


@pytest.mark.parametrize("processes", [0, 1])
def test_a_function_that_calls_compute_score_gets_the_settings_of_the_run(tmp_path, processes):
    (tmp_path / "reward.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\nfrom verl_like import rewards\n"
        "def compute_score(**arguments):\n"
        "    on_thread = ThreadPoolExecutor().submit(rewards.compute_score, **arguments).result()\n"
        "    return rewards.compute_score(**arguments) + on_thread\n"
    )
    settings = f"reward.custom_reward_function.path={tmp_path}/reward.py", "reward.code.continuous=false"
    scores = score_in_pool(["print(3)", READ + "print(a + b)"], SUMS, *settings, processes=processes)
    assert [(each.value, each.failure) for each in scores] == [(0, None), (2, None)]
    assert compute_score("apps", "print(3)", SUMS) == 0.25  # The defaults are back.


def save_model_that_writes(directory, programs):
    """Save a model that writes one of the programs, each of which is a token, and then stops."""
    vocab = ["</s>", *programs, *map(str, range(30))]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(vocab)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(directory)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(vocab), eos_token_id=0, **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(torch.eye(16)[[0, *[1] * len(programs), *[0] * 30]])
        model.lm_head.weight.copy_(torch.eye(16)[[1, *[0] * len(programs), *[2] * 30]] * 9)
    model.save_pretrained(directory)
    return str(directory)


def train(directory, model, truths, *overrides):
    rows = [{"data_source": "apps", "prompt": "go", "reward_model": {"ground_truth": truth}} for truth in truths]
    data = write_lines(directory / "code.jsonl", rows)
    settings = f"data.train_files={data}", "data.train_batch_size=2", "reward.custom_reward_function.path=null"
    return Run(directory / "run", model).train(*settings, "rollout.n=8", *overrides)


@pytest.mark.parametrize("continuous", [False, more(True)])
def test_a_run_trains_on_the_scores_of_its_programs(tmp_path, continuous):
    expected = {READ + "print(a + b)": 1, "print(3)": 0.25 * continuous}
    model = save_model_that_writes(tmp_path / "model", expected)
    run = train(tmp_path, model, [SUMS, json.dumps(SUMS)], f"reward.code.continuous={continuous}")
    assert {(sample["output"], sample["score"]) for sample in run.samples(1)} == set(expected.items())
    assert run.metrics[1]["actor/grad_norm"] > 0


def test_a_run_refuses_a_row_without_tests_and_code_without_a_sandbox(tmp_path, monkeypatch):
    model = save_model_that_writes(tmp_path / "model", ["pass"])
    with pytest.raises(UserError, match=r"code\.jsonl.*2.*has no tests"):
        train(tmp_path, model, [SUMS, {"inputs": [], "outputs": []}])
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda _: None)
    bubblewrap._probe.cache_clear()
    with pytest.raises(ConfigError, match=r"(?s)bubblewrap.*reward\.sandbox_fusion\.url"):
        train(tmp_path, model, [SUMS, SUMS])
    with serve_sandbox_fusion() as server:
        run = train(tmp_path, model, [SUMS, SUMS], f"reward.sandbox_fusion.url={server.url}", "rollout.n=2")
    assert [sample["score"] for sample in run.samples(1)] == [0] * 4 and len(server.requests) == 4


def test_prepared_humaneval_and_mbpp_rows_score_their_solutions(tmp_path):
    mbpp = {"text": "Count.", "test_list": ["assert f(a) == 2"], "test_setup_code": "a = [1, 1]\r\n"}
    for name, record, answer in (("humaneval", TASK, f"    return '{SECRET}'"), ("mbpp", mbpp, "f = len")):
        source = write_lines(tmp_path / f"{name}.jsonl", [record | {"task_id": 1}])
        convert = runpy.run_path(ROOT / f"examples/data_preprocess/{name}.py")["convert"]
        [path] = prepare(str(source), tmp_path / name, convert, {"test": "test"})
        [row] = pd.read_parquet(path).to_dict("records")
        truth = row["reward_model"]["ground_truth"]
        assert [compute_score(row["data_source"], text, truth) for text in (answer, "f = str")] == [1, 0]
