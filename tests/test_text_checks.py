"""Generated texts are checked as text: planted faults are rejected, and near ties are not."""

import json
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from tiny_generators import generator, prompts, under

from hotlap.errors import Rejected
from hotlap.generation import hooks
from hotlap.trials import texts

transformers = pytest.importorskip("transformers")

SAMPLING = {"do_sample": True, "top_k": 20, "max_new_tokens": 30, "min_new_tokens": 30}


def recorded(model, count=4, **options):
    found = []
    with texts.recording(SimpleNamespace(model=model), found):
        for seed in range(count):
            model.generate(**prompts(model, seed) | {"max_new_tokens": 10} | options)
    return found


def check_of(model, decoder=None):
    """With a planted knob, which decodes through `decoder`."""
    hooks.tune(model, [lambda _: hooks.decoding_by(model, decoder)] if decoder else [])
    return texts.TextCheck(SimpleNamespace(model=model))


def processing(change):
    def decode(decoding, plain):
        processors = [lambda _, scores: change(scores), *decoding.processors]

        def process(ids, scores):
            for each in processors:
                scores = each(ids, scores)
            return scores

        return plain(replace(decoding, processors=process))

    return decode


def noise(size):
    draws = torch.Generator().manual_seed(1)
    return processing(lambda scores: scores + size * torch.randn(scores.shape, generator=draws))


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}, {"num_beams": 3}])
@pytest.mark.parametrize("kind", ["llama", "t5", "whisper"])
def test_other_tokens_are_rejected_and_shown(kind, options):
    model = generator(kind)
    generations = recorded(model, count=2, **options)
    assert check_of(model).exact(generations) == "the same tokens in 6 texts"
    check = check_of(model, noise(2.0))
    with pytest.raises(Rejected, match=r"near tie|another text"):
        check.exact(generations)
    assert check.changed and all(each.baseline != each.variant for each in check.changed)
    with pytest.raises(Rejected, match=r"of 6 texts changed.*perplexity"):
        check_of(model, noise(4.0)).approximate(generations, 0.01)


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}])
def test_a_near_tie_is_no_fault(options):
    model = generator("llama")
    with torch.no_grad():  # each odd token is the twin of an even one
        model.lm_head.weight[5::2] = model.lm_head.weight[4::2]
    generations = recorded(model, **options)
    summary = check_of(model, noise(1e-5)).exact(generations)
    assert summary.startswith("the same tokens in 12 texts, but for")


def test_small_changes_pass_as_approximate_with_their_agreement():
    model = generator("llama")
    generations = recorded(model, count=8)
    summary = check_of(model, noise(0.04)).approximate(generations, 0.01)
    assert "texts changed" in summary and "100.0%" not in summary
    with pytest.raises(Rejected):
        check_of(model, noise(0.04)).exact(generations)


def test_a_text_that_stops_early_is_rejected():
    model = generator("llama")
    generations = recorded(model, min_new_tokens=10)
    check = check_of(model, lambda decoding, plain: plain(decoding)[:, :-1])
    with pytest.raises(Rejected, match="ends before"):
        check.exact(generations)


def test_a_recipe_that_changes_the_model_itself_is_not_its_own_judge():
    model = generator("llama")
    generations = recorded(model)
    model.lm_head.weight.data.neg_()
    with pytest.raises(Rejected):
        check_of(model).exact(generations)
    with pytest.raises(Rejected):
        check_of(model).approximate(generations, 0.01)


def test_a_model_that_the_recipe_has_made_nan_finds_no_near_ties():
    model = generator("llama")
    generations = recorded(model, count=1, min_new_tokens=10)
    model.lm_head.weight.data[5:] = torch.nan
    with pytest.raises(Rejected):
        check_of(model).exact(generations)


@pytest.mark.parametrize(
    ("options", "fault"),
    [({}, noise(2.0)), (SAMPLING | {"top_k": 0}, processing(lambda s: s.where(s < -99, s * 4)))],
)
def test_tokens_that_the_model_masks_do_not_blunt_the_check(options, fault):
    def mask(_module, _args, logits):  # as Chameleon does its image tokens
        logits[..., -3:] = torch.finfo(logits.dtype).min

    model = generator("llama")
    model.lm_head.register_forward_hook(mask)
    generations = recorded(model, **options)
    check_of(model).exact(generations)
    with pytest.raises(Rejected, match=r"near tie|likely tokens too often"):
        check_of(model, fault).exact(generations)


def test_a_length_penalty_does_not_widen_a_near_tie_of_beams():
    model = generator("t5")
    options = {"num_beams": 3, "length_penalty": 4.0, "min_new_tokens": 20, "max_new_tokens": 20}
    generations = recorded(model, count=2, **options)
    with pytest.raises(Rejected, match="another text"):
        check_of(model, noise(1.0)).exact(generations)


