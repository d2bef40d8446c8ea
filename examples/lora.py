"""Tune DistilGPT-2 on each site's text with LoRA. Only the adapters travel. It needs the `examples` extra.

fedcore serve --model external --rounds 5
python examples/lora.py 1 docs/hospitals.md
python examples/lora.py 2 docs/runs.md
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedcore

LENGTH = 64

parser = argparse.ArgumentParser()
parser.add_argument("site")
parser.add_argument("text", type=Path)
parser.add_argument("--server", default="127.0.0.1:8443")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
options = parser.parse_args()
torch.set_num_threads(1)  # the sites of this example share one machine
device = "cuda" if torch.cuda.is_available() else "cpu"

tokens = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8"), verbose=False)
passages = torch.tensor(tokens, device=device).unfold(0, LENGTH, LENGTH)
held_out, passages = passages[:4], passages[4:]

adapters = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), adapters).to(device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.002)


@torch.no_grad()
def held_out_loss():
    return model.eval()(held_out, labels=held_out).loss


before = held_out_loss()
model.train()
with fedcore.join(model, id=options.site, examples=len(passages), server=options.server) as rounds:
    for task in rounds:
        for batch in DataLoader(passages, batch_size=4, shuffle=True):
            optimizer.zero_grad()
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
        task.report(loss=loss)

print(f"Loss on held-out text, before and after: {before:.3f} {held_out_loss():.3f}")
