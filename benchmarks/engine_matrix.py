"""Each engine on a ResNet-18, a ConvNeXt, a ViT and a BERT: its speed-up, or why it has none.

python benchmarks/engine_matrix.py [MODEL...]   (random weights and inputs, batch 1)
"""

import sys

import torch

import hotlap

VARIANTS = [
    "torchscript=trace",
    "compile=on",
    "engine=onnxruntime",
    "engine=openvino",
    "engine=tensorrt",
    "engine=onnxruntime,int8=static",
    "engine=openvino,int8=static",
    "engine=onnxruntime,int8=dynamic",
]


def images(name: str, size: int) -> hotlap.Workload:
    model = hotlap.load_workload(name, mode="infer").model
    return hotlap.Workload(model, [torch.randn(1, 3, size, size) for _ in range(12)])


def bert() -> hotlap.Workload:
    """BERT-Mini's sizes: 4 layers of 256."""
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = BertForSequenceClassification(BertConfig(intermediate_size=1024, **sizes))
    tokens = [torch.randint(30_000, (1, length)) for length in (32, 48, 40) * 4]
    batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens]
    return hotlap.Workload(model, batches)


MODELS = {
    "resnet18": lambda: images("torchvision:resnet18", 224),
    "convnext": lambda: images("convnext", 224),
    "vit": lambda: images("timm:vit_tiny_patch16_224", 224),
    "bert": bert,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        result = hotlap.compare(MODELS[name](), VARIANTS, mode="infer", pairs=1, progress=False)
        print(f"{name}: eager takes {1000 * result.baseline.seconds:.1f} ms")
        for row in result.variants:
            gain = (
                row.speedup
                and f"{row.speedup.value:.2f}× ({row.speedup.low:.2f}–{row.speedup.high:.2f})"
            )
            about = f"{gain} {row.effects.get('int8', '')}" if gain else row.reason
            print(f"  {row.name}: {row.verdict}, {about}", flush=True)
