"""The reference implementation for every comparison: plain Transformers, one sequence at a time."""

from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
import transformers

_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}


@dataclass(frozen=True)
class Precision:
    """A compute dtype, and how far a tiny model's results in it may be from float32's."""

    dtype: str
    log_prob: float  # Of any one token.
    gradient: float  # Relative to its norm.
    rounding: float  # The relative error of a weight.

    def changes_to(self, family):
        """Return config overrides. In bfloat16 a token takes every expert, or rounding would change its route."""
        every_expert = {
            "qwen3_moe": {"num_experts_per_tok": 4},
            "minimax": {"num_experts_per_tok": 4},
            "afmoe": {"num_experts_per_tok": 4},
            "deepseek_v3": {"num_experts_per_tok": 8, "n_group": 1},
        }
        return every_expert.get(family, {}) if self.rounding else {}


PRECISIONS = {"float32": Precision("float32", 1e-4, 1e-3, 0), "bfloat16": Precision("bfloat16", 0.5, 0.1, 2**-8)}


def load(path, **config):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **_PLAIN, **config).eval()


def load_critic(path, **config):
    return transformers.AutoModelForTokenClassification.from_pretrained(path, **_PLAIN, **config).eval()


def load_reward_model(path, **config):
    return transformers.AutoModelForSequenceClassification.from_pretrained(path, **_PLAIN, **config).eval()


def logits(model, prompt, response):
    """Return the logits that predict the response, `[len(response), vocab_size]`."""
    return model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]


def log_probs(model, prompt, response, temperature=1.0):
    return (logits(model, prompt, response) / temperature).log_softmax(-1)[range(len(response)), response]


def entropy(model, prompt, response, temperature=1.0):
    return torch.distributions.Categorical(logits=logits(model, prompt, response) / temperature).entropy()


def aggregate(terms, mode, divisor=1):
    """Reduce per-token losses by a `loss_agg_mode`. `terms` has a tensor for each sequence, of its unmasked tokens."""
    terms = [sequence for sequence in terms if len(sequence)]
    total = sum(sequence.sum() for sequence in terms)
    return {
        "token-mean": total / sum(map(len, terms)),
        "token-sum": total,
        "seq-mean-token-sum": total / len(terms),
        "seq-mean-token-mean": sum(sequence.mean() for sequence in terms) / len(terms),
        "seq-mean-token-sum-norm": total / len(terms) / divisor,
    }[mode]


def gradient(model, loss):
    """Return the gradient of each trainable parameter, by name."""
    names, parameters = zip(*(pair for pair in model.named_parameters() if pair[1].requires_grad), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))


def saved_gradient(role_directory, like):
    """Read the last step's gradient from a checkpoint: with beta1 = 0 and no clipping, it is Adam's first moment."""
    state = {"optimizer": {"exp_avg": {name: torch.zeros_like(value) for name, value in like.items()}}}
    dcp.load(state, checkpoint_id=role_directory / "state", no_dist=True)
    return state["optimizer"]["exp_avg"]


def stored_tensors(role_directory):
    """Read every tensor of a checkpoint's state, unsharded."""
    entries = dcp.FileSystemReader(role_directory / "state").read_metadata().state_dict_metadata.items()
    state = {
        name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in entries if hasattr(each, "size")
    }
    dcp.load(state, checkpoint_id=role_directory / "state", no_dist=True)
    return state


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).norm().item()


def assert_same_gradient(actual, expected, tolerance=1e-3):
    """Compare two gradients as vectors, which is stricter than comparing their norms."""
    assert norm(expected) > 1e-4
    assert norm({name: actual[name] - expected[name] for name in expected}) < tolerance * norm(expected)
    for name, part in expected.items():  # A small tensor's error would be lost in the whole.
        assert (actual[name] - part).norm() < tolerance * (10 * part.norm() + norm(expected) / 100), name
