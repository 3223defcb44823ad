"""What data.instruction and data.system_prompt add to every prompt."""

from verl_like.chat.messages import Messages, as_messages


def add_instruction(prompt: str | Messages, instruction: str) -> str | Messages:
    """End the last user message with the instruction, after a space unless that starts with its own."""
    if isinstance(prompt, str):
        return prompt + instruction if instruction[0].isspace() else f"{prompt} {instruction}"
    last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=None)
    if last is None:
        raise ValueError("its prompt has no user's message to add data.instruction to.")
    content = add_instruction(prompt[last]["content"], instruction)
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]


def set_system_prompt(prompt: str | Messages, system_prompt: str) -> Messages:
    """Start the prompt with this system message, in place of its own. Plain text becomes the user's message."""
    first, *others = as_messages(prompt)
    is_replaced = first["role"] in ("system", "developer") and "images" not in first
    return [{"role": "system", "content": system_prompt}, *([] if is_replaced else [first]), *others]
