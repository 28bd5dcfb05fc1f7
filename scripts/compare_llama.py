"""Tokens a second beside llama.cpp, for SmolLM2-135M with f32 and with 4-bit weights.

    pip install 'jaxgraph[torch]' transformers llama-cpp-python gguf
    python scripts/compare_llama.py FOLDER

FOLDER keeps the models' files. Each side reads a prompt of 256 tokens, and decodes after 512, in a
process of its own, on all cores that it may use. The best of the rounds is kept.

Both take 4-bit weights in blocks of 32, and an output matrix of 8 bits. llama.cpp has its scales
and its cache in f16, and rounds the activations to 8 bits. Here all three stay in f32.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, PAST, STEPS, BLOCK = 256, 512, 64, 32


def write_onnx(full, small):
    import generate
    import onnx

    if not full.exists():
        generate.export(MODEL, full)
    model = onnx.load(full)
    graph = model.graph
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in weights:  # the tied output matrix
            weights[node.output[0]] = weights[node.input[0]].T
        if node.op_type == "MatMul" and np.ndim(weights.get(node.input[1])) == 2:
            name, bits = node.input[1], 8 if node.output[0] == "logits" else 4
            depth, columns = weights[name].shape
            arrays = dict(
                zip(
                    (f"{name}:codes", f"{name}:scales"),
                    quantized(weights[name].T, bits),
                    strict=True,
                )
            )
            graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in arrays.items())
            sizes = {"K": depth, "N": columns, "bits": bits, "block_size": BLOCK}
            inputs = [node.input[0], *arrays]
            node.CopyFrom(
                onnx.helper.make_node(
                    "MatMulNBits", inputs, node.output, domain="com.microsoft", **sizes
                )
            )
    read = {name for node in graph.node for name in node.input}
    kept = [x for x in graph.initializer if x.name in read]
    del graph.initializer[:]
    graph.initializer.extend(kept)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, small)


def quantized(weights, bits):
    blocks, middle = weights.reshape(len(weights), -1, BLOCK), 1 << bits - 1
    scales = np.abs(blocks).max(-1, keepdims=True, initial=1e-20) / (middle - 1)
    codes = (np.rint(blocks / scales) + middle).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes, scales.ravel()


def write_gguf(full, small):
    """The same shapes with random weights, which take as long."""
    import gguf
    import llama_cpp
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(MODEL)
    width, hidden, words = config.hidden_size, config.intermediate_size, config.vocab_size
    key_width = width // config.num_attention_heads * config.num_key_value_heads
    file, rng = gguf.GGUFWriter(full, "llama"), np.random.default_rng(0)
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(width)
    file.add_feed_forward_length(hidden)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_vocab_size(words)
    file.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))]
    file.add_token_list(tokens + [f"t{n}" for n in range(words - len(tokens))])
    layer = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    layer |= dict.fromkeys(("attn_q", "attn_output"), (width, width))
    layer |= dict.fromkeys(("attn_k", "attn_v"), (key_width, width))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)) | {"ffn_down": (width, hidden)}
    shapes = {"token_embd": (words, width), "output_norm": (width,)}
    for n in range(config.num_hidden_layers):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        file.add_tensor(f"{name}.weight", rng.standard_normal(shape, np.float32) / 30)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    llama_cpp.llama_model_quantize(bytes(full), bytes(small), options)


def with_llama(path):
    import llama_cpp

    threads = len(os.sched_getaffinity(0))
    model = llama_cpp.Llama(
        str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def run(count, after):
        model.n_tokens = after
        model.eval(list(range(count)))

    return run


def with_jaxgraph(path):
    import jaxgraph

    graph = jaxgraph.load(path)
    pasts = (tensor.name for tensor in graph.inputs if tensor.name.startswith("past"))
    program = jaxgraph.compile(graph, state={x: x.replace("past", "present") for x in pasts})

    def run(count, after):
        if after:
            program.rewind(after)
        else:
            program.reset_state()
        np.asarray(program({"ids": np.arange(count)[None]})["logits"])

    return run


def speeds(run):
    """Of prompts and of decoding."""

    def seconds(count, after):
        start = time.perf_counter()
        run(count, after)
        return time.perf_counter() - start

    prompt = statistics.median([seconds(PROMPT, 0) for _ in range(6)][1:])
    for after in range(PROMPT, PAST, PROMPT):
        run(PROMPT, after)
    return PROMPT / prompt, 1 / statistics.median(seconds(1, PAST + n) for n in range(STEPS))


def measure(path):
    return speeds((with_llama if path.suffix == ".gguf" else with_jaxgraph)(path))


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for suffix, write in ((".gguf", write_gguf), (".onnx", write_onnx)):
        if not (small := args.folder / f"4-bit{suffix}").exists():
            alone(write, args.folder / f"f32{suffix}", small)
    print(f"{'tokens a second':18}{'llama.cpp':>10}{'jaxgraph':>10}{'ratio':>8}")
    for weights in ("f32", "4-bit"):
        paths = [args.folder / f"{weights}{suffix}" for suffix in (".gguf", ".onnx")]
        rounds = [[alone(measure, path) for path in paths] for _ in range(args.rounds)]
        for what, (theirs, ours) in zip(("prompt", "decoding"), np.max(rounds, 0).T, strict=True):
            print(
                f"{f'{weights} {what}':18}{theirs:10.1f}{ours:10.1f}{ours / theirs:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
