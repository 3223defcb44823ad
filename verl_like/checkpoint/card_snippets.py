"""The code in a model card: Python for plain Transformers and PEFT, and a request to `verl-like serve`.

Text from a lineage reaches them only as a literal on one line, so it can neither run nor end the code's fence.
"""

import json
import keyword
import re
import shlex
from typing import Any

from verl_like.chat.messages import IMAGE_TAG
from verl_like.checkpoint.lineage import Lineage, Loader, TrainingPrompt

_PATH_LINE = 'path = "."  # The folder with this card.'
_SERVE_COMMAND = "verl-like serve model.path="
_QUESTION, _RESPONSE = "Your text here", "The response to score"
# With two slashes it is no name on the Hub, so that nothing loads a stranger's model in the base's place.
_LOCAL_BASE_PREFIX = "path/to/"


class _Code(str):
    """An expression among the values that `_format_literal` writes."""


def name_local_base(name: str) -> str:
    """Return what a card and a pushed adapter's config say in place of the path of a local base model."""
    return _LOCAL_BASE_PREFIX + name


def is_local_base(adapter_config: dict[str, Any]) -> bool:
    """Whether an exported adapter's base is a model that the user must supply."""
    return str(adapter_config.get("base_model_name_or_path")).startswith(_LOCAL_BASE_PREFIX)


def point_at_repository(card: str, repo_id: str) -> str:
    """Return a card whose code loads the model from the Hub, and not from the card's own folder."""
    lines = {_PATH_LINE: f"path = {_format_literal(repo_id)}", f"{_SERVE_COMMAND}.": _SERVE_COMMAND + repo_id}
    return "\n".join(lines.get(line, line) for line in card.split("\n"))


def render_python(lineage: Lineage, adapter_config: dict[str, Any] | None) -> str:
    """Return a program that loads the model or its adapter, and prompts it as training did."""
    loader, prompt = lineage.loader, lineage.prompt or TrainingPrompt(is_chat=True, max_new_tokens=0)
    reader, reader_class = ("processor", "AutoProcessor") if prompt.has_images else ("tokenizer", "AutoTokenizer")
    trust = {"trust_remote_code": True} if loader.needs_remote_code else {}
    generates = can_generate(loader)
    imports = [
        *(["import torch"] if lineage.prompt and not (prompt.is_chat or _is_tokenized_plainly(prompt, loader)) else []),
        *(["from peft import PeftModel"] if adapter_config else []),
        *(["from PIL import Image"] if prompt.has_images else []),
        f"from transformers import {loader.auto_class}, {reader_class}",
    ]
    loading = [_PATH_LINE, f"{reader} = {_format_call(f'{reader_class}.from_pretrained', 'path', **trust)}"]
    if adapter_config:
        revision = {"revision": adapter_config["revision"]} if adapter_config.get("revision") else {}
        base = _format_call(
            f"{loader.auto_class}.from_pretrained", "base_path", **revision | loader.base_config | trust
        )
        remark = "  # Change this." if is_local_base(adapter_config) else ""
        loading += [
            f"base_path = {_format_literal(adapter_config.get('base_model_name_or_path'))}{remark}",
            f"base = {base}",
            "model = PeftModel.from_pretrained(base, path)",
        ]
    else:
        loading.append(f"model = {_format_call(f'{loader.auto_class}.from_pretrained', 'path', **trust)}")
    if not lineage.prompt:
        return _join(imports, loading)
    variables = [
        *([f"question = {_format_literal(_QUESTION)}"] if prompt.takes_text else []),
        *([] if generates else [f"response = {_format_literal(_RESPONSE)}"]),
    ]
    if prompt.has_images:
        count = (prompt.before + prompt.after).count(IMAGE_TAG)
        files = ["image.png"] if count == 1 else [f"image{number + 1}.png" for number in range(count)]
        variables.append(f'images = [Image.open(file).convert("RGB") for file in {_format_literal(files)}]')
    encoding = _encode_chat(prompt, loader, reader) if prompt.is_chat else _encode_plain_text(prompt, loader)
    return _join(imports, loading, [*variables, *encoding], _run_model(prompt, loader, reader))


def render_request(prompt: TrainingPrompt) -> str:
    """Return the shell commands that serve the model, and that send it the training prompt."""
    text = prompt.before + (_QUESTION if prompt.takes_text else "") + prompt.after
    body: dict[str, Any] = {"prompt": text}
    if prompt.is_chat:
        messages = [*prompt.leading_messages, {"role": "user", "content": text}, *prompt.trailing_messages]
        body = {"messages": messages, "tools": prompt.tools, "chat_template_kwargs": prompt.template_kwargs}
    body = {name: value for name, value in (body | {"stop": prompt.stop}).items() if value}
    body |= {"max_tokens": prompt.max_new_tokens, "temperature": 0}
    route = "chat/completions" if prompt.is_chat else "completions"
    fields = ",\n".join(f"  {_to_json(name)}: {_to_json(value)}" for name, value in body.items())
    command = shlex.join(["curl", f"http://127.0.0.1:8000/v1/{route}", "-H", "Content-Type: application/json"])
    return f"{_SERVE_COMMAND}.\n\n{command} -d @- <<'EOF'\n{{\n{fields}\n}}\nEOF"


def can_generate(loader: Loader) -> bool:
    """Whether a model is a language model, and not a reward model or a critic."""
    return not loader.auto_class.endswith("Classification")


