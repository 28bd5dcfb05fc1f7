"""`torch.compile(backend="jaxgraph")` against PyTorch. Each export takes about a second."""

import copy
import re
import warnings

import numpy as np
import pytest

import jaxgraph
from jaxgraph.compiler.execution.constants import Constants
from jaxgraph.compiler.execution.executable import Executable
from jaxgraph.compiler.pytorch import writes
from jaxgraph.compiler.pytorch.notices import FallbackWarning

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close


@pytest.fixture(autouse=True)
def told():
    """What the user is told. A test must take each message out, so none falls back unnoticed."""
    torch.compiler.reset()
    torch.manual_seed(0)
    messages = []

    def show(message, category, *_):
        if category is FallbackWarning:
            messages.append(str(message))

    with torch.no_grad(), warnings.catch_warnings(action="always"):
        warnings.showwarning = show
        yield messages
    assert not messages


def spy(monkeypatch, owner, method):
    """The arguments and the result of each call."""
    calls, original = [], getattr(owner, method)

    def recorded(self, *args):
        given = copy.copy(args[0])
        calls.append((given, result := original(self, *args)))
        return result

    monkeypatch.setattr(owner, method, recorded)
    return calls


def compiled(function, **options):
    return torch.compile(function, backend="jaxgraph", **options)


def expect(told, *patterns):
    assert len(told) == len(patterns), told
    for pattern in patterns:
        told.remove(next(message for message in told if re.search(pattern, message)))


def test_tensors_cross_as_they_lie(monkeypatch):
    runs = spy(monkeypatch, Executable, "run")
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).eval()
    model = model.to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 9, 7).contiguous(memory_format=torch.channels_last)
    y = compiled(model)(x)
    assert_close(y, model(x), check_stride=True)
    (taken,), (given,) = (arrays.values() for arrays in runs[-1])
    assert taken.flags.c_contiguous and taken.ctypes.data == x.data_ptr()
    assert given.unsafe_buffer_pointer() == y.data_ptr()


def test_every_change_of_a_weight_is_seen_and_nothing_else_is_packed_again(monkeypatch):
    monkeypatch.setattr("jaxgraph.compiler.pytorch.segment.is_worth_packing", lambda weight: True)
    packings = spy(monkeypatch, Constants, "resolve")
    programs = spy(monkeypatch, Executable, "__init__")

    def make():
        return nn.Sequential(nn.Linear(192, 128), nn.BatchNorm1d(128)).eval()

    model, x = make(), torch.randn(4, 192)
    linear, norm = model
    alias = linear.weight.detach().numpy()
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: linear.weight.mul_(2),
        lambda: linear.weight.data[64, 7].add_(5),
        lambda: np.add.at(alias, (70, 3), 5),
        lambda: F.batch_norm(
            torch.randn(4, 128), norm.running_mean, norm.running_var, training=True
        ),
        lambda: model.load_state_dict(make().state_dict()),
        lambda: setattr(linear.weight, "data", torch.randn(128, 192) / 16),
        lambda: setattr(linear, "bias", nn.Parameter(torch.randn(128))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_close(fast(x), model(x))
        assert len(packings) == count

    other = make()  # Dynamo gives it the same graph
    for each in (other, model, other, model):
        assert_close(compiled(each)(x), each(x))
    assert (len(packings), len(programs)) == (len(changes) + 1, 1)

    for _ in range(8):  # one that never rests becomes an input
        linear.bias.add_(1)
        assert_close(fast(x), model(x))
    assert (len(packings), len(programs)) == (len(changes) + 4, 2)


def test_where_pages_cannot_be_tracked_a_large_matrix_is_an_input(monkeypatch):
    monkeypatch.setattr(writes, "_tracker", lambda process: None)
    packings = spy(monkeypatch, Constants, "resolve")
    model, x = nn.Linear(192, 128), torch.randn(4, 192)
    fast = compiled(model)
    for changed, count in [(x, 1), (model.weight, 1), (model.bias, 2)]:
        changed.data.view(-1)[100] += 1
        assert_close(fast(x), model(x))
        assert len(packings) == count


def test_mutation_and_aliasing_are_as_in_pytorch():
    def function(x, cache, position, strided):
        x.mul_(2)
        cache.index_copy_(0, position, x[:1] + strided[:1])
        made = strided.exp()
        return x.t(), made, made[1:, ::2], made.clone(), strided.clone()

    def arguments():
        torch.manual_seed(1)
        return torch.randn(3, 4), torch.zeros(5, 4), torch.tensor([2]), torch.randn(8, 3)[::2].t()

    ours, theirs = arguments(), arguments()
    got, wanted = compiled(function)(*ours), function(*theirs)
    assert_close((got, ours), (wanted, theirs), check_stride=True)
    for outputs in (got, wanted):
        for n, output in enumerate(outputs):
            output.add_(n + 1)
    assert_close((got, ours), (wanted, theirs))


def test_types_and_an_index_out_of_range():
    def function(table, ids, half, flags):
        return table[ids] * 2, ids * 2**40 + 1, half + 1, ~flags & (ids > 1), ids.sum()

    ids = torch.tensor([3, 0, 2])
    args = [torch.randn(4, 8).bfloat16(), ids, torch.randn(5).half(), ids == 2]
    fast = compiled(function)
    assert_close(fast(*args), function(*args), rtol=0, atol=0)
    ids[0] = 4
    with pytest.raises(IndexError):
        fast(*args)


def test_attention_with_shared_heads_and_a_row_without_keys():
    def function(q, k, v, mask):
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return y.transpose(1, 2).flatten(2) + 1

    q, (k, v) = torch.randn(1, 5, 4, 8).transpose(1, 2), torch.randn(2, 1, 2, 5, 8)
    mask, fast = torch.ones(5, 5, dtype=torch.bool).tril(), compiled(function)
    for _ in range(2):
        assert_close(fast(q, k, v, mask), function(q, k, v, mask))
        mask[:, 0] = False


def test_a_decoder_block_whose_cheap_ops_are_both_repeated_and_stored():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(2, ceil_mode=True)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 8, 2, 2)),
    )
    x = torch.randn(1, 3, 13, 11)
    assert_close(compiled(model)(x), model(x))


