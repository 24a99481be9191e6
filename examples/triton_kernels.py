"""Three small Triton kernels in float16, for sweep_triton.py to tune.

Sizes are run-time values, so a config compiles once for all shapes. A launcher takes a config's
fields as keywords; with `warmup` it only compiles.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def tile_indices(n, block_m: tl.constexpr, block_n: tl.constexpr):
    """Neighbouring programs share rows of x, which then stay in L2."""
    tiles_n = tl.cdiv(n, block_n)
    rows = tl.program_id(0) // tiles_n * block_m + tl.arange(0, block_m)
    columns = tl.program_id(0) % tiles_n * block_n + tl.arange(0, block_n)
    return rows, columns


@triton.jit(do_not_specialize=["m"])
def gemm_bias_kernel(
    x, w, bias, out, m, n, k, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr
):
    rows, columns = tile_indices(n, block_m, block_n)
    depth = tl.arange(0, block_k)
    # Rows and columns past the edge wrap around; the store leaves them out.
    x += (rows % m)[:, None] * k + depth[None, :]
    w += (columns % n)[None, :] * k + depth[:, None]
    total = tl.zeros((block_m, block_n), tl.float32)
    for start in range(0, k, block_k):
        inside = depth < k - start
        x_tile = tl.load(x + start, inside[None, :], 0.0)
        total = tl.dot(x_tile, tl.load(w + start, inside[:, None], 0.0), total)
    total += tl.load(bias + columns, columns < n, 0.0)[None, :]
    inside_out = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(tl.float16), inside_out)


def gemm_bias(x, w, bias, warmup=False, **config):
    """x[M,K] times w[N,K] transposed, plus bias[N]."""
    (m, k), n = x.shape, w.shape[0]
    out, grid = x.new_empty(m, n), tile_grid(m, n, config)
    gemm_bias_kernel.run(x, w, bias, out, m, n, k, grid=grid, warmup=warmup, **config)
    return out


@triton.jit(do_not_specialize=["m"])
def geglu_kernel(
    x, w, out, m, n, k, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr
):
    rows, columns = tile_indices(n, block_m, block_n)
    depth = tl.arange(0, block_k)
    x += (rows % m)[:, None] * k + depth[None, :]
    w += (columns % n)[None, :] * k + depth[:, None]
    gate = tl.zeros((block_m, block_n), tl.float32)
    value = tl.zeros((block_m, block_n), tl.float32)
    for start in range(0, k, block_k):
        inside = depth < k - start
        x_tile = tl.load(x + start, inside[None, :], 0.0)
        gate = tl.dot(x_tile, tl.load(w + start, inside[:, None], 0.0), gate)
        value = tl.dot(x_tile, tl.load(w + n * k + start, inside[:, None], 0.0), value)
    gelu = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    inside_out = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], (gelu * value).to(tl.float16), inside_out)


def geglu(x, w, warmup=False, **config):
    """gelu(x times the first N rows of w[2N,K]), multiplied by x times its other rows."""
    (m, k), n = x.shape, w.shape[0] // 2
    out = x.new_empty(m, n)
    geglu_kernel.run(x, w, out, m, n, k, grid=tile_grid(m, n, config), warmup=warmup, **config)
    return out


def tile_grid(m, n, config):
    return (triton.cdiv(m, config["block_m"]) * triton.cdiv(n, config["block_n"]),)


@triton.jit(do_not_specialize=["heads", "padded", "window"])
def attention_kernel(
    q,
    k,
    v,
    lengths,
    out,
    heads,
    padded,
    window,
    width: tl.constexpr,
    block_q: tl.constexpr,
    block_k: tl.constexpr,
):
    length = tl.load(lengths + tl.program_id(1) // heads)
    first = tl.program_id(0) * block_q
    rows = first + tl.arange(0, block_q)
    centres = tl.minimum(rows, length - 1)
    lowest, highest = centres - window, tl.minimum(centres + window, length - 1)
    head = tl.program_id(1) * padded * width + tl.arange(0, width)[None, :]
    queries = tl.load(q + head + rows[:, None] * width, (rows < padded)[:, None], 0.0)
    scale: tl.constexpr = 1.4426950408889634 / width**0.5  # With log2(e), for exp2.

    # A running softmax over the keys that some row of this tile sees. The peak starts finite,
    # since a row may see none of the first block.
    peak = tl.full((block_q,), -1e30, tl.float32)
    mass = tl.zeros((block_q,), tl.float32)
    total = tl.zeros((block_q, width), tl.float32)
    begin = tl.maximum(tl.minimum(first, length - 1) - window, 0)
    for start in range(begin, tl.minimum(first + block_q + window, length), block_k):
        keys = start + tl.arange(0, block_k)
        offsets, real = head + keys[:, None] * width, (keys < length)[:, None]
        scores = tl.dot(queries, tl.trans(tl.load(k + offsets, real, 0.0))) * scale
        seen = (keys[None, :] >= lowest[:, None]) & (keys[None, :] <= highest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        values = tl.load(v + offsets, real, 0.0)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        peak = new_peak
    result = (total / mass[:, None]).to(tl.float16)
    tl.store(out + head + rows[:, None] * width, result, (rows < padded)[:, None])


def attention(q, k, v, lengths, window=None, warmup=False, **config):
    """On [batch, heads, padded length, width]. A query sees its sequence's first `lengths[b]`
    keys, up to `window` to each side. A padding query sees what the last real one does.
    """
    batch, heads, padded, width = q.shape
    out, grid = torch.empty_like(q), (triton.cdiv(padded, config["block_q"]), batch * heads)
    sizes = heads, padded, padded if window is None else window, width
    attention_kernel.run(q, k, v, lengths, out, *sizes, grid=grid, warmup=warmup, **config)
    return out
