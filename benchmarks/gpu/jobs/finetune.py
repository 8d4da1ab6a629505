"""Fine-tune BERT from random weights, on generated sentences that are padded to one length."""

import argparse
from contextlib import nullcontext

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

LENGTH, POOL = 128, 4096
PAD, CLS, SEP, FIRST_WORD = 0, 101, 102, 1000


class Sentences(Dataset):
    """Each class has some words of its own. Some labels are wrong, so the loss has a floor."""

    def __init__(self, samples: int, vocabulary: int) -> None:
        classes = torch.arange(POOL) % 2
        # Log-normal, as sentences are. 27% of the tokens are real.
        lengths = torch.empty(POOL, 1).log_normal_(3.44, 0.5).long().clamp(4, LENGTH)
        words = torch.randint(FIRST_WORD, vocabulary, (POOL, LENGTH))
        telling = FIRST_WORD + 4 * classes[:, None] + torch.randint_like(words, 4)
        words = torch.where(torch.rand(POOL, LENGTH) < 0.3, telling, words)
        words[:, 0] = CLS
        self.masks = (torch.arange(LENGTH) < lengths).long()
        self.tokens = words.scatter(1, lengths - 1, SEP).masked_fill(self.masks == 0, PAD)
        self.labels = (torch.arange(samples) + (torch.rand(samples) < 0.1)) % 2

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {
            "input_ids": self.tokens[index % POOL],
            "attention_mask": self.masks[index % POOL],
            "labels": self.labels[index],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="in place of BERT-base")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--by-hand", choices=["eager", "default", "reduce-overhead"])
    args = parser.parse_args()
    device, by_hand = torch.device(args.device), bool(args.by_hand)

    torch.manual_seed(0)
    config = BertConfig()
    if args.tiny:
        config = BertConfig(
            hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
        )
    loader = DataLoader(
        Sentences(args.steps * args.batch_size, config.vocab_size),
        batch_size=args.batch_size,
        shuffle=True,
        pin_memory=by_hand and device.type == "cuda",
    )
    model = BertForSequenceClassification(config).to(device)
    if by_hand:
        torch.set_float32_matmul_precision("high")
        if args.by_hand != "eager":
            model = torch.compile(model, mode=args.by_hand)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=by_hand or None)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader))

    model.train()
    running_loss = 0.0
    for step, batch in enumerate(loader, 1):
        batch = {name: value.to(device, non_blocking=by_hand) for name, value in batch.items()}
        with torch.autocast(device.type, torch.bfloat16) if by_hand else nullcontext():
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        running_loss += loss.item()
        if step % args.log_every == 0:
            print(f"step {step} loss {running_loss / args.log_every:.4f}", flush=True)
            running_loss = 0.0


if __name__ == "__main__":
    main()
