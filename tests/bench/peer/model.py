"""A decoder written for torch.compile, with fused QKV and gate/up weights."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from bench.peer.common import DEVICE, entropy_and_accuracy

Weights = dict[str, Tensor]
# The keys of config.json, and `longest_row`.
Config = SimpleNamespace


def new_block(c: Config, dtype: torch.dtype, lora_rank: int) -> tuple[Weights, Weights]:
    """One block's weights and its LoRA adapters."""
    d, q, kv = c.hidden_size, c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    linears = {"qkv": (d, [q, kv, kv]), "out": (q, [d])}
    shapes: dict[str, tuple[int, ...]] = {}
    if c.model_type == "qwen3_moe":
        experts, width = c.num_experts, c.moe_intermediate_size
        shapes = {
            "router": (experts, d),
            "gate_up": (experts, 2 * width, d),
            "down": (experts, d, width),
        }
    else:
        linears |= {"gate_up": (d, [c.intermediate_size] * 2), "down": (c.intermediate_size, [d])}
    shapes |= {name: (sum(outs), fan_in) for name, (fan_in, outs) in linears.items()}
    weights = {
        name: torch.randn(shape, dtype=dtype, device=DEVICE) * 0.02
        for name, shape in shapes.items()
    }
    norms = {"norm1": d, "norm2": d}
    if "qwen3" in c.model_type:
        norms |= {"q_norm": c.head_dim, "k_norm": c.head_dim}
    weights |= {name: torch.ones(size, dtype=dtype, device=DEVICE) for name, size in norms.items()}
    adapters = {}
    for name, (fan_in, outs) in linears.items() if lora_rank else ():
        adapters[f"{name}.a"] = torch.randn(len(outs) * lora_rank, fan_in, device=DEVICE) * 0.02
        for i, fan_out in enumerate(outs):
            adapters[f"{name}.b{i}"] = torch.zeros(fan_out, lora_rank, device=DEVICE)
    return weights, adapters


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int) -> Tensor:
    if bounds is not None:
        packed = (q[0], k[0], v[0].contiguous())
        return varlen_attn(*packed, bounds, bounds, longest, longest, window_size=(-1, 0))[None]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


class Permute(torch.autograd.Function):
    """A row gather whose backward is a gather too, not an atomic scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x[index]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad[ctx.saved_tensors[0]].unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


def mix_experts(h: Tensor, w: Weights, c: Config) -> Tensor:
    top = c.num_experts_per_tok
    scores, chosen = F.linear(h, w["router"]).float().softmax(-1).topk(top)
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(c.num_experts, device=DEVICE), right=True).int()
    inverse = order.argsort()
    routed = Permute.apply(h, order // top, inverse, top)
    routed = swiglu(torch._grouped_mm(routed, w["gate_up"].mT, ends))
    routed = torch._grouped_mm(routed, w["down"].mT, ends)
    routed = Permute.apply(routed, inverse, order, 1).unflatten(0, (-1, top))
    return (routed * (scores / scores.sum(-1, keepdim=True))[..., None]).sum(1).bfloat16()


def block(
    x: Tensor, w: Weights, lora: Weights, rope: Tensor, bounds: Tensor | None, c: Config
) -> Tensor:
    def linear(h: Tensor, name: str) -> Tensor:
        y = F.linear(h, w[name].bfloat16())
        if not lora:
            return y
        ups = [lora[key].bfloat16() for key in lora if key.startswith(f"{name}.b")]
        lows = F.linear(h, lora[f"{name}.a"].bfloat16()).chunk(len(ups), -1)
        return y + torch.cat([F.linear(low, up) for low, up in zip(lows, ups, strict=True)], -1)

    def norm(h: Tensor, name: str) -> Tensor:
        if name not in w:
            return h
        return F.rms_norm(h, w[name].shape, w[name].to(h.dtype), c.rms_norm_eps).bfloat16()

    def rotate(h: Tensor) -> Tensor:
        (a, b), (cos, sin) = h.float().chunk(2, -1), rope
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()

    heads = linear(norm(x, "norm1"), "qkv").unflatten(-1, (-1, c.head_dim))
    q, k, v = heads.split([c.num_attention_heads, c.num_key_value_heads, c.num_key_value_heads], -2)
    mixed = attend(rotate(norm(q, "q_norm")), rotate(norm(k, "k_norm")), v, bounds, c.longest_row)
    x = x + linear(mixed.flatten(-2), "out")
    h = norm(x, "norm2")
    if "router" in w:
        return x + mix_experts(h.flatten(0, 1), w, c).view_as(x)
    return x + linear(swiglu(linear(h, "gate_up")), "down")


def head_loss(
    x: Tensor, norm: Tensor, head: Tensor, targets: Tensor, metrics: bool
) -> tuple[Tensor, Tensor | None]:
    x = F.rms_norm(x, norm.shape, norm.to(x.dtype), 1e-5).bfloat16()
    logits = F.linear(x, head.bfloat16()).float()
    loss = F.cross_entropy(logits, targets, reduction="sum")
    return loss, entropy_and_accuracy(logits, targets) if metrics else None