def test_beams_must_keep_to_their_bans():
    model = generator("llama")
    options = {"num_beams": 3, "num_return_sequences": 2, "suppress_tokens": list(range(3, 90))}
    generations = recorded(model, count=1, **options)
    unbanned = transformers.LogitsProcessorList()
    check = check_of(model, lambda decoding, plain: plain(replace(decoding, processors=unbanned)))
    with pytest.raises(Rejected, match="options ban"):
        check.approximate(generations, 0.01)


class Captioner(torch.nn.Module, transformers.GenerationMixin):
    """Like BLIP, it leaves the decoding to a part, and gives that embeddings."""

    def __init__(self):
        super().__init__()
        self.writer = generator("llama")
        self.config, self.dtype = self.writer.config, torch.float32

    def generate(self, input_ids, **options):
        embedded = self.writer.get_input_embeddings()(input_ids).flip(-1)
        return self.writer.generate(inputs_embeds=embedded, **options)


def test_a_model_that_leaves_decoding_to_a_part_is_checked():
    model = Captioner()
    model.writer.lm_head.weight.data[5::2] = model.writer.lm_head.weight.data[4::2]
    generations = recorded(model)
    check_of(model.writer, noise(1e-5))
    assert "near tie" in check_of(model).exact(generations)
    check_of(model.writer, noise(2.0))
    with pytest.raises(Rejected, match="a token differs"):
        check_of(model).exact(generations)


def test_arguments_that_cannot_be_copied_do_not_stop_the_job():
    model, cancelled = generator("llama"), threading.Event()

    def cancel(ids, scores):
        return torch.full((len(ids),), cancelled.is_set())

    assert "same tokens" in check_of(model).exact(recorded(model, stopping_criteria=[cancel]))
    generations = recorded(model, logits_processor=[lambda _, scores: scores + cancelled.is_set()])
    with pytest.raises(Rejected, match="can't be copied"):
        check_of(model).exact(generations)


def test_sampling_may_draw_otherwise_but_not_from_another_distribution():
    model = generator("llama")
    generations = recorded(model, **SAMPLING)

    def reseeded(decoding, plain):
        torch.rand(1)
        return plain(decoding)

    assert "360 sampled tokens fit" in check_of(model, reseeded).exact(generations)
    with pytest.raises(Rejected, match="likely tokens too often"):
        check_of(model, processing(lambda scores: 3 * scores)).exact(generations)

    def without_top_k(decoding, plain):
        kept = [each for each in decoding.processors if not hasattr(each, "top_k")]
        return plain(replace(decoding, processors=transformers.LogitsProcessorList(kept)))

    with pytest.raises(Rejected, match="rule out"):
        check_of(model, without_top_k).exact(generations)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("weight_type", ["bf16", "int8"])
def test_smaller_weights_act_only_while_generating(kind, weight_type):
    model = generator(kind)
    tuned, settings = under(f"weight_type={weight_type}", model)
    given = prompts(model, lengths=(3,)) | {"max_new_tokens": 1, "output_logits": True}
    ours, theirs = (
        each.generate(**given, return_dict_in_generate=True).logits[0] for each in (tuned, model)
    )
    assert 0 < (ours - theirs).norm() < 0.2 * theirs.norm()
    assert "layers decode" in settings.read_back()["weight_type"]
    ids = given["input_ids"]
    assert torch.equal(tuned(ids, labels=ids).logits, model(ids, labels=ids).logits)


SCRIPT = """
import transformers
pipe = transformers.pipeline("text-generation", "model")
for index in range(400):
    pipe(f"w{3 + index % 100} w{9 + index % 7}", max_new_tokens=24, do_sample=False)
"""


def saved_with_tokenizer(model):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(120)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    model.save_pretrained("model")
    Path("job.py").write_text(SCRIPT)
    return "job.py"


def test_a_pipeline_is_compared_by_its_texts():
    pytest.importorskip("ctranslate2")
    variants = ["generate=ctranslate2", "generate=ctranslate2,weight_type=int8"]
    script = saved_with_tokenizer(generator("llama"))
    result = tiny.compare(script, variants, mode="infer", tolerance=1e-9)
    exact, rounded = result.variants
    assert exact.speedup and exact.samples == 1, exact.reason
    assert exact.effects["generate"].startswith("CTranslate2 made")
    assert exact.check.startswith("the same tokens in") and not exact.changed_texts
    assert rounded.verdict == "rejected" and "perplexity" in rounded.reason, rounded.check
    shown = rounded.changed_texts[0]
    assert shown.prompt.startswith("w") and shown.baseline != shown.variant
    result.save("run")
    assert shown.variant in Path("run/report.html").read_text()
    assert json.loads(Path("run/result.json").read_text())["variants"][1]["changed_texts"]
