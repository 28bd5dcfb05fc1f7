"""Write text with a language model from huggingface.co.

    pip install 'jaxgraph[torch]' transformers
    python examples/generate.py "Why is the sky blue?"

The first run exports the model to an ONNX file in the current folder.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import jaxgraph

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


class Step(torch.nn.Module):
    """From new tokens and the past keys and values, to the next logits and the present ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


@torch.no_grad()
def export(name: str, path: Path) -> None:
    step = Step(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    ids = torch.arange(3)[None]
    _, *past = step(torch.arange(5)[None], [])
    torch.onnx.export(
        step,
        (ids, past),
        path,
        input_names=["ids", *(f"past{n}" for n in range(len(past)))],
        output_names=["logits", *(f"present{n}" for n in range(len(past)))],
        dynamic_shapes=({1: "new"}, [{2: "past"}] * len(past)),
        verbose=False,
    )


def load(path: Path) -> Any:
    graph = jaxgraph.load(path)
    pasts = (tensor.name for tensor in graph.inputs if tensor.name.startswith("past"))
    return jaxgraph.compile(graph, state={x: x.replace("past", "present") for x in pasts})


def generate(program: Any, prompt: list[int], count: int) -> Iterator[int]:
    """The likeliest token, again and again. The keys and values stay inside the program."""
    ids = prompt
    for _ in range(count):
        logits = program({"ids": np.array([ids], np.int64)})["logits"]
        ids = [int(np.asarray(logits).argmax())]
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Write text with a language model.")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", help=f"default: {MODELS[0]}, or else {MODELS[1]}")
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name := args.model or MODELS[0])
    except OSError:
        tokenizer = AutoTokenizer.from_pretrained(name := args.model or MODELS[1])
    if not (path := Path(f"{Path(name).name}.onnx")).exists():
        export(name, path)
    text, times = args.prompt, []
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    for token in generate(load(path), tokenizer.encode(text), args.tokens):
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
        print(tokenizer.decode(token), end="", flush=True)
    if len(times) > 1:
        print(f"\n{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
