"""Counts the waits and the launches of one step, on the simulated device or on CUDA."""

import sys

import torch

_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")
_LAUNCHES = ("cudaLaunch", "cuLaunch", "cudaGraphLaunch", "cudaMemcpyAsync", "cudaMemsetAsync")


def costs(train, steps):
    """Of the last whole step. `train` is given a function to call at the start of each."""
    if simulated := sys.modules.get("tests.backends.torch.device.simulated"):
        counts = []
        train(lambda: counts.append((simulated.state.waits, simulated.state.launches)))
        return [now - before for before, now in zip(*counts[-2:], strict=True)]
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    profile = torch.profiler.profile(activities=activities)
    turns = iter([*[lambda: None] * (steps - 2), profile.start, profile.stop])
    train(lambda: next(turns)())
    names = [each.name for each in profile.events()]
    waits, launches = (sum(x.startswith(kind) for x in names) for kind in (_WAITS, _LAUNCHES))
    return [waits - 1, launches]  # the profiler waits once, as it stops