def test_the_fast_paths_of_pytorchs_transformer_layers():
    first = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    second = nn.TransformerEncoderLayer(
        8, 2, 16, 0, "gelu", batch_first=True, norm_first=True
    ).eval()

    def function(x, padding, future):
        x = second(first(x, src_key_padding_mask=padding), src_mask=future)
        return first.self_attn(x, x, x, key_padding_mask=padding)

    padding = torch.arange(4) >= torch.tensor([[4], [3], [1], [2]])
    args = torch.randn(4, 4, 8), padding, torch.ones(4, 4, dtype=torch.bool).triu(1)
    assert_close(compiled(function)(*args), function(*args))


def test_dynamic_shapes_are_compiled_up_to_a_limit(told, monkeypatch):
    programs = spy(monkeypatch, Executable, "__init__")

    def function(x, count):
        return x[:, :count].flatten().tanh() / x.shape[0], x.shape[0] * count

    fast = compiled(function, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for rows, count in [(3, 2), (3, 4), (3, 2), (5, 3), (6, 3)]:
            x = torch.randn(rows, 7)
            assert_close(fast(x, count), function(x, count))
    assert len(programs) == 2
    expect(told, "further shapes of the graph .* at .*test_backend.py")


def test_training_mode_keeps_pytorchs_statistics_and_random_numbers(told):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    twin, x = copy.deepcopy(model), torch.randn(4, 6)
    results = []
    for each in (compiled(model), twin):
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_close(*results)
    assert_close(model.state_dict(), twin.state_dict())
    expect(told, "dropout in a Dropout to PyTorch: it draws")


def test_only_the_ops_that_fail_are_left_to_pytorch(told, monkeypatch):
    @torch.library.custom_op("jaxgraph_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    twice.register_fake(torch.empty_like)
    runs = spy(monkeypatch, Executable, "run")

    def function(x):
        y = twice(x.sin()) + 1
        if y.sum() > -100:  # a graph break
            return twice(y)
        return y

    fast, x = compiled(function), torch.randn(3, 4)
    assert_close(fast(x), function(x))
    runs.clear()
    assert_close(fast(x), function(x))
    assert len(runs) == 2
    expect(told, *[r"jaxgraph_tests.twice at .*test_backend.py:\d+ to PyTorch"] * 2)


def test_a_wrong_translation_is_not_used(told, monkeypatch):
    from jaxgraph.compiler.pytorch.stand_ins import STAND_INS

    monkeypatch.setitem(STAND_INS, torch.ops.aten.sin.default, torch.cos)
    x = torch.randn(4)
    assert_close(compiled(lambda x: x.sin())(x), x.sin())
    expect(told, "aten.sin at .* other values")


def test_what_needs_gradients_runs_in_pytorch(told):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3, requires_grad=True)

    def derivatives(module):
        with torch.enable_grad():
            (first,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
            return first, torch.autograd.grad(first.square().sum(), model[0].weight)

    fast = compiled(model)
    for _ in range(2):
        assert_close(derivatives(fast), derivatives(model))
    expect(told, "needs gradients")


def test_from_torch_gives_a_graph_with_a_snapshot_of_the_weights(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 3)

        def forward(self, ids, scale, *, bias):
            hidden = self.embed(ids) * scale
            return self.head(hidden) + bias, hidden

    model, ids, bias = Model(), torch.tensor([[1, 9, 4]]), torch.randn(3)
    graph, wanted = jaxgraph.from_torch(model, ids, 2.0, bias=bias), model(ids, 2.0, bias=bias)
    model.head.weight.zero_()
    assert "head.weight" in [t.name for t in graph.inputs if t.role == "constant"]
    assert jaxgraph.check(graph).status == "PASSED"
    jaxgraph.save(graph, tmp_path / "model.json")
    outputs = jaxgraph.compile(jaxgraph.load(tmp_path / "model.json"))({"ids": ids, "bias": bias})
    assert list(outputs) == ["output.0", "output.1"]
    assert_close([torch.tensor(np.asarray(y)) for y in outputs.values()], list(wanted))


def test_from_torch_refuses_what_no_graph_can_do():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x

    x = torch.ones(2)
    for module, argument, cause in [
        (Branching(), x, "the export fails: .*data-dependent"),
        (nn.Dropout(), x, "aten.dropout .*draws random numbers"),
        (nn.ReLU(), x.to("meta"), "tensors on meta"),
        (torch.relu, x, "expected a torch.nn.Module"),
    ]:
        with pytest.raises(jaxgraph.GraphError, match=cause):
            jaxgraph.from_torch(module, argument)
