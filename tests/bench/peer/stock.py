"""transformers and PEFT as most people run them, and the same under FSDP2 with CPU offload."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from bench.peer.common import DEVICE, Batch, Peer, entropy_and_accuracy, padded_batch, update
from bench.workloads import LEARNING_RATE, Workload, step_rows
from support.models import IGNORE


def fused_rms_norm(module: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)


def new_model(work: Workload) -> Any:
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**work.config),
            attn_implementation="sdpa",
            dtype=torch.float32 if work.float32_weights else torch.bfloat16,
        ).train()
    if work.recompute or work.stock_recompute:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if work.stock_compile:
        torch._dynamo.config.capture_scalar_outputs = True
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        model.config._experts_implementation = "grouped_mm"
        for layer in model.model.layers:
            layer.compile()
    else:
        for module in model.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(fused_rms_norm, module)
    if work.lora_rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=work.lora_rank, target_modules="all-linear"))
    return model


def offload_with_fsdp(model: Any) -> None:
    """One rank whose weights, gradients and optimizer live in pinned host memory."""
    import torch.distributed as dist
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    for module in [*model.model.layers, model]:
        fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda"))


def stock_peer(work: Workload, offload: bool = False) -> Peer:
    # cuDNN plans anew for every new length.
    torch.backends.cuda.enable_cudnn_sdp(work.rows != "chat")
    model = new_model(work)
    if offload:
        offload_with_fsdp(model)
    parameters = [p for p in model.parameters() if p.requires_grad]
    fused = offload or work.rows != "fixed" or None
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=fused)

    def step(batch: Batch) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=work.rows != "fixed"):
            out = model(batch.ids, labels=batch.labels, attention_mask=batch.mask, use_cache=False)
        if work.token_metrics:
            pieces = zip(out.logits[0].split(128), batch.targets[0].split(128), strict=True)
            torch.stack([entropy_and_accuracy(*piece) for piece in pieces]).sum(0).tolist()
            del pieces
        loss = out.loss
        del out
        loss.backward()
        update(optimizer, parameters, work.clip)
        return loss.detach() * (batch.targets != IGNORE).sum()

    return Peer(step, parameters, [padded_batch(rows) for rows in step_rows(replace(work, pack=0))])
