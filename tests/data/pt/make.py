"""Writes the files beside it. It needs PyTorch; the tests that read them do not."""

import json
import pickle
from argparse import Namespace
from collections import namedtuple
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


Pair = namedtuple("Pair", "first second")


class Tagged(torch.Tensor):
    pass


class Quantised(torch.Tensor):
    """Wraps other tensors, as torchao's and DTensor do."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


with_scale = torch.nn.Parameter(grid.clone())
with_scale.scale = 0.5
types = ("bfloat16", "float16", "float64", "int8", "uint8", "float8_e4m3fn", "float8_e5m2fnuz", "bool")
nested = {
    "pair": Pair(grid.T, (grid / 8).to(torch.float8_e4m3fn)[1:]),
    "max": grid.max(0),
    "negated": {name: torch._neg_view(grid.to(getattr(torch, name)).T) for name in types},
    "imaginary": torch.complex(grid, grid).conj().imag,
    "tagged": grid.as_subclass(Tagged),
    "quantised": Quantised(grid.to(torch.int8), grid[0]),
    "with_scale": with_scale,
    "state": layer.state_dict(),
    "size": grid.shape,
    "device": grid.device,
}
torch.save(nested, HERE / "nested.pt")
for protocol in (0, 2, 5):
    (HERE / f"nested{protocol}.pkl").write_bytes(pickle.dumps(nested, protocol))
np.save(HERE / "nested.npy", nested)

trainer = HERE / "trainer"
trainer.mkdir(exist_ok=True)
shards = {
    "pytorch_model-00001-of-00002.bin": {"up.weight": grid.half()},
    "pytorch_model-00002-of-00002.bin": {"down.weight": -grid.half()},
}
for name, shard in shards.items():
    torch.save(shard, trainer / name)
weight_map = {key: name for name, shard in shards.items() for key in shard}
(trainer / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}) + "\n")
optimizer = torch.optim.AdamW(layer.parameters())
torch.save(optimizer.state_dict(), trainer / "optimizer.pt")
torch.save(torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict(), trainer / "scheduler.pt")
torch.save(torch.manual_seed(0).get_state(), trainer / "rng_state.pth")
torch.save(Namespace(output_dir="out", seed=42), trainer / "training_args.bin")
