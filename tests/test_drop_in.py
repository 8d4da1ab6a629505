"""What `hotlap.load` returns, in the place of a Hugging Face model."""

import json
import warnings
from pathlib import Path

import pytest
import tiny
import torch
from msgspec.structs import replace
from test_hf import SIZES, tiny_tokenizer
from torch import nn

import hotlap
from hotlap.data.batches import Call
from hotlap.generation import hooks
from hotlap.runners.arguments import arguments_of
from hotlap.runners.artifact import model_calls, save_artifact
from hotlap.runners.hf import saving
from hotlap.runners.hf.drop_in import drop_in
from hotlap.runners.hf.whole import load_whole
from hotlap.runners.predictor import Predictor
from hotlap.runners.runner import Runner

t = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[5, 9, 6, 20, 11], [7, 8, 30, 0, 0], [12, 13, 14, 15, 0]])
MASK, ZEROS = (IDS != 0).long(), torch.zeros_like(IDS)
TYPES = (torch.arange(5) > 1).long().expand(3, 5).contiguous()
BATCH = {"input_ids": IDS, "attention_mask": MASK}


def bert():
    labels = {0: "POS", 1: "NEG"}
    config = t.BertConfig(
        **SMALL, **SIZES, intermediate_size=16, id2label=labels, initializer_range=0.5
    )
    return t.BertForSequenceClassification(config).eval()


def gpt():
    return t.GPT2LMHeadModel(t.GPT2Config(**SMALL, **SIZES, initializer_range=0.5)).eval()


def t5():
    config = t.T5Config(
        **SMALL, **SIZES, d_ff=16, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0
    )
    return t.T5ForConditionalGeneration(config).eval()


def llama_in_bf16():
    config = t.LlamaConfig(**SMALL, **SIZES, intermediate_size=16, initializer_range=0.5)
    return t.LlamaForCausalLM(config).eval().bfloat16()  # which rounds its rotary table too


