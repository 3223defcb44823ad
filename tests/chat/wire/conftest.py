"""The chat routes on a real server, in front of a backend that replies from a script."""

import threading
from itertools import count

import pytest
import uvicorn
from starlette.applications import Starlette

from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.routes import build_chat_routes, read_api_key
from verl_like.chat.wire.types import ChatReply, Choice
from verl_like.errors import RequestError
from verl_like.rpc.http_server import bind_socket, get_url

KEY = "a-key-of-this-test"
MAX_BODY_BYTES = 2**16


class ScriptedBackend:
    """Gives the choices or raises the errors of `script` in turn, and then says "Done.". It keeps the requests."""

    name = "policy"

    def __init__(self):
        self.url, self._numbers = "", count()
        self.reset()

    def reset(self):
        self.script, self.requests, self.responses = [], [], ResponseStore()

    def say(self, message, finish_reason=None, **fields):
        finish_reason = finish_reason or ("tool_calls" if "tool_calls" in message else "stop")
        self.script.append(Choice(message=message, finish_reason=finish_reason, token_ids=[1, 2, 3], **fields))

    async def complete(self, request):
        self.requests.append(request)
        while len(self.script) < request.n:
            self.say({"role": "assistant", "content": "Done."})
        choices = [self.script.pop(0) for _ in range(request.n)]
        if isinstance(choices[0], Exception):
            raise choices[0]
        return ChatReply(id=f"reply-{next(self._numbers)}", model=self.name, choices=choices, prompt_tokens=7)

    def count_tokens(self, request):
        return sum(len(message["content"]) for message in request.messages)


@pytest.fixture(scope="package")
def served():
    backend = ScriptedBackend()

    def get_backend(request):
        if (request.path_params["episode"], read_api_key(request)) != ("one", KEY):
            raise RequestError("That is not this episode's key.", 401)
        return backend

    app = Starlette(routes=build_chat_routes("/episodes/{episode}/v1", get_backend, MAX_BODY_BYTES))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with bind_socket("127.0.0.1", 0) as listener:
        listener.listen()
        backend.url = f"{get_url(listener)}/episodes/one/v1"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield backend
        server.should_exit = True
        thread.join()


@pytest.fixture
def backend(served):
    served.reset()
    return served


@pytest.fixture(scope="package")
def openai_client(served):
    # With strict validation, a client refuses a reply or an event that does not match its pydantic type.
    with pytest.importorskip("openai").OpenAI(
        base_url=served.url, api_key=KEY, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="package")
def anthropic_client(served):
    with pytest.importorskip("anthropic").Anthropic(
        base_url=served.url, api_key=KEY, _strict_response_validation=True
    ) as client:
        yield client
