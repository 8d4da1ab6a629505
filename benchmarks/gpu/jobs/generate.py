"""Continue generated prompts greedily, one at a time, with a GPT-2 of random weights."""

import argparse
import zlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT_LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="in place of GPT-2 small")
    parser.add_argument("--steps", type=int, default=500_000, help="new tokens in all")
    parser.add_argument("--new-tokens", type=int, default=64, help="for each prompt")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--by-hand", choices=["bf16", "static-cache"])
    args = parser.parse_args()

    torch.manual_seed(0)
    config = GPT2Config(n_embd=32, n_layer=2, n_head=2) if args.tiny else GPT2Config()
    model = GPT2LMHeadModel(config).to(args.device).eval()
    prompts = torch.randint(config.eos_token_id, (args.steps // args.new_tokens, 1, PROMPT_LENGTH))
    if args.by_hand:
        model = model.to(torch.bfloat16)
    if args.by_hand == "static-cache":  # on a GPU, generate then compiles with reduce-overhead
        model.generation_config.cache_implementation = "static"

    for count, prompt in enumerate(prompts, 1):
        prompt = prompt.to(args.device)
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=args.new_tokens,
            max_new_tokens=args.new_tokens,
            pad_token_id=config.eos_token_id,
        )
        reply = str(output[0, PROMPT_LENGTH:].tolist())
        print(f"step {count * args.new_tokens} checksum {zlib.crc32(reply.encode())}", flush=True)


if __name__ == "__main__":
    main()
