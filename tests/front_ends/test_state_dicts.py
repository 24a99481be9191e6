"""A layer's state moves between the front ends."""

import numpy as np
from command_line import ROOT
from frameworks import Paddle, Torch
from layer_kinds import empty, every_kind, filled, inputs_for
from reference import relative_error


def output(front, layer, inputs):
    return front.array(front.placed(layer)(*front.tensors(*inputs)))


@every_kind
def test_the_stored_sample_gives_its_stored_output(front, kind):
    stored = np.load(ROOT / "tests/samples/layers_v2.npz")
    own = {name.partition(".")[2]: stored[name] for name in stored if name.startswith(f"{kind}.")}
    inputs, expected = inputs_for(np.random.default_rng(0), kind), own.pop("output")
    layer = type(empty(front.nn, kind)).from_state_dict(own)
    assert relative_error(output(front, layer, inputs), expected) < (0.02 if front.gpu else 3e-3)


@every_kind
def test_from_paddle_to_torch_and_back(rng, tmp_path, kind):
    paddle, torch, path = Paddle(), Torch(), str(tmp_path / "state")
    first, inputs = filled(paddle.nn, rng, kind), inputs_for(rng, kind)
    paddle.module.save(paddle.module.nn.LayerList([first]).state_dict(), path)
    model = torch.module.nn.ModuleList([empty(torch.nn, kind)])
    model.load_state_dict(paddle.module.load(path, return_numpy=True))
    assert relative_error(output(torch, model[0], inputs), output(paddle, first, inputs)) < 3e-3

    last = empty(paddle.nn, kind)
    assert last.set_state_dict(model[0].state_arrays()) == ([], [])
    assert paddle.same_bits(output(paddle, last, inputs), output(paddle, first, inputs))


def test_the_same_weights_quantise_to_the_same_state():
    paddle, torch = Paddle(), Torch()
    theirs, ours = paddle.module.nn.Linear(64, 32), torch.module.nn.Linear(64, 32)
    theirs.set_state_dict({"weight": torch.array(ours.weight.T), "bias": torch.array(ours.bias)})
    first = paddle.nn.W4A8Linear.from_linear(theirs, 32).state_arrays()
    second = torch.nn.W4A8Linear.from_linear(ours, 32).state_arrays()
    assert list(first) == list(second)
    assert all(map(torch.same_bits, first.values(), second.values()))
