"""The backend of the server's chat APIs: it renders each request afresh, and samples from the served model."""

import secrets
from functools import partial

from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import TurnParser, get_turn_parser
from verl_like.chat.wire.choices import build_choice, configure_template, render_chat_prompt
from verl_like.chat.wire.fields import NO_FORCED_CALLS, build_refusal
from verl_like.chat.wire.response_store import ResponseStore
from verl_like.chat.wire.types import ChatReply, ChatRequest
from verl_like.errors import RequestError
from verl_like.serving.model import ServedModel
from verl_like.serving.sampling import sample, tokenize_prompt

_MAX_STORED_BYTES = 2**25  # Of the conversations that `previous_response_id` can continue.


class ServedChat:
    """The `ChatBackend` of a served model."""

    def __init__(self, model: ServedModel) -> None:
        self.name = model.name
        self.responses = ResponseStore(_MAX_STORED_BYTES)
        self._model = model

    async def complete(self, request: ChatRequest) -> ChatReply:
        """Sample `request.n` turns."""
        if request.requires_tool_call:
            raise build_refusal("A tool_choice that requires a call", NO_FORCED_CALLS)
        model = self._model
        template = configure_template(model.template, request)
        prompt_ids = self._encode_prompt(template, request)
        parser = get_turn_parser(template, model.tool_call_format)
        if request.constraint:
            _check_is_constrainable(request, parser)
        if request.tools:
            parser.check()
        max_tokens = request.max_tokens or max(model.max_length - len(prompt_ids), 1)
        with model.admit(request.n):
            generations = await sample(model, request, [prompt_ids], max_tokens, request.stop)
        draw_number = partial(secrets.randbits, 32)
        choices = [
            build_choice(
                template,
                parser,
                request,
                each.token_ids,
                list(each.log_probs),
                each.finish_reason,
                model.stop_ids,
                draw_number,
            )
            for each in generations
        ]
        return ChatReply(id=secrets.token_hex(16), model=self.name, choices=choices, prompt_tokens=len(prompt_ids))

    def count_tokens(self, request: ChatRequest) -> int:
        """Count the tokens of the request's prompt."""
        self._model.check_name(request.model)
        return len(self._encode_prompt(configure_template(self._model.template, request), request))

    def _encode_prompt(self, template: ChatTemplate, request: ChatRequest) -> list[int]:
        if any("images" in message for message in request.messages):
            raise build_refusal("An image", "The server reads text alone.")
        try:
            text, _ = render_chat_prompt(template, request.messages, request.tools)
        except ValueError as error:
            raise RequestError(f"Cannot read the messages: {error}") from None
        return tokenize_prompt(self._model, text, is_plain=False)


def _check_is_constrainable(request: ChatRequest, parser: TurnParser) -> None:
    """Refuse a constraint where the model must write something else first, since it holds from the first token."""
    if request.tools:
        raise build_refusal(
            "Constrained decoding with tools", "The model could call none of them. Set tool_choice to none."
        )
    if parser.opens_reasoning:
        raise build_refusal(
            "Constrained decoding where the chat template has the model reason first",
            'Turn the reasoning off, as chat_template_kwargs={"enable_thinking": false} may.',
        )
