"""`hf:NAME` as a target, and its files of texts."""

import importlib.util
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

import hotlap
from hotlap.cli import main
from hotlap.data.text_files import Text, read_texts
from hotlap.runners.evaluation import evaluate
from hotlap.runners.runner import Runner
from hotlap.targets.spec import TargetSpec

transformers = pytest.importorskip("transformers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["good", "bad", *(f"w{n}" for n in range(25))]
SIZES = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def tiny_tokenizer(**special):
    from tokenizers import Tokenizer, models, pre_tokenizers

    inner = Tokenizer(models.WordLevel({w: n for n, w in enumerate(SPECIAL + WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


@pytest.fixture(autouse=True)
def one_thread(isolated):
    """On a busy machine, threads that wait for each other make tiny steps slow."""
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, t = tmp_path_factory.mktemp("models"), transformers
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def bert(**more):
        return t.BertConfig(
            **small, intermediate_size=16, max_position_embeddings=24, **SIZES, **more
        )

    gpt = t.GPT2Config(**small, n_positions=24, vocab_size=32, bos_token_id=3, eos_token_id=3)
    t5 = t.T5Config(
        **small, d_ff=16, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0, **SIZES
    )
    made = {
        "encoder": t.BertModel(bert()),
        "masked": t.BertForMaskedLM(bert()),
        "classifier": t.BertForSequenceClassification(bert(id2label={0: "POS", 1: "NEG"})),
        "tagger": t.BertForTokenClassification(bert()),
        "causal": t.GPT2LMHeadModel(gpt),
        "seq2seq": t.T5ForConditionalGeneration(t5),
    }
    for name, model in made.items():
        model.save_pretrained(folder / name)
        special = {} if name == "causal" else {"pad_token": "[PAD]", "mask_token": "[MASK]"}
        tiny_tokenizer(eos_token="[SEP]", **special).save_pretrained(folder / name)
    return lambda name: f"hf:{folder / name}"


def write(kind, count=60):
    draw = random.Random(0)

    def words():
        return " ".join(draw.choices(WORDS[2:], k=draw.randint(2, 30)))

    rows = {
        "text": lambda n: words(),
        "label": lambda n: {"text": f"{WORDS[n % 2]} {words()}", "label": ["pos", "neg"][n % 2]},
        "score": lambda n: {"sentence1": words(), "sentence2": words(), "label": n / 7},
        "prompt": lambda n: {"prompt": words(), "completion": "good bad"},
    }[kind]
    path = Path("texts.txt" if kind == "text" else "texts.jsonl")
    path.write_text(
        "".join(f"{rows(n) if kind == 'text' else json.dumps(rows(n))}\n" for n in range(count))
    )
    return path


@pytest.mark.parametrize(
    ("model", "data", "mode", "task", "is_scored"),
    [
        ("encoder", "text", "infer", "embeddings", False),
        ("encoder", "label", "infer", "embeddings", False),
        ("encoder", "label", "train", "classification, with a new head", True),
        ("encoder", "score", "train", "regression, with a new head", False),
        ("encoder", "text", "train", "masked language model, with a new head", True),
        ("encoder", None, "train", "classification, with a new head", False),
        ("masked", "text", "infer", "masked language model", True),
        ("masked", None, "train", "masked language model", False),
        ("classifier", "label", "infer", "classification", True),
        ("classifier", "text", "infer", "classification", False),
        ("tagger", "text", "infer", "the model's own head", False),
        ("causal", "text", "train", "causal language model", True),
        ("causal", "prompt", "infer", "causal language model", True),
        ("causal", "label", "train", "classification, with a new head", True),
        ("causal", None, "infer", "causal language model", False),
        ("seq2seq", "prompt", "train", "sequence to sequence", True),
        ("seq2seq", "text", "infer", "sequence to sequence", True),
        ("seq2seq", None, "train", "sequence to sequence", False),
    ],
)
def test_the_task_follows_from_the_model_and_the_data(hub, model, data, mode, task, is_scored):
    workload = hotlap.load_workload(hub(model), mode=mode, data=data and write(data), subset=50)
    assert workload._origin.data.endswith(f"; {task})")
    assert workload._origin.generated_data == (data is None)
    runner = Runner(workload, {}, mode, Path())
    steps = runner.advance(2)
    assert 0 < steps.tokens < steps.positions
    assert (evaluate(runner) is not None) == is_scored
    if mode == "train":
        assert runner.step(runner.next_batch()).isfinite()
        assert type(runner.optimizer) is torch.optim.AdamW


@pytest.mark.parametrize("name", ["causal", "seq2seq"])
@pytest.mark.parametrize("data", ["prompt", None])
def test_with_max_new_tokens_a_step_generates_what_each_prompt_gives_alone(hub, name, data):
    options = {"mode": "infer", "data": data and write(data), "max_new_tokens": 5, "subset": 8}
    workload = hotlap.load_workload(hub(name), **options)
    assert workload._origin.data.endswith("generating up to 5 tokens)")
    assert workload.model.generation_config.use_cache
    batch = next(iter(workload.data))
    made = Runner(workload, {}, "infer", Path()).step(batch)
    loader = getattr(transformers, f"AutoModelFor{'Causal' if name == 'causal' else 'Seq2Seq'}LM")
    plain = loader.from_pretrained(hub(name).removeprefix("hf:"))
    for ids, mask, ours in zip(batch["input_ids"], batch["attention_mask"], made, strict=True):
        prompt = ids[mask.bool()][None]
        alone = plain.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5)[0]
        padding = len(ids) - prompt.shape[1] if name == "causal" else 0
        assert torch.equal(ours[padding:][: len(alone)], alone)


def test_a_prompt_has_no_labels_and_gives_way_to_its_completion(hub):
    workload = hotlap.load_workload(hub("causal"), data=write("prompt"), batch_size=54)
    batch = next(iter(workload.data))
    assert batch["input_ids"].shape == (54, 24)
    assert batch["labels"][batch["labels"] != -100].tolist() == [5, 6, 3] * 54
    inputs, following = next(iter(workload.val_data))
    scored = following[:, :-1] != -100
    assert torch.equal(following[:, :-1][scored], inputs["input_ids"][:, 1:][scored])


def test_labels_take_the_numbers_of_the_models_own_classes(hub):
    workload = hotlap.load_workload(hub("classifier"), mode="infer", data=write("label"))
    batch = next(iter(workload.data))
    assert torch.equal(batch["labels"], batch["input_ids"][:, 0] - 5)


def test_batches_are_padded_to_their_longest_or_to_the_input_shape(hub):
    Path("short.txt").write_text("good\ngood bad bad\n")
    for shape, expected in ((None, (2, 3)), ((2, 16), (2, 16))):
        options = {"mode": "infer", "data": "short.txt", "input_shape": shape}
        batch = next(iter(hotlap.load_workload(hub("encoder"), **options).data))
        assert batch["input_ids"].shape == expected
        assert batch["attention_mask"].sum(1).tolist() == [1, 3]


def test_it_trains_from_the_command_line(hub, capsys):
    words = ["train", hub("encoder"), "--data", str(write("label", 200)), "--lr", "0.01"]
    assert main([*words, "--epochs", "6", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["classes"] == ["neg", "pos"]
    assert result["metric"] > 0.9


def test_workers_import_transformers_once():
    assert "transformers" in TargetSpec("hf:any/name").slow_imports()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("encoder", {"image_size": 32}, "--image-size doesn't apply"),
        ("encoder", {"pretrained": True}, "--pretrained doesn't apply"),
        ("encoder", {"input_shape": (8, 3, 32, 32)}, "such as 32,128"),
        ("encoder", {"input_shape": (8, 100)}, "at most 24 positions"),
        ("encoder", {"data": "text", "batch_size": 99}, "only 54 texts"),
        ("encoder", {"data": "label", "num_classes": 1}, "but the data has 2"),
        ("causal", {"data": "text", "num_classes": 3}, "--num-classes doesn't apply"),
        ("causal", {"freeze_backbone": True}, "is for classification"),
        ("classifier", {"data": "text"}, "needs labels"),
        ("causal", {"max_new_tokens": 4}, "needs --mode infer"),
        ("masked", {"max_new_tokens": 4, "mode": "infer"}, "generates nothing"),
        ("causal", {"max_new_tokens": 23, "mode": "infer"}, "room for 22 new tokens"),
        ("encodr", {}, "Did you mean"),
    ],
)
def test_what_doesnt_apply_is_refused(hub, model, options, message):
    options = options | ({"data": write(options["data"])} if "data" in options else {})
    with pytest.raises(hotlap.BadInput, match=message):
        hotlap.load_workload(hub(model), **options)


def test_a_missing_transformers_gives_the_install_line(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(hotlap.BadInput, match=r'pip install "\.\[hf\]"'):
        hotlap.load_workload("hf:./model")


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_nothing_in_the_models_folder_is_run(hub):
    folder = Path(shutil.copytree(hub("encoder").removeprefix("hf:"), "copy"))
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touches(), 2))
    with pytest.raises(hotlap.BadInput, match="can't load hf:copy"):
        hotlap.load_workload("hf:copy")
    (folder / "own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(hotlap.BadInput, match="never runs"):
        hotlap.load_workload("hf:copy")
    assert not Path("ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(encoding):
    Path("a.txt").write_bytes("café\r\n\r\n two \r\n".encode(encoding))
    assert read_texts("a.txt") == [Text(1, "café"), Text(3, "two")]
    rows = '{"Text": "a\u2028b", "label": "1"}\r\n\r\n{"text": "c", "label": 0.0}'
    Path("a.JSONL").write_bytes(rows.encode(encoding))
    assert read_texts("a.JSONL") == [Text(1, "a\u2028b", label=1), Text(3, "c", label=0)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "a", "input": "b", "output": "z"}, "a\nb"),
        ({"translation": {"en": "a", "de": "z"}}, "a"),
        ({"messages": [{"role": "u", "content": "a"}, {"role": "b", "content": "z"}]}, "u: a\nb:"),
    ],
)
def test_the_usual_keys_of_completions(row, prompt):
    Path("a.jsonl").write_text(json.dumps(row))
    assert read_texts("a.jsonl") == [Text(1, prompt, completion="z")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "b", ', "not JSON"),
        ("[1]", "one object"),
        ('{"body": "b"}', r"no text among its keys \(body\)"),
        ('{"text": 5, "label": 1}', "must be a string"),
        ('{"text": "b"}', "no label, but line 1 has one"),
        ('{"text": "b", "label": [1, 2]}', "one number or name"),
        ('{"text": "b", "label": "yes"}', "names throughout"),
    ],
)
def test_a_bad_row_is_named(line, message):
    Path("a.jsonl").write_text(f'{{"text": "a", "label": 1}}\n\n{line}\n')
    with pytest.raises(hotlap.BadInput, match=rf"a\.jsonl, line 3: .*{message}"):
        read_texts("a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.txt", b"\n\n", "no text"), ("a.gz", b"\x1f\x8b\0", "not text"), ("a.csv", b"a", "table")],
)
def test_other_files_are_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(hotlap.BadInput, match=message):
        read_texts(name)
