"""A pytest plugin that makes the accelerator the default device."""

import torch

torch.set_default_device(torch.accelerator.current_accelerator())
