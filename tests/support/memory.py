"""A model with every awkward kind of tensor, and readings of host memory."""

import contextlib
import resource
import signal

import torch
from torch import nn


class Awkward(nn.Module):
    def __init__(self, device="cpu", width=64):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(6))
        self.tied = nn.Linear(width, width, bias=False)
        self.register_buffer("fleeting", torch.randn(width), persistent=False)
        self.eight = nn.Parameter(torch.randn(width).to(torch.float8_e4m3fn), requires_grad=False)
        self.requires_grad_(False).to(device)
        self.tied.weight = self.blocks[0].weight
        self.register_buffer("column", self.blocks[1].weight.data[:, 3])
        self.plain = torch.randn(3 * width).to(device)[width : 2 * width]
        self.nested = {"scales": [torch.rand(width).to(device)]}
        self.on_host = torch.tensor(0.5)

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        extras = self.fleeting + self.eight.float() + self.column + self.plain * self.nested["scales"][0]
        return self.tied(x) + extras * self.on_host


def host_memory(field, pid="self"):
    with open(f"/proc/{pid}/smaps_rollup") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


@contextlib.contextmanager
def full_disk():
    """No file can grow past a few bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
