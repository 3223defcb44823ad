"""A model's gradients on a batch."""

import torch


def gradients(output, inputs):
    return torch.autograd.grad(
        (output * torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)).sum(), inputs
    )
