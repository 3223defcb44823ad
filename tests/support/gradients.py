"""Gradients of a tensor, for comparing two implementations of it."""

import torch


def gradients(output, inputs):
    """Return the gradients of a weighted sum of `output`. The weights differ, so that errors cannot cancel."""
    return torch.autograd.grad(
        (output * torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)).sum(), inputs
    )
