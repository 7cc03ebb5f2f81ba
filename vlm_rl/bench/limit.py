"""The arithmetic that a step cannot avoid, and how fast this machine multiplies matrices."""

from time import perf_counter

import torch
from PIL.Image import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vlm_rl.bench.workload import NEW, QUESTION, SEEN, Workload
from vlm_rl.models.policy import FastPolicy
from vlm_rl.types import Message, Metrics


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second, in the best of several large products."""
    side = 8192 if device.type == "cuda" else 2048
    left, right, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    seconds = []
    for _ in range(5):
        start = perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        seconds.append(perf_counter() - start)
    return 2 * side**3 / min(seconds)


@torch.no_grad()
def needed_flops(policy: FastPolicy, work: Workload, image: Image) -> dict[str, Metrics]:
    """By kind of step. Each image, prompt and reply goes forward to sample, and forward and backward to train."""
    prompt = policy.family.render((Message("user", (image, QUESTION)),))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        policy.family.encode_images(policy.model, prompt.images)
    vision = work.groups * counter.get_total_flops()

    config, layers = policy.family.text_config, policy.model.get_decoder().layers
    routed = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    matrices = sum(w.numel() * (routed if w.ndim == 3 else 1) for w in layers.parameters() if w.ndim > 1)
    shared, own = len(prompt), work.new_tokens - 1
    tokens = shared + work.group_size * own
    pairs = shared * (shared + 1) / 2 + work.group_size * own * (shared + (own + 1) / 2)
    attention = 4 * pairs * len(layers) * layers[0].self_attn.q_proj.out_features
    head = 2 * policy.model.get_output_embeddings().weight.numel() * work.group_size * work.new_tokens
    text = work.groups * (2 * matrices * tokens + attention + head)

    update = 3 * (text + vision * work.train_vision)
    seen = update + text + vision * work.train_vision
    return {
        NEW: {"flops": update + text + vision, "update_flops": update},
        SEEN: {"flops": seen, "update_flops": update},
    }
