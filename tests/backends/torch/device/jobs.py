"""Jobs that use what only a real GPU has. Each takes its batches, and returns its trained model.

A batch has two knobs, which can make a NaN in the forward pass or in a gradient.
"""

import contextlib
import tempfile

import torch
from torch import distributed, nn
from torch.nn import attention, functional
from torch.utils.checkpoint import checkpoint

GPU = "cuda"
KNOBS = {None: (1.0, 1.0), "forward": (1.0, -1e4), "gradient": (0.0, 0.0)}
WIDTH = 64


def batches(fault=None, count=7, bad=5):
    """On the host. The first steps of a CUDA graph are only its warm-up, so the fault is late."""
    source = torch.Generator().manual_seed(0)
    return [
        (
            torch.randn(4, 16, WIDTH, generator=source),
            torch.tensor(KNOBS[fault if k == bad else None]),
        )
        for k in range(count)
    ]


class Network(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.body, self.last = nn.Linear(WIDTH, WIDTH), body, nn.Linear(WIDTH, 1)

    def forward(self, x, knobs):
        hidden = self.body(self.first(x)).float()
        return self.last(((hidden * knobs[0]).square() + knobs[1]).sqrt())  # origin


def network(body=None):
    return Network(body or nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())).to(GPU)


def train(model, batches, forward=None, precision=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for x, knobs in batches:
        optimizer.zero_grad()
        with torch.autocast(GPU, precision, enabled=bool(precision)):
            loss = (forward or model)(x.to(GPU), knobs.to(GPU)).float().square().mean()
        if getattr(batches, "skips_bad_ones", False) and not loss.isfinite():
            continue
        loss.backward()
        optimizer.step()
    return model


class Skipping(list):
    skips_bad_ones = True


def dropout(batches):
    return train(network(nn.Dropout(0.3)), batches, fused=True)


def own_generator(batches):
    class Noise(nn.Module):
        source = torch.Generator(GPU).manual_seed(1)

        def forward(self, x):
            return x + torch.randn(x.shape, device=GPU, generator=self.source)

    return train(network(Noise()), batches, capturable=True)


def convolution(batches):
    layers = [nn.Unflatten(2, (8, 8)), nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16)]
    model = network(nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Flatten(2)))
    return train(model.to(memory_format=torch.channels_last), batches, precision=torch.bfloat16)


def recurrent(batches):
    """cuDNN keeps the random state of this dropout by itself."""

    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    return train(network(Recurrent(WIDTH, WIDTH, 2, batch_first=True, dropout=0.3)), batches)


def _attending(kernel):
    def job(batches):
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.2, batch_first=True)
        with attention.sdpa_kernel(kernel):
            return train(network(layer), batches, precision=torch.bfloat16)

    return job


def checkpointing(batches):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    body = Recomputed(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh())
    return train(network(body), batches, precision=torch.bfloat16)


def tf32(batches):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        return train(network(), batches)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def inductor(batches):
    model = network()
    return train(model, batches, torch.compile(model), torch.bfloat16)


def reduce_overhead(batches):
    model = network()
    return train(model, batches, torch.compile(model, mode="reduce-overhead"))


def flex_attention(batches):
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention)

    class Attending(nn.Module):
        def forward(self, x):
            return compiled(x[:, None], x[:, None], x[:, None])[:, 0]

    return train(network(Attending()), batches)


def graphed_callable(batches):
    model = network()
    sample = torch.ones(4, 16, WIDTH, device=GPU, requires_grad=True)
    model.body = torch.cuda.make_graphed_callables(model.body, (sample,))
    return train(model, batches)


def prefetching(batches):
    """The next batch is copied on another stream, which is slow, while this one is trained on."""
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()

    def fetch(batch):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            return [each.pin_memory().to(GPU, non_blocking=True) for each in batch]

    def prefetched():
        upcoming = fetch(batches[0])
        for batch in [*batches[1:], batches[0]]:
            current.wait_stream(stream)
            for each in (ready := upcoming):
                each.record_stream(current)
            upcoming = fetch(batch)
            yield ready

    return train(network(), prefetched())


def side_stream(batches):
    class Aside(nn.Linear):
        stream = torch.cuda.Stream()

        def forward(self, x):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                torch.cuda._sleep(10_000_000)
                aside = super().forward(x)
            torch.cuda.current_stream().wait_stream(self.stream)
            return x + aside

    return train(network(Aside(WIDTH, WIDTH)), batches)


@contextlib.contextmanager
def _one_rank():
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("nccl", f"file://{folder}/ranks", rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()


def data_parallel(batches):
    with _one_rank():
        model = network(nn.SyncBatchNorm(16))
        return train(model, batches, nn.parallel.DistributedDataParallel(model))


def fully_sharded(batches):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with _one_rank():
        model, policy = network(), MixedPrecisionPolicy(torch.float32)
        fully_shard(model.body, mp_policy=policy)
        train(fully_shard(model, mp_policy=policy), batches)
        return nn.ParameterList(each.full_tensor().detach() for each in model.parameters())


def loss_scaler(batches):
    """Its first steps overflow. It would skip the planted fault too, if that did not last."""
    model, scaler = network(), torch.amp.GradScaler(GPU, 2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for x, knobs in [*batches[:6], *batches[5:6] * 80]:
        optimizer.zero_grad()
        with torch.autocast(GPU, torch.float16):
            loss = functional.mse_loss(model(x.to(GPU), knobs.to(GPU)), x[..., :1].to(GPU))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return model


JOBS = {
    **{
        job.__name__: job
        for job in (
            dropout, own_generator, convolution, recurrent, checkpointing, tf32, inductor,
            reduce_overhead, flex_attention, graphed_callable, prefetching, side_stream,
            data_parallel, fully_sharded, loss_scaler,
        )
    },
    "flash_attention": _attending(attention.SDPBackend.FLASH_ATTENTION),
    "efficient_attention": _attending(attention.SDPBackend.EFFICIENT_ATTENTION),
    "cudnn_attention": _attending(attention.SDPBackend.CUDNN_ATTENTION),
}  # fmt: skip