def _is_reward_model(loader: Loader) -> bool:
    return loader.auto_class == "AutoModelForSequenceClassification"


def _is_tokenized_plainly(prompt: TrainingPrompt, loader: Loader) -> bool:
    return prompt.start_ids is None and not _is_reward_model(loader)


def _encode_chat(prompt: TrainingPrompt, loader: Loader, reader: str) -> list[str]:
    messages = [*prompt.leading_messages, {"role": "user", "content": _build_content(prompt)}]
    messages += prompt.trailing_messages
    defaults = {"add_generation_prompt": not prompt.template_kwargs.get("continue_final_message")}
    options = defaults | prompt.template_kwargs | ({"tools": prompt.tools} if prompt.tools else {})
    if _is_reward_model(loader):
        content = [{"type": "text", "text": _Code("response")}] if prompt.has_content_parts else _Code("response")
        messages.append({"role": "assistant", "content": content})
        options = {name: value for name, value in options.items() if name != "continue_final_message"}
        options["add_generation_prompt"] = False
    render = _format_call(f"{reader}.apply_chat_template", "messages", **options | {"tokenize": False})
    # A critic reads the tokens of a prompt and of a response that was sampled after it.
    text = "prompt" if can_generate(loader) or _is_reward_model(loader) else "prompt + response"
    images = {"images": _Code("images"), **prompt.processor_kwargs} if prompt.has_images else {}
    arguments = images | {"add_special_tokens": False, "return_tensors": "pt"}
    return [
        "messages = [",
        *(f"    {_format_literal(message)}," for message in messages),
        "]",
        f"prompt = {render}",
        f"inputs = {_format_call(reader, f'text={text}' if images else text, **arguments)}.to(model.device)",
    ]


def _build_content(prompt: TrainingPrompt) -> Any:
    """The content of the user's message: an expression of `question`, or the parts that hold it."""
    if not (prompt.has_images or prompt.has_content_parts):
        return _concatenate(prompt.before, prompt.takes_text, prompt.after)
    before, after = (text.split(IMAGE_TAG) if prompt.has_images else [text] for text in (prompt.before, prompt.after))
    texts = [*before[:-1], _concatenate(before[-1], prompt.takes_text, after[0]), *after[1:]]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]


def _concatenate(before: str, has_question: bool, after: str) -> str:
    if not has_question:
        return before + after
    terms = (before and _format_literal(before), "question", after and _format_literal(after))
    return _Code(" + ".join(filter(None, terms)))


def _encode_plain_text(prompt: TrainingPrompt, loader: Loader) -> list[str]:
    lines = [f"prompt = {_format_literal(_concatenate(prompt.before, prompt.takes_text, prompt.after))}"]
    text = "prompt" if can_generate(loader) else "prompt + response"
    if _is_tokenized_plainly(prompt, loader):
        return [*lines, f'inputs = tokenizer({text}, return_tensors="pt").to(model.device)']
    ids = f"tokenizer.encode({text})"
    if prompt.start_ids is not None:
        ids = f"{prompt.start_ids} + tokenizer.encode({text}, add_special_tokens=False)"
    if _is_reward_model(loader):
        ids += " + [tokenizer.eos_token_id]"
    return [*lines, f"ids = {ids}", 'inputs = {"input_ids": torch.tensor([ids], device=model.device)}']


def _run_model(prompt: TrainingPrompt, loader: Loader, reader: str) -> list[str]:
    if _is_reward_model(loader):
        return ["score = model(**inputs).logits[0, 0].item()", "print(score)"]
    if not can_generate(loader):
        return ["values = model(**inputs).logits[0, :, 0].tolist()  # Of the state after each token.", "print(values)"]
    options: dict[str, Any] = {"max_new_tokens": prompt.max_new_tokens, "do_sample": False}
    if loader.has_repetition_penalty:
        options["repetition_penalty"] = 1.0
    if prompt.stop:
        tokenizer = "processor.tokenizer" if prompt.has_images else "tokenizer"
        options |= {"stop_strings": prompt.stop, "tokenizer": _Code(tokenizer)}
    return [
        f"output = {_format_call('model.generate', '**inputs', **options)}",
        f'answer = {reader}.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)',
        "print(answer)",
    ]


def _format_call(function: str, first_argument: str, /, **options: Any) -> str:
    arguments = [
        f"{name}={_format_literal(value)}"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        else f"**{_format_literal({name: value})}"
        for name, value in options.items()
    ]
    return f"{function}({', '.join([first_argument, *arguments])})"


def _format_literal(value: Any) -> str:
    """Write a JSON value as Python, on one line."""
    if isinstance(value, _Code):
        return value
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_format_literal(name)}: {_format_literal(each)}" for name, each in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_literal, value)) + "]"
    if not isinstance(value, str):
        return repr(value)
    text = repr(value)
    if text.startswith("'") and '"' not in value:
        text = f'"{text[1:-1]}"'
    return text.replace("```", r"\x60\x60\x60")


def _to_json(value: Any) -> str:
    """Write a value as JSON on one line, with an escape for each character that does not print."""
    text = json.dumps(value, ensure_ascii=False).replace("```", r"\u0060" * 3)
    return re.sub(r"[^ -~]", lambda match: match[0] if match[0].isprintable() else json.dumps(match[0])[1:-1], text)


def _join(*paragraphs: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs)
