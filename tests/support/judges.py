"""A rubric, a judge's replies and a tiny reward model."""

import asyncio
import json
import re

import torch
import transformers

from tests.support import tiny
from verl_like.config.files.documents import read_document
from verl_like.config.sections.rewards import JudgeConfig
from verl_like.data.location import RowLocation
from verl_like.data.rows import Row
from verl_like.rewards.judge import Judge
from verl_like.rewards.rubric import Rubric

RUBRIC = """\
version: 2
scale: 4
criteria:
  - {name: right, description: It is correct., weight: 3}
  - {name: short, description: It is brief.}
  - {name: rude, description: It insults the reader., weight: -2}
"""
ROW = Row(RowLocation("file", 0), "Why?", "source", "because", {})
ITS_OWN = (
    "{% for m in messages %}{{ m.role }} {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}x{% endif %}"
)


def save_classifier(path, family, labels):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=40, pad_token_id=tiny.EOS, num_labels=labels, initializer_range=0.2, **shape
    )
    torch.manual_seed(0)
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_config(config).eval(),
        tiny.tokenizer(ITS_OWN),
    )
    if family == "bert":
        tokenizer = transformers.BertTokenizer(
            {
                word: at
                for at, word in enumerate(
                    ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", *"abcdefgh", *(f"##{c}" for c in tiny.LETTERS[:26])]
                )
            }
        )
    else:
        tokenizer.add_tokens(["user", "assistant"])  # Another vocabulary than the actor's.
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return model, tokenizer


def drop_control_tokens(text):
    """Return a tiny policy's response as a judge or a reward model gets it."""
    return re.sub("|".join(tiny.SPECIAL), "", text)


def completion(content):
    return (
        200,
        {},
        {"choices": [{"message": {"content": content if isinstance(content, str) else json.dumps(content)}}]},
    )


def answer_in(request):
    return json.loads(request.body["messages"][1]["content"])["answer"]


def verdict(request):
    return completion({"right": len(answer_in(request)) % 5, "short": 4, "rude": 1})


def judged(rubric, url, answers, **settings):
    async def ask():
        judge = Judge(JudgeConfig(url=f"{url}/v1", model="m", **settings), read_document(rubric, "", Rubric))
        try:
            return await asyncio.gather(*(judge.score(ROW, answer) for answer in answers)), judge.take_counts()
        finally:
            await judge.close()

    return asyncio.run(ask())
