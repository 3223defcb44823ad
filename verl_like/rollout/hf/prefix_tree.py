"""The index of the prefix cache: a radix tree whose edges are KV cache blocks."""

from bisect import bisect_left, insort
from typing import NamedTuple

from verl_like.platforms.kernels import BLOCK_SIZE
from verl_like.prefix import common_prefix_length

TokenIds = tuple[int, ...]
ROOT = -1  # The parent of a sequence's first block.


class PrefixHit(NamedTuple):
    """The blocks that hold a sequence's first `num_tokens`. The last may go on with other tokens."""

    blocks: list[int]
    num_tokens: int


class Node(NamedTuple):
    """What a block holds: the keys and values of `token_ids`, which follow those of `parent`."""

    parent: int
    token_ids: TokenIds  # With fewer than `BLOCK_SIZE`, the block is a leaf.
    prompt_length: int  # Of the request that wrote it.


class RadixTree:
    """Finds the blocks that hold the longest prefix of a sequence, to the token.

    It compares the ids themselves, so there is no hash to collide. An image's ids encode its content.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self._children: dict[int, list[tuple[TokenIds, int]]] = {}  # Each parent's, sorted.

    def insert(self, block: int, node: Node) -> None:
        """Add a block under its parent."""
        self.nodes[block] = node
        insort(self._children.setdefault(node.parent, []), (node.token_ids, block))

    def discard(self, block: int) -> None:
        """Remove a block that has no children, if it is in the tree."""
        if node := self.nodes.pop(block, None):
            siblings = self._children[node.parent]
            del siblings[bisect_left(siblings, (node.token_ids, block))]
            if not siblings:
                del self._children[node.parent]

    def find_child(self, parent: int, token_ids: TokenIds) -> tuple[int, int]:
        """Return the child that starts with the most of these tokens, and how many those are, which may be none."""
        children = self._children.get(parent, [])
        index = bisect_left(children, (token_ids, ROOT))
        if index < len(children) and children[index][0] == token_ids:
            return children[index][1], len(token_ids)
        # In sorted order, the longest common prefix is with a neighbour.
        neighbours = children[max(index - 1, 0) : index + 1]
        matches = [(block, common_prefix_length(held, token_ids)) for held, block in neighbours]
        return max(matches, key=lambda match: match[1], default=(ROOT, 0))

    def match(self, token_ids: TokenIds) -> PrefixHit:
        """Find the longest prefix of these tokens that the tree holds."""
        blocks = []
        block, num_tokens = ROOT, 0
        for start in range(0, len(token_ids), BLOCK_SIZE):
            block, num_common = self.find_child(block, token_ids[start : start + BLOCK_SIZE])
            if num_common:
                blocks.append(block)
                num_tokens += num_common
            if num_common < BLOCK_SIZE:
                break
        return PrefixHit(blocks, num_tokens)
