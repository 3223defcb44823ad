"""The bodies of error responses, in OpenAI's format and in Anthropic's.

Agents that compact a conversation which is too long know that error by the words added here.
"""

from verl_like.chat.wire.fields import Json
from verl_like.errors import CONTEXT_LENGTH_EXCEEDED, RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def format_openai_error(error: RequestError) -> Json:
    """Return an error in OpenAI's format."""
    message = str(error)
    if error.code == CONTEXT_LENGTH_EXCEEDED:
        message = f"The request is longer than the model's context length: {message}"
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": error.code}}


def format_anthropic_error(error: RequestError) -> Json:
    """Return an error in Anthropic's format, with `code` added."""
    message = f"prompt is too long: {error}" if error.code == CONTEXT_LENGTH_EXCEEDED else str(error)
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}
