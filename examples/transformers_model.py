"""Runs a 4-bit checkpoint in transformers, with our layers in place of the quantised ones.

    python examples/transformers_model.py FOLDER --prompt "The capital of France is"

It needs torch and transformers 5, and not the library that wrote the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.initialization import no_init_weights

from paddle_tune.checkpoint import Checkpoint
from paddle_tune.torch.nn import W4A8Linear, W4A8MoE


def load(folder: str | Path, device: str = "cpu", layers: int | None = None) -> PreTrainedModel:
    """The model in bfloat16, or only its first `layers` blocks."""
    checkpoint, config = Checkpoint(folder), AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    if layers is not None:
        config.num_hidden_layers = min(layers, config.num_hidden_layers)
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    with no_init_weights():  # The 16-bit weights that we replace are never written, or paged in.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()

    stored = checkpoint.layers
    quantised = {name for name in stored if checkpoint.variant(name).format != "unquantized"}
    expert_prefixes = {name.partition(".experts.")[0] for name in quantised if ".experts." in name}
    for name, _ in list(model.named_modules()):
        parent, _, own = name.rpartition(".")
        if name in quantised:
            model.set_submodule(name, W4A8Linear.from_checkpoint(checkpoint, name))
        elif own == "experts" and parent in expert_prefixes:
            model.set_submodule(name, W4A8MoE.from_checkpoint(checkpoint, parent))
    load_the_rest(model, checkpoint)
    return model.requires_grad_(False).eval().to(device)


def load_the_rest(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Embeddings, norms, routers and unquantised layers. A missing tensor raises ValueError."""
    loaded = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, W4A8Linear | W4A8MoE) or tensor in loaded:  # Tied weights repeat.
            continue
        with safe_open(checkpoint.tensors.header(name).path, "pt") as file:
            tensor.detach().copy_(file.get_tensor(name))
        loaded.add(tensor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a 4-bit checkpoint")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    try:
        model = load(arguments.folder, arguments.device)
    except ValueError as error:
        parser.error(str(error))
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
    tokens = model.generate(**prompt, max_new_tokens=arguments.new_tokens, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
