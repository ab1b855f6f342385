"""Writes the files beside it. It needs PyTorch; the tests that read them do not."""

from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent
grid = torch.arange(24.0).reshape(4, 6)
layer = torch.nn.Linear(3, 2)
layer.weight.data, layer.bias.data = grid[:2, :3].clone(), grid[0, :2].clone()
content = {
    "bf16": grid.to(torch.bfloat16),
    "views": {
        "transposed": grid.T,
        "corner": grid[1:3, 2::2],
        "expanded": grid[2].expand(3, 6),
        "padded": grid.reshape(3, 8)[:, :5].T,
        "empty": grid[4:],
        "scalar": grid[3, 1],
        "negated": torch._neg_view(grid),
    },
    "parameter": torch.nn.Parameter(grid.half()),
    "state": layer.state_dict(),
    "module": layer,
    "list": [grid.long(), grid.to(torch.int8)],
    "e4m3": (grid / 8).to(torch.float8_e4m3fn)[1:].T,
    "e8m0": torch.tensor([0.5, 4.0]).to(torch.float8_e8m0fnu),
    "fp4": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    "numpy": {"fortran": np.asfortranarray(grid.numpy().astype(">f4")), "number": np.float32(0.5)},
    "plain": {"float": 0.3, "flag": True, "lengths": [3, 1], "dtype": torch.bfloat16, "none": None},
    "odd": {"complex": torch.ones(2, dtype=torch.complex64)},
}
torch.save(content, HERE / "zip.pt")
torch.save(content, HERE / "protocol5.pt", pickle_protocol=5)
torch.save(grid.T, HERE / "lone.pt")
content["module"] = {"_parameters": layer._parameters}  # the old format would store the class's source
torch.save(content, HERE / "old.pt", _use_new_zipfile_serialization=False)
