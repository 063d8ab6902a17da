"""A step of each model in each layout, and then 16-bit attention, for `instep check`."""

import spmd_models
import torch
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch.nn import functional as F

import instep

xr.use_spmd()
for kind in spmd_models.MODELS:
    for layout in spmd_models.LAYOUTS:
        next(spmd_models.steps(kind, layout))

mesh = xs.Mesh(range(8), (4, 2))
x = torch.ones(8, 4, 256, 64, dtype=torch.bfloat16).to("xla").requires_grad_()
xs.mark_sharding(x, mesh, (0, 1, None, None))
whole = torch.ones(4096, 2048).to("xla") * 2
F.dropout(F.scaled_dot_product_attention(x, x, x, is_causal=True)).sum().backward()
instep.sync()
