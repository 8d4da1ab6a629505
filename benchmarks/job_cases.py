"""The whole jobs: their scripts, and the commands that run each variant."""

import sys
from dataclasses import dataclass

from outside import HOTLAP, JOBS


@dataclass(frozen=True)
class Job:
    """One that trains prints a mean loss, and one that generates a digest of each text."""

    title: str
    script: str
    arguments: tuple[str, ...] = ()
    # A text job takes --steps, and --dropout if it trains. An image job takes --data, --epochs
    # and --samples instead, and this is its batch size.
    images: int | None = None
    trains: bool = True
    # Then hotlap and the version by hand may draw other random numbers, and losses differ.
    augments: bool = False
    has_rival: bool = True

    def shortened(self, steps):
        """An image job keeps its epochs, and gets this many steps in each."""
        return [f"--samples={steps * self.images}" if self.images else f"--steps={steps}"]

    def commands(self, recipe, arguments, int8=False):
        """Each variant's. `recipe` is the words that give `hotlap run` its recipe."""
        script, arguments = JOBS / self.script, [*self.arguments, *arguments]
        found = {"plain": [sys.executable, script, *arguments]}
        if self.has_rival:
            rival = script.with_stem(f"{script.stem}_by_hand")
            found["by-hand"] = [sys.executable, rival, *arguments, *(["--int8"] if int8 else [])]
        return found | {"hotlap": [*HOTLAP, "run", script, *recipe, "--", *arguments]}


def cifar(depth, samples):
    title = f"Training ResNet-{depth} on CIFAR-10"
    arguments = f"--depth={depth}", f"--samples={samples}"
    return Job(title, "cifar_resnet.py", arguments, images=128, augments=True)


HEADLINE = {
    "classifier": Job("Fine-tuning a MiniLM classifier", "classifier.py"),
    "trainer": Job("The same with the Trainer", "finetune.py"),
    "causal-lm": Job("Fine-tuning distilgpt2 on answers", "causal_lm.py"),
    "seq2seq": Job("Fine-tuning t5-small", "seq2seq.py"),
    "frozen-head": Job("Training a head on a frozen ResNet-18", "frozen_head.py", images=16),
    "photos-cnn": Job("Training a small CNN on JPEGs", "photos_cnn.py", images=32, augments=True),
    "cifar-resnet18": cifar(18, 9984),
    "distilgpt2": Job("Generating with distilgpt2", "continue_texts.py", trains=False),
    "t5": Job("Summarizing with t5-small and beams", "summarize.py", trains=False),
    "embed": Job("Embedding with MiniLM", "embed.py", trains=False),
}
CASES = HEADLINE | {
    "classifier-longest": Job(
        "The classifier, padded to each batch's longest",
        "classifier.py",
        ("--padding=longest", "--steps=56"),
        has_rival=False,
    ),
    "masked-lm": Job("Training DistilBERT as a masked language model", "masked_lm.py"),
    "small-gpt": Job("Training a small GPT", "small_gpt.py"),
    "head-only": Job("Only the head in the optimizer", "head_only.py", images=16, augments=True),
    "cifar-resnet20": cifar(20, 9984),
    "cifar-resnet50": cifar(50, 3584),
    "smollm2": Job(
        "Generating with SmolLM2-135M",
        "continue_texts.py",
        ("--model=HuggingFaceTB/SmolLM2-135M", "--steps=10"),
        trains=False,
    ),
    "whisper": Job("Transcribing with whisper-tiny", "transcribe.py", trains=False),
}