def exported(model, batch, folder):
    shorter = {name: tensor[:2, :3].contiguous() for name, tensor in batch.items()}
    runner = Runner(hotlap.Workload(model, [batch, shorter]), {}, "infer", folder)
    calls = model_calls(runner, [batch, shorter])
    artifact = save_artifact(runner, calls, folder, lambda _: None, "torchscript", seconds=0.1)
    return saving.with_weights(artifact, model, calls[0], folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One BERT, exported without `token_type_ids` and with them."""
    torch.manual_seed(0)
    model, found = bert().requires_grad_(False), {}
    with_types = {"input_ids": IDS, "token_type_ids": TYPES, "attention_mask": MASK}
    for name, batch in (("without", BATCH), ("with", with_types)):
        folder = tmp_path_factory.mktemp(name)
        found[name] = exported(model, batch, folder), folder
    return model, found


@pytest.fixture(autouse=True)
def no_fall_back(isolated):
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hotlap")
        yield


@pytest.mark.parametrize("export", ["without", "with"])
@pytest.mark.parametrize(
    "call",
    [
        Call((), BATCH),
        Call((IDS, MASK), {}),
        Call((IDS,), {}),
        Call((), BATCH | {"token_type_ids": ZEROS}),
        Call((IDS,), {"token_type_ids": None, "attention_mask": None, "labels": None}),
        Call((), BATCH | {"return_dict": True, "output_attentions": False}),
        Call((), BATCH | {"return_dict": False}),
    ],
)
def test_the_file_takes_the_usual_forms_of_a_call(saved, export, call):
    model, runs = saved
    ours, expected = (m(*call.args, **call.kwargs) for m in (drop_in(*runs[export]), model))
    assert type(ours) is type(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(ours[0], expected[0])


@pytest.mark.parametrize(
    "more",
    [
        {"token_type_ids": TYPES},
        {"output_hidden_states": True},
        {"labels": torch.tensor([0, 1, 1])},
    ],
)
def test_an_argument_that_changes_the_output_is_never_ignored(saved, more):
    model, (artifact, folder) = saved[0], saved[1]["without"]
    loaded = drop_in(artifact, folder)
    with pytest.warns(UserWarning, match=f"plain PyTorch.*{next(iter(more))}"):
        torch.testing.assert_close(loaded(**BATCH, **more), model(**BATCH, **more))
    torch.testing.assert_close(loaded(**BATCH), model(**BATCH))  # by the file again
    alone = drop_in(replace(artifact, pretrained=replace(artifact.pretrained, weights="")), folder)
    with pytest.raises((hotlap.BadInput, UserWarning), match=next(iter(more))):
        alone(**BATCH, **more)


def test_positions_that_could_mean_two_things_are_refused(saved):
    with pytest.raises(hotlap.BadInput, match="by name"):
        drop_in(*saved[1]["with"])(IDS, MASK, TYPES)


def test_zeros_are_not_the_same_as_no_token_types_for_every_model():
    model = gpt()  # which adds the embedding of token 0 for them
    assert arguments_of(model, Call((), BATCH), model.config).fillers == {"attention_mask": 1}


def test_a_pipeline_runs_the_file_and_never_reads_the_weights(saved, caplog):
    model, loaded = saved[0], drop_in(*saved[1]["without"])
    assert loaded.eval().to("cpu", torch.float32) is loaded
    assert (loaded.device, loaded.dtype) == (model.device, model.dtype)
    assert loaded.config.id2label == {0: "POS", 1: "NEG"}
    options = {"tokenizer": tiny_tokenizer(pad_token="[PAD]"), "device": "cpu", "batch_size": 2}
    ours, expected = (
        t.pipeline("text-classification", model=each, **options)(["good w1 w2", "bad", "w3 w4"])
        for each in (loaded, model)
    )
    assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in expected]
    assert loaded._original is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(torch.float64),
        lambda model: model.classifier.bias.add_(1),
        lambda model: [*model.parameters()][-1].add_(1),
        lambda model: setattr(model, "classifier", nn.Identity()),
        lambda model: setattr(model.config, "output_hidden_states", True),
    ],
)
def test_a_model_that_was_changed_no_longer_runs_the_file(saved, change):
    model, loaded = bert().requires_grad_(False), drop_in(*saved[1]["without"])
    model.load_state_dict(saved[0].state_dict())
    change(model)
    change(loaded)
    with pytest.warns(UserWarning, match="plain PyTorch"):
        torch.testing.assert_close(loaded(**BATCH), model(**BATCH))
    assert loaded.dtype == model.dtype


def test_any_model_has_a_device_and_refuses_to_be_cast(saved):
    artifact, folder = saved[1]["without"]
    loaded = Predictor(replace(artifact, pretrained=None), folder)
    assert loaded.to(loaded.device).eval() is loaded
    for refused in (lambda: loaded.to(torch.float16), lambda: loaded.to("cuda"), loaded.train):
        with pytest.raises(hotlap.BadInput):
            refused()


def saved_whole(model, recipe=None):
    runner = Runner(hotlap.Workload(model, [BATCH]), recipe or {}, "infer", Path())
    probe = saving.generation_probe(Call((IDS[:1],), {"max_new_tokens": 4}))
    return saving.save_whole(runner, model, probe, Path())


@pytest.mark.parametrize("make", [gpt, t5, llama_in_bf16])
def test_a_generator_comes_back_with_its_tensors_and_its_generation_config(make):
    model = make()
    model.generation_config.update(num_beams=2, repetition_penalty=1.5, max_new_tokens=7)
    loaded = load_whole(saved_whole(model), Path())
    assert type(loaded) is type(model)
    assert loaded.num_parameters() == model.num_parameters()  # what was tied still is
    torch.testing.assert_close(*(dict(m.named_buffers()) for m in (loaded, model)), atol=0, rtol=0)
    assert torch.equal(loaded.generate(IDS[:1]), model.generate(IDS[:1]))


def test_the_recipes_settings_hold_during_a_generation_and_no_longer():
    artifact, seen = replace(saved_whole(gpt()), recipe={"threads": 2}), set()
    loaded = load_whole(artifact, Path())

    def decode(decoding, run):
        seen.add(torch.get_num_threads())
        return run(decoding)

    with hooks.decoding_by(loaded, decode):
        loaded.generate(IDS[:1], max_new_tokens=2)
    assert (seen, torch.get_num_threads()) == ({2}, 1)


def test_a_model_that_transformers_cant_make_again_is_not_saved():
    class Own(t.GPT2LMHeadModel):
        pass

    steered = gpt()
    steered.transformer.ln_f.register_forward_hook(lambda _, inputs, output: output + 0.1)
    for model, words in ((Own(steered.config), "not one of"), (steered, "is another model")):
        with pytest.raises(hotlap.HotlapError, match=words):
            saved_whole(model)
        assert not Path("model.safetensors").exists()


def test_a_run_can_name_no_code_but_transformers_own():
    artifact = saved_whole(gpt())

    def load(**changes):
        pretrained = replace(artifact.pretrained, **changes)
        return load_whole(replace(artifact, pretrained=pretrained), Path())

    for name in ("subprocess.Popen", "transformers.modeling_utils.partial"):
        with pytest.raises(hotlap.BadInput, match="doesn't have"):
            load(model_class=name)
    config = json.loads(artifact.pretrained.config) | {"attn_implementation": "someone/kernel"}
    loaded = load(config=json.dumps(config), attention="someone/kernel")
    assert loaded.config._attn_implementation == "sdpa"


def test_tune_of_a_step_that_generates_ends_with_a_model_that_generates():
    pytest.importorskip("ctranslate2")

    def step(model, batch):
        return model.generate(**batch, max_new_tokens=6)

    model = gpt()
    workload = hotlap.Workload(
        model, [{"input_ids": IDS[:1]}, {"input_ids": IDS[2:, :4]}], step=step
    )
    recipe = {"generate": "ctranslate2"}
    record = tiny.tune(workload, [], mode="infer", recipe=recipe, out="run").to_dict()
    assert record["artifact"], record["notes"]
    loaded = hotlap.load("run")
    options = {"tokenizer": tiny_tokenizer(), "device": "cpu", "do_sample": False}
    ours, expected = (
        t.pipeline("text-generation", model=each, **options)("good w1", max_new_tokens=9)
        for each in (loaded, model)
    )
    assert ours == expected
    assert hooks.tunings_of(loaded)[-1].__self__.read_back().startswith("CTranslate2 made 1 ")


def test_a_forward_pass_that_returns_a_cache_is_saved_whole():
    model, call = gpt(), Call((), BATCH)
    assert not saving.returns_cache(model, Call((), BATCH | {"use_cache": False}))
    assert saving.returns_cache(model, call)
    runner = Runner(hotlap.Workload(model, [BATCH]), {}, "infer", Path())
    artifact = saving.save_whole(runner, model, saving.forward_probe(call), Path())
    assert torch.equal(load_whole(artifact, Path())(**BATCH).logits, model(**BATCH).logits)
