"""Time a training step of the transformer and the ResNet beside the same under `torch.compile`.

    python scripts/compare_torch_training.py

It needs the `test` extra and PyTorch. Both sides take turns in one process.
"""

import statistics
import time

import jax
import torch
from jax_programs.flax_models import SUITE
from torch import nn
from torch.nn import functional

import jaxgraph

TURNS, STEPS = 4, 5


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, 1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, 1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Stage(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()

        def layer(channels):
            return nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width, 1e-6), nn.ReLU()

        self.first = nn.Sequential(*layer(before))
        self.rest = nn.Sequential(*layer(width), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, x):
        x = self.first(x)
        return functional.max_pool2d(functional.relu(x + self.rest(x)), 2)


def transformer():
    blocks = (Block(256, 4) for _ in range(4))
    ends = nn.LayerNorm(256, 1e-6), nn.Linear(256, 1000)
    return nn.Sequential(nn.Embedding(1000, 256), *blocks, *ends), torch.randint(1000, (2, 512))


def resnet():
    stages = Stage(3, 32), Stage(32, 64), Stage(64, 128)
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    layout = {"memory_format": torch.channels_last}
    return model.to(**layout), torch.randn(32, 3, 32, 32).to(**layout)


def torch_step(model, x):
    labels = torch.randint(10, model(x).shape[:-1]).flatten()
    optimiser = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9, fused=True)
    loss = torch.compile(lambda: functional.cross_entropy(model(x).flatten(0, -2), labels))

    def step():
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def our_step(function, arguments):
    compiled = jaxgraph.jit(function)
    return lambda: jax.block_until_ready(compiled(*arguments))


def medians_ms(steps) -> list[float]:
    """A turn starts with an untimed step, by whose end the other side's threads have gone idle."""
    samples = [[] for _ in steps]
    for _ in range(TURNS):
        for step, times in zip(steps, samples, strict=True):
            step()
            for _ in range(STEPS):
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e3 for times in samples]


def main() -> None:
    print("| Training step | `torch.compile`, ms | jaxgraph, ms | Speedup |\n|---|--:|--:|--:|")
    for build in (transformer, resnet):
        steps = torch_step(*build()), our_step(*SUITE[f"{build.__name__}-train"]())
        theirs, ours = medians_ms(steps)
        print(
            f"| {build.__name__} | {theirs:.0f} | {ours:.0f} | {theirs / ours:.2f}x |", flush=True
        )


if __name__ == "__main__":
    main()
