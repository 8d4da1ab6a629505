"""Continue sentences with a language model, greedily and one at a time."""

import torch
from generating import NEW_TOKENS, beginnings, options, report
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = options(steps=20)
parser.add_argument("--model", default="distilbert/distilgpt2")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
texts = []
for prompt in beginnings(args.steps):
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    texts.append(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
report(texts)
