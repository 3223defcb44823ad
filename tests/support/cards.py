"""Reading a model card as its reader does: running its code, parsing its header, and searching the files beside it."""

import contextlib
import json
import re

from huggingface_hub import ModelCard

from verl_like import load_config
from verl_like.checkpoint.export import export

# Unlike the tiny models' own, it tells roles apart, and reads an argument.
TEMPLATE = (
    "<s>{% if mood is defined %}{{ mood }}{% endif %}{% for m in messages %}{% if m['role'] == 'assistant' %}<bot>"
    "{{ m['content'] }}</s>{% else %}<user>{{ m['role'][0] }} {{ m['content'] }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)


def export_to(output, checkpoint, *settings):
    return export(load_config([f"export.checkpoint={checkpoint}", f"export.output={output}", *settings]))


def read_card(directory):
    return (directory / "README.md").read_text()


def read_metadata(directory):
    return ModelCard.load(directory / "README.md").data


def read_stages(directory):
    return json.loads((directory / "lineage.json").read_text())["stages"]


def find_code(card, language):
    [code] = re.findall(rf"(?ms)^```{language}\n(.*?)^```$", card)
    return code


def run_snippet(directory, card=None, **filled_in):
    """Run a card's Python in its folder, with the placeholders `filled_in`, and return its variables."""
    code = find_code(card or read_card(directory), "python")
    for name, value in filled_in.items():
        code, count = re.subn(rf"(?m)^{name} = .*$", lambda _, name=name, value=value: f"{name} = {value!r}", code)
        assert count == 1, code
    variables = {}
    with contextlib.chdir(directory):
        exec(code, variables)
    return variables


def read_request(card):
    """Return the route and the body of a card's request to the server."""
    route, body = re.search(r"(?s):8000(\S+) .*?<<'EOF'\n(.*)\nEOF\n", find_code(card, "bash")).groups()
    return route, json.loads(body)


def find_in_files(directory, *texts):
    """Return each file under a directory that holds one of the texts."""
    files = [file for file in directory.rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if any(str(text).encode() in file.read_bytes() for text in texts)]
