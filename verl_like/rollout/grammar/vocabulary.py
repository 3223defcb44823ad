"""A model's vocabulary as llguidance reads it: the bytes that each token adds to a response."""

from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from verl_like.chat.token_bytes import get_token_bytes


class Vocabulary:
    """The tokens of a Transformers tokenizer, for an LM head of `size` rows.

    Special tokens and the head's spare rows have no bytes, so no grammar allows them. llguidance's own EOS is one more
    token, past the head: which tokens end a response is each request's to say.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.size = size
        self._tokenizer = tokenizer
        lead = tokenizer.tokenize("a")
        self.drops_first_space = _drops_first_space(tokenizer, lead)
        # These four are what TokenizerWrapper reads.
        self.tokens = [*_list_token_bytes(tokenizer, size, lead), b"<end>"]
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, size, [size]
        self._token_by_bytes = {piece: token for token, piece in enumerate(self.tokens[:size]) if piece}
        self._max_token_bytes = max(map(len, self.tokens))
        self.ll_tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces, such as a property's name, the way that the model knows it."""
        anchor = "\n" if self.drops_first_space else ""  # It takes the space that such a tokenizer puts first.
        encoded = self._tokenizer.encode(anchor + text.decode(errors="replace"), add_special_tokens=False)
        token_ids: list[int] = []
        rest = text
        for token in reversed(encoded):
            # The tokenizer may also have normalized the text, or found a special token in it.
            if not (token < self.size and self.tokens[token] and rest.endswith(self.tokens[token])):
                break
            token_ids.append(token)
            rest = rest.removesuffix(self.tokens[token])
        return self._tokenize_greedily(rest) + token_ids[::-1]

    def _tokenize_greedily(self, text: bytes) -> list[int]:
        """Take the longest token each time. A byte that no token has becomes EOS, which the grammar then refuses."""
        token_ids = []
        while text:
            prefixes = (text[:length] for length in range(min(len(text), self._max_token_bytes), 0, -1))
            piece = next(filter(self._token_by_bytes.__contains__, prefixes), text[:1])
            token_ids.append(self._token_by_bytes.get(piece, self.eos_token_id))
            text = text[len(piece) :]
        return token_ids


def _drops_first_space(tokenizer: Any, lead: list[str]) -> bool:
    """Whether decoding drops the space that starts a text, as it does for SentencePiece."""
    decode, spaced = tokenizer.convert_tokens_to_string, tokenizer.tokenize("a a")[len(lead) :]
    return decode(lead + spaced) == f"{decode(lead)} {decode(spaced)}"


def _list_token_bytes(tokenizer: Any, size: int, lead: list[str]) -> list[bytes]:
    """Decode each token behind the tokens `lead`, so that it keeps any space that it starts with."""
    special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    special_ids.update(tokenizer.all_special_ids)
    lead_length = len(tokenizer.convert_tokens_to_string(lead))
    pieces = [b""] * size
    for name, token in tokenizer.get_vocab().items():
        if token < size and token not in special_ids:
            piece = get_token_bytes(tokenizer, token, tokenizer.convert_tokens_to_string([*lead, name])[lead_length:])
            if b"\xff" not in piece:  # UTF-8 has no such byte, and llguidance marks special tokens with it.
                pieces[token] = piece
    return pieces
