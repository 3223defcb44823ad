"""Sends one order note to `verl-like serve`, with the training prompt and the schema, and prints the answer.

python examples/orders/ask.py http://127.0.0.1:8000 SYSTEM_PROMPT NOTE
"""

import json
import sys
from pathlib import Path

import httpx2

url, system, note = sys.argv[1:]
schema = json.loads(Path(__file__).with_name("schema.json").read_text())
request = {
    "model": "orders",
    "messages": [{"role": "system", "content": system}, {"role": "user", "content": note}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}},
    "temperature": 0,
    "max_tokens": 48,
}
reply = httpx2.post(f"{url}/v1/chat/completions", json=request, timeout=120, trust_env=False).raise_for_status()
print(f"{note}\n-> {reply.json()['choices'][0]['message']['content']}")
