"""Settings with which a tiny random model calls tools."""

from tests.support.runs import WORDS
from tests.support.scripted import call

CALLS = (*(call("echo", text=word) for word in WORDS[:6]), call("absent"), "<tool_call>{</tool_call>")
TEMPLATE = (
    "<s>{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}"
    "{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}</s>{% endfor %}<bot>"
)
STOPS = f"rollout.stop_token_ids={list(range(5, 14))}"  # So that turns are short.
LONG = [STOPS, "data.max_response_length=70", "rollout.temperature=1.5"]
