"""Turn one linear layer of a Hugging Face checkpoint into a block-scaled FP8 problem.

    pip install torch transformers
    python examples/checkpoint_layer.py openai-community/gpt2 h.5.mlp.c_fc layer.safetensors

It runs the model on some text, takes the layer's weights and the activations that reach it, quantises both
and writes a capture. On a Hopper GPU the capture also gets our kernel's output, ready for `zeroulp check`.
Elsewhere it holds the inputs alone, for `zeroulp predict` or for your own kernel.
"""

import argparse

import numpy as np

import zeroulp
from zeroulp.device import DeviceUnavailable, gemm_fp8
from zeroulp.simulator import round_to

TEXT = (
    "The harbour was quiet on Monday morning. Two ferries waited at the pier while the crew loaded 48 crates "
    "of apples, a piano and the post. By nine the fog had lifted, and the captain, who had made the crossing "
    "every day since 1987, rang the bell twice and steered north toward the islands."
)


def quantise(x, block_rows):
    """e4m3 codes, and for each block of block_rows × 128 a scale that puts its largest value at 448."""
    rows, cols = x.shape
    padded = np.pad(np.abs(x), ((0, -rows % block_rows), (0, -cols % 128)))
    top = padded.reshape(len(padded) // block_rows, block_rows, -1, 128).max(axis=(1, 3))
    scales = (np.maximum(top, 1e-8) / 448).astype(np.float32)
    spread = scales.repeat(block_rows, 0).repeat(128, 1)[:rows, :cols]
    return round_to(x / spread, "e4m3", saturate=True), scales


def layer_operands(checkpoint, layer_name, text):
    """The layer's activations [tokens, K] and weights [N, K]."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(checkpoint).float().eval()
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    if layer_name not in layers:
        raise SystemExit(f"{checkpoint} has no linear layer {layer_name}; try {', '.join(list(layers)[:6])}")
    layer, seen = layers[layer_name], []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt")
    if model.config.is_encoder_decoder:
        tokens["decoder_input_ids"] = tokens["input_ids"]
    with torch.no_grad():
        model(**tokens)
    if not seen:
        raise SystemExit(f"this text never reaches {layer_name}; choose another layer or a longer text")
    weights = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
    return seen[0].reshape(-1, weights.shape[1]).numpy(), weights.detach().numpy()


def run_on_gpu(tensors):
    """Our kernel's output, or None where it cannot run."""
    try:
        import cupy

        codes = {name: x.view(np.uint8) if x.itemsize == 1 else x for name, x in tensors.items()}
        return gemm_fp8(**{name: cupy.asarray(x) for name, x in codes.items()})
    except (ImportError, RuntimeError, DeviceUnavailable):
        print("No Hopper GPU with CuPy here, so the capture holds inputs only.")
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", help="a name on the hub, or a folder")
    parser.add_argument("layer")
    parser.add_argument("capture", help="the file to write")
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--columns", type=int, help="keep only the first so many output features")
    args = parser.parse_args()

    activations, weights = layer_operands(args.checkpoint, args.layer, args.text)
    (a, scale_a), (b, scale_b) = quantise(activations, 1), quantise(weights[: args.columns], 128)
    tensors = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    source = f"{args.layer} of {args.checkpoint}"
    zeroulp.capture(args.capture, "lmdeploy.gemm_fp8", **tensors, out=run_on_gpu(tensors), source=source)
    print(f"Wrote {args.capture}: M, N, K = {len(a)}, {len(b)}, {a.shape[1]}")


if __name__ == "__main__":
    main()
