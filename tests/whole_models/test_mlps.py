"""A gated MLP is one op, unless that could differ from its module."""

import copy
import pickle

import pytest
from tiny_models import distance, tiny, torch

from paddle_tune.frontend.layers.gated_forward import gated_forward
from paddle_tune.torch import nn
from paddle_tune.torch._shared import shared
from paddle_tune.transformers.mlps import fuse_mlps
from paddle_tune.transformers.quantizing import dequantized

WIDTH, SCALE = 128, 2


@pytest.fixture
def ops(monkeypatch):
    """The names of those that ran."""
    names, call = [], shared.call
    monkeypatch.setattr(shared, "call", lambda op, *given: names.append(op) or call(op, *given))
    return names


def quantized(family="llama", input_format=None, **config):
    torch.manual_seed(0)
    model = tiny(family, hidden_size=WIDTH, head_dim=64, **config).bfloat16()
    for name, parameter in model.named_parameters():
        if ".mlp." in name:  # So that the gates reach the bends of their activations.
            torch.nn.init.normal_(parameter, std=1 if name.endswith("bias") else WIDTH**-0.5)
    return nn.quantize_model(model, input_format=input_format)


def inputs():
    return torch.randn(2, 32, WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"mlp_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"input_format": "fp8"}),
        ("phi3", {}),
    ],
)
def test_it_is_as_accurate_as_its_layers(family, options, ops):
    model, x = quantized(family, **options), inputs()
    exact = dequantized(model).double().model.layers[0].mlp(x.double())
    module = model.model.layers[0].mlp
    ops.clear()
    fused, apart = module(x), type(module).__base__.forward(module, x)
    assert ops[0] == "quantized_mlp" and set(ops[1:]) == {"quantized_gemm"}
    bound = 0.08 if "input_format" in options else 6e-3
    assert distance(fused.double(), exact) < min(1.1 * distance(apart.double(), exact), bound)


def test_a_loaded_or_copied_one_is_fused(tmp_path, ops):
    model, x = quantized(), inputs()
    model.save_pretrained(tmp_path)
    module = nn.from_pretrained(tmp_path).model.layers[0].mlp
    expected = model.model.layers[0].mlp(x)
    for it in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        ops.clear()
        assert distance(it(x), expected) < 5e-3 and ops == ["quantized_mlp"]


def test_compiled_ones_share_a_graph():
    model, x, graphs = quantized(), inputs(), []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(backend=backend, fullgraph=True)
        layer.mlp(x)
    assert len(graphs) == 1 and "quantized_mlp" in graphs[0].code


def test_a_compiled_one_watches_what_was_absent():
    class Optional(torch.nn.Module):
        def forward(self, x):
            gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
            out = self.down_proj(self.activation_fn(gate) * up)
            return out if self.last is None else self.last(out)

    module, x, graphs = Optional(), inputs(), []
    module._modules, module.last = quantized("phi3").model.layers[0].mlp._modules, None
    fuse_mlps(module)
    module.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    module(x)
    module.last = torch.nn.ReLU()
    assert module(x).min() == 0
    assert ["quantized_mlp" in it.code for it in graphs] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda it, _: it.gate_proj.register_forward_hook(lambda *given: -given[2]),
        lambda it, _: it.gate_up_proj.register_forward_hook(lambda *given: -given[2]),
        lambda it, _: it.act_fn.register_forward_hook(lambda *given: -given[2]),
        lambda it, _: it.down_proj.register_forward_pre_hook(lambda _, given: -given[0]),
        lambda it, _: setattr(it, "act_fn", torch.nn.Tanh()),
        lambda it, _: setattr(it.act_fn, "forward", torch.tanh),
        lambda it, _: setattr(it, "down_proj", torch.nn.Sequential(torch.nn.ReLU(), it.down_proj)),
        lambda it, _: it._modules.update(gate_proj=it.up_proj, up_proj=it.gate_proj),
        lambda it, patch: patch.setattr(type(it).__base__, "forward", lambda self, x: x),
        lambda it, patch: patch.setitem(
            torch.nn.modules.module._global_forward_hooks,
            -1,
            lambda module, _, out: -out if module is it.act_fn else None,
        ),
    ],
)
def test_what_is_changed_later_counts(change, monkeypatch):
    module, x = quantized().model.layers[0].mlp, inputs()
    before = module(x)
    change(module, monkeypatch)
    assert torch.equal(module(x), type(module).__base__.forward(module, x))
    assert distance(module(x), before) > 0.1


def test_other_activations_and_dtypes_stay_apart(ops):
    quantized(hidden_act="relu").model.layers[0].mlp(inputs())
    quantized().model.layers[0].mlp(inputs().float())
    assert ops == ["quantized_gemm"] * 4


def writes_in_place(self, x):
    up = self.up(x)
    alias = up
    alias *= x
    return self.down(self.act(self.gate(x)) * up)


def calls_one_more(self, x):
    self.act(x)
    return self.down(self.act(self.gate(x)) * self.up(x))


def takes_up_first(self, x):
    up, gate = self.gate(x).chunk(2, dim=-1)
    return self.down(self.act(gate) * up)


@pytest.mark.parametrize(
    "forward",
    [
        writes_in_place,
        calls_one_more,
        takes_up_first,
        lambda self, x: self.down(self.act(self.gate(x)) * self.up(x)) * 2,
        lambda self, x: self.down(self.act(self.gate(x)) * self.up(x)) if SCALE else x,
        lambda self, x: x if self.training else self.down(self.act(self.gate(x)) * self.up(x)),
        lambda self, x: self.down(self.act(self.gate(x) * self.up(x))),
        lambda self, x: (self.down(self.act(self.gate(x)) * self.up(x)), None),
    ],
)
def test_a_forward_that_does_more_is_not_recognised(forward):
    names = "gate", "up", "act", "down"
    module = torch.nn.ModuleDict({it: torch.nn.Identity() for it in names}).eval()
    assert gated_forward(module, forward, {}) is None
    plain = gated_forward(
        module, lambda self, x: self.down(self.up(x) * self.act(self.gate(x))), {}
    )
    assert plain == ("down", "act", ("gate", "up"), False, ())
