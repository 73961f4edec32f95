"""The backward workloads' data, and their peers."""

import torch
from torch.nn import functional

aten = torch.ops.aten


def with_statistics(dy, x, scale):
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return [dy, x, scale, mean, (variance + 1e-5).rsqrt()]


def layernorm(dy, x, scale, mean, inv_variance):
    return aten.native_layer_norm_backward(dy, x, scale.shape, mean, inv_variance, scale, scale, [True] * 3)


def with_forward_pass(q, k, v, do):
    o, stats, *_ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    return [q, k, v, o, do, stats[..., None]]


def attention(q, k, v, o, do, stats):
    operands = [x.detach().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(functional.scaled_dot_product_attention(*operands, is_causal=True), operands, do)


def attention_by_cudnn(q, k, v, o, do, stats):
    seed, length = torch.empty((), dtype=torch.int64, device=q.device), q.shape[2]
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return backward(do, q, k, v, o, stats, seed, seed, None, None, None, length, length, 0.0, True)


def attention_by_flash_2(q, k, v, o, do, stats):
    seed, length = torch.empty(2, dtype=torch.uint64, device=q.device), q.shape[2]
    backward = aten._scaled_dot_product_flash_attention_backward
    return backward(do, q, k, v, o, stats[..., 0], None, None, length, length, 0.0, True, seed, seed[0])
