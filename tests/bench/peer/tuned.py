"""What an expert gets out of PyTorch.

torch.compile per block, cuDNN attention (FlashAttention for packed rows), no logits for
unsupervised tokens, fused AdamW, and one CUDA graph per step where steps are short.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bench.peer.common import DEVICE, Batch, Peer, packed_batch, padded_batch, update
from bench.peer.model import Config, Weights, block, head_loss, new_block
from bench.workloads import LEARNING_RATE, Workload, step_rows


class BlockStream:
    """Frozen blocks in pinned host memory, copied into two device slots on a side stream."""

    def __init__(self, prefetch: bool) -> None:
        self.prefetch = prefetch
        self.host: list[Weights] = []
        self.slots: list[Weights] = []
        self.held = [-1, -1]
        self.stream = torch.cuda.Stream()

    def append(self, weights: Weights) -> None:
        self.host.append(
            {
                k: torch.empty_like(t, device="cpu", pin_memory=True).copy_(t)
                for k, t in weights.items()
            }
        )
        if len(self.slots) < 2:
            self.slots.append(weights)

    def load(self, index: int) -> None:
        if 0 <= index < len(self.host) and self.held[index % 2] != index:
            self.held[index % 2] = index
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                for key, tensor in self.host[index].items():
                    self.slots[index % 2][key].copy_(tensor, non_blocking=True)

    def get(self, index: int, upcoming: int) -> Weights:
        self.load(index)
        torch.cuda.current_stream().wait_stream(self.stream)
        if self.prefetch:
            self.load(upcoming)
        return self.slots[index % 2]


class Model:
    def __init__(self, work: Workload, tuned: bool) -> None:
        self.work = work
        self.config = c = Config(**work.config, longest_row=work.length)
        dtype = torch.float32 if work.float32_weights else torch.bfloat16
        self.stream = BlockStream(prefetch=tuned) if work.memory_cap_gib else None
        self.blocks: list[Weights] = []
        self.adapters: list[Weights] = []
        for _ in range(c.num_hidden_layers):
            weights, adapter = new_block(c, dtype, work.lora_rank)
            (self.stream or self.blocks).append(weights)
            self.adapters.append(adapter)

        def table() -> Tensor:
            return torch.empty(c.vocab_size, c.hidden_size, dtype=dtype, device=DEVICE).normal_(
                std=0.02
            )

        self.embedding = table()
        self.head = self.embedding if c.tie_word_embeddings else table()
        self.norm = torch.ones(c.hidden_size, dtype=dtype, device=DEVICE)
        self.frequencies = c.rope_theta ** -(
            torch.arange(0, c.head_dim, 2, device=DEVICE) / c.head_dim
        )
        # Where every step has its own token count, the second step compiles for any count.
        dynamic = None if work.rows == "chat" and not work.pack else False
        self.run_block = torch.compile(block, dynamic=dynamic) if tuned else block
        self.run_head = torch.compile(head_loss) if tuned else head_loss

    def trained(self) -> list[Tensor]:
        ends = {str(id(t)): t for t in (self.embedding, self.head, self.norm)}
        groups = self.adapters if self.work.lora_rank else [*self.blocks, ends]
        return [t.requires_grad_() for group in groups for t in group.values()]

    def backward(self, batch: Batch) -> Tensor:
        """Leaves the gradients, and returns the summed loss."""
        angles = batch.positions[:, None, None] * self.frequencies
        context = (torch.stack([angles.cos(), angles.sin()]), batch.bounds, self.config)
        x, targets = F.embedding(batch.ids, self.embedding), batch.targets.flatten()
        if self.stream:
            return self.streamed_backward(self.stream, x, targets, context)
        x.requires_grad_()
        for weights, adapter in zip(self.blocks, self.adapters, strict=True):
            if self.work.recompute:
                x = checkpoint(self.run_block, x, weights, adapter, *context, use_reentrant=False)
            else:
                x = self.run_block(x, weights, adapter, *context)
        x = x.flatten(0, 1)
        if batch.supervised is not None:
            x, targets = x[batch.supervised], targets[batch.supervised]
        loss = self.run_head(x, self.norm, self.head, targets, self.work.token_metrics)[0]
        (loss / len(targets)).backward()
        return loss.detach()

    def streamed_backward(
        self, stream: BlockStream, x: Tensor, targets: Tensor, context: tuple
    ) -> Tensor:
        inputs, losses = [], []
        with torch.no_grad():
            for i, adapter in enumerate(self.adapters):
                inputs.append(x)
                x = self.run_block(x, stream.get(i, i + 1), adapter, *context)
        x.requires_grad_()
        for start in range(0, len(targets), 512):
            rows = slice(start, start + 512)
            loss = self.run_head(x[0, rows], self.norm, self.head, targets[rows], False)[0]
            (loss / len(targets)).backward()
            losses.append(loss.detach())
        for i in reversed(range(len(self.adapters))):
            grad, x = x.grad, inputs.pop().requires_grad_()
            self.run_block(x, stream.get(i, i - 1), self.adapters[i], *context).backward(grad)
        return torch.stack(losses).sum()


class GraphedStep:
    """A step as one CUDA graph, for batches of the example's shape."""

    def __init__(self, step: Callable[[Batch], Tensor], example: Batch) -> None:
        # The graph only points at the model and the optimizer's state. `step` keeps them alive.
        self.step = step
        self.batch = replace(example, ids=example.ids.clone(), targets=example.targets.clone())
        self.graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step(self.batch)
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph):
            self.loss = step(self.batch)

    def __call__(self, batch: Batch) -> Tensor:
        self.batch.ids.copy_(batch.ids)
        self.batch.targets.copy_(batch.targets)
        self.graph.replay()
        return self.loss


def plain_peer(work: Workload, tuned: bool) -> Peer:
    """Without `tuned` it is eager and does not prefetch: the stock peer under a memory cap, which
    transformers cannot train in."""
    model = Model(work, tuned)
    parameters = model.trained()
    packed = work.rows == "chat" and DEVICE == "cuda"
    short = not packed and not model.stream and work.batch * work.length < 8192
    graphed = short and DEVICE == "cuda"
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True, capturable=graphed)
    batches = [
        packed_batch(rows, work.pack) if packed else padded_batch(rows) for rows in step_rows(work)
    ]

    def step(batch: Batch) -> Tensor:
        loss = model.backward(batch)
        update(optimizer, parameters, work.clip)
        return loss

    return Peer(GraphedStep(step, batches[0]) if graphed else step, parameters, batches)
