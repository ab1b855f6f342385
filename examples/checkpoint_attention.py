"""Turn one attention layer of a GPT-2 checkpoint into a decode-attention problem for the last token.

pip install torch transformers
python examples/checkpoint_attention.py openai-community/gpt2 5 attention.safetensors
zeroulp predict attention.safetensors -o want.safetensors
"""

import argparse

from checkpoint_layer import TEXT

import zeroulp


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkpoint", help="a name on the hub, or a folder")
    parser.add_argument("layer", type=int)
    parser.add_argument("capture", help="the file to write")
    parser.add_argument("--text", default=" ".join([TEXT] * 2))
    parser.add_argument("--heads", type=int, help="keep only the first so many heads")
    args = parser.parse_args()

    import torch
    import transformers

    model, seen = transformers.GPT2Model.from_pretrained(args.checkpoint).eval(), []
    model.h[args.layer].attn.c_attn.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(args.checkpoint)(args.text, return_tensors="pt"))
    q, k, v = seen[0].half().unflatten(1, (3, model.config.n_head, -1))[:, :, : args.heads].unbind(1)
    source = f"attention layer {args.layer} of {args.checkpoint}"
    zeroulp.capture(
        args.capture, "lmdeploy.decode_attention", q=q[-1:], k=k, v=v, lengths=[len(k)], source=source
    )
    print(f"Wrote {args.capture}: {len(k)} tokens, {k.shape[1]} heads")


if __name__ == "__main__":
    main()
