from types import SimpleNamespace

import numpy as np
import paddle
from fastdeploy.model_executor.utils import share, write, zeros


def tensor_model_parallel_all_reduce(x, group):
    """As if each of the group's ranks had the same x."""
    return paddle.scale(x.astype("float32"), group.nranks).astype(x.dtype)


class UnquantizedLinearMethod:
    def create_weights(self, layer, **extra_weight_attrs): ...


class LinearBase(paddle.nn.Layer):
    def __init__(self, fd_config, prefix, input_size, output_size, with_bias, skip_quant):
        super().__init__()
        self.forward = self.forward_cuda
        self.fd_config, self.prefix, self.with_bias = fd_config, prefix, with_bias
        self.is_quantized = fd_config.model_config.is_quantized
        self.weight_key = f"{prefix}.quant_weight" if self.is_quantized else f"{prefix}.weight"
        self.weight_scale_key = f"{prefix}.weight_scale"
        self.weight_dtype = self._dtype = fd_config.model_config.dtype
        self.weight_shape = [input_size, output_size]
        self.quant_method = UnquantizedLinearMethod()
        if fd_config.quant_config and not skip_quant:
            self.quant_method = fd_config.quant_config.get_quant_method(self)


class Linear(LinearBase):
    """Sizes are one rank's. output_dim is True if TP splits N, False for K, and else absent."""

    def __init__(self, fd_config, prefix, k, n, with_bias=False, skip_quant=False, **output_dim):
        super().__init__(fd_config, prefix, k, n, with_bias, skip_quant)
        self.bias = None
        if with_bias:
            self.bias = zeros(self, [n], self.weight_dtype)
            self.bias.weight_loader = self._load_whole
        self.quant_method.create_weights(
            self,
            weight_loader=getattr(self, "weight_loader", self._load_whole),
            model_format=fd_config.model_config.model_format,
            **output_dim,
        )

    def _load_whole(self, param, loaded_weight, shard_id=None):
        if (output_dim := getattr(param, "output_dim", None)) is not None:
            axis = -1 if output_dim else 0
            loaded_weight = share(loaded_weight, axis, self.fd_config.parallel_config)
        write(param, ..., loaded_weight)

    def load_state_dict(self, state_dict):
        if self.is_quantized:
            self.quant_method.process_prequanted_weights(self, state_dict)
        else:
            self.quant_method.process_loaded_weights(self, state_dict.pop(self.weight_key))
        if self.with_bias:
            self.bias.set_value(state_dict.pop(f"{self.prefix}.bias"))

    def forward_cuda(self, x):
        return self.quant_method.apply(self, x)


class RowLinear(Linear):
    def __init__(self, fd_config, prefix, k, n, with_bias=False, reduce_results=True):
        super().__init__(fd_config, prefix, k, n, with_bias, output_dim=False)
        self.tp_size, self.reduce_results = fd_config.parallel_config.tp, reduce_results
        self.tp_group, self.split_token = SimpleNamespace(nranks=self.tp_size), False

    def all2all_transpose(self, x):
        return x[::-1]

    def forward_cuda(self, x):
        if self.split_token:
            x = self.all2all_transpose(x)
        out = self.quant_method.apply(self, x)
        if self.reduce_results and self.tp_size > 1:
            out = tensor_model_parallel_all_reduce(out, self.tp_group)
        return out


class MergedLinear(Linear):
    def weight_loader(self, param, loaded_weight, loaded_shard_id):
        axis = int(param.output_dim)
        piece = share(loaded_weight, axis, self.fd_config.parallel_config)
        start = ["gate", "up"].index(loaded_shard_id) * piece.shape[axis]
        end = start + piece.shape[axis]
        if hasattr(param, "tensor_track"):
            param.tensor_track.mark(start=start, end=end)
        write(param, np.s_[:, start:end] if axis else np.s_[start:end], piece)
