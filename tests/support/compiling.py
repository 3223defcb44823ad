"""A backend for `torch.compile` that keeps each graph and generates no code, which is most of Inductor's time."""

import torch

from verl_like import Batch
from verl_like.training.fsdp import compiler


class GraphRecorder(list):
    """The graphs that were compiled. By default each runs through AOTAutograd, as under Inductor."""

    backend = "aot_eager"

    def __call__(self, graph, inputs, options=None):
        self.append(graph)
        return torch._dynamo.lookup_backend(self.backend)(graph, inputs)

    def count_calls(self, name):
        """Count the calls of one of our operators in each graph, those under recomputation included."""
        return [
            sum(f"verl_like.{name}" in str(node.target) for part in graph.modules() for node in part.graph.nodes)
            for graph in self
        ]

    __hash__, __eq__ = object.__hash__, object.__eq__


def record_graphs(monkeypatch):
    """Make the models that are built from now on compile with a new `GraphRecorder`, and return it."""
    monkeypatch.setattr(compiler, "_BACKEND", recorder := GraphRecorder())
    return recorder


def batches_of_many_shapes():
    """Yield batches of one token and of four, as many as the hidden size, unshared ones, and a tree of two levels."""
    for prompts, responses in (
        ([[5]], [[6]]),
        ([[5]], [[6, 7, 8, 9]]),
        ([[5] * 30], [[6, 7, 8]]),
        ([[5, 6], [7], [8, 9, 4]], [[6] * 40, [7, 7], [9] * 17]),
        ([[5, 6, 7]] * 4, [[8, 9, 4, 5], [8, 9, 5, 6], [9, 4, 4], [9, 4, 7, 7, 7]]),
    ):
        batch = Batch.from_token_ids(prompts, responses)
        batch["advantages"] = torch.linspace(1, 2, len(batch))
        yield batch
