"""What the report of `profile` says of a job that generates."""

from hotlap.report import text
from hotlap.report.document import Block, Cell, Facts, Section, Table
from hotlap.report.layer_tables import share_cell
from hotlap.results.profile import GenerationProfile
from hotlap.results.schema import Profile


def generation_figures(profile: Profile) -> list[tuple[str, str]]:
    if (found := profile.generation) is None:
        return []
    return [
        ("New tokens a second", text.significant(found.tokens_per_second)),
        ("First token", text.duration(found.first_token_seconds)),
    ]


def generation_sections(profile: Profile) -> list[Section]:
    if (found := profile.generation) is None:
        return []
    parts = [
        ("encoder", "models that run once, before decoding", found.encoder_seconds),
        ("prefill", "the model, before the first token", found.prefill_seconds),
        ("decode", "the model, for each later token", found.decode_seconds),
        ("engine", "all the tokens, out of PyTorch's sight", found.engine_seconds),
        ("between calls", "sampling, masks and cache handling", found.between_seconds),
        ("around it", "tokenising, and the job's other work", found.around_seconds),
    ]
    rows: list[list[Cell | str]] = [
        [name, Cell(meaning, "dim"), text.duration(seconds), share_cell(seconds, found.seconds)]
        for name, meaning, seconds in parts
        if seconds
    ]
    blocks: list[Block] = [
        Facts([(name, value) for name, value in _facts(found, profile) if value]),
        Table(["Part", "Is", "Time a step", "Share"], "llrr", rows),
    ]
    return [Section("Generation", blocks)]


def _facts(found: GenerationProfile, profile: Profile) -> list[tuple[str, str]]:
    source = "a loop written by hand" if found.by_hand else "generate"
    outside = (found.between_seconds + found.around_seconds) / found.seconds
    bandwidth = ""
    if found.bandwidth_share:
        bandwidth = (
            f"{text.memory(found.decode_bytes)} a token, at {found.bandwidth_share:.1%} of this "
            f"machine's {text.count(profile.roofline.peaks.bytes_per_second)}B/s"
        )
    return [
        (
            "A step",
            f"{_number(found.new_tokens)} new tokens in {text.plural(round(found.texts), 'text')}, "
            f"after {_number(found.prompt_tokens)} of prompt, by {source}",
        ),
        ("New tokens a second", text.significant(found.tokens_per_second)),
        ("First token", text.duration(found.first_token_seconds)),
        ("Each later token", text.duration(found.later_token_seconds)),
        ("Outside the model", f"{outside:.0%} of the step"),
        ("Key-value cache", text.memory(found.cache_bytes)),
        ("Decoding moves", bandwidth),
    ]


def _number(value: float) -> str:
    return f"{round(value, 1):,g}"
