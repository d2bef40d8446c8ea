"""Fine-tune a pretrained ResNet-18, BatchNorm and all. It needs the `examples` extra.

fedcore serve --model external --rounds 5
python examples/resnet.py 1
python examples/resnet.py 2
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForImageClassification

import fedcore

parser = argparse.ArgumentParser()
parser.add_argument("site", type=int, choices=[1, 2])
parser.add_argument("--server", default="127.0.0.1:8443")
parser.add_argument("--model", default="microsoft/resnet-18", help="a name on Hugging Face, or a folder")
options = parser.parse_args()
torch.set_num_threads(1)  # the sites of this example share one machine
device = "cuda" if torch.cuda.is_available() else "cpu"

# In place of a site's own photographs: every third digit, enlarged, with the remaining third held out.
pixels, labels = (torch.tensor(part, device=device) for part in load_digits(return_X_y=True))
images = torch.nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, size=32).expand(
    -1, 3, -1, -1
)
dataset = TensorDataset(images[options.site :: 3], labels[options.site :: 3])

model = AutoModelForImageClassification.from_pretrained(
    options.model, num_labels=10, ignore_mismatched_sizes=True
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)

model.train()
with fedcore.join(model, id=options.site, examples=len(dataset), server=options.server) as rounds:
    for task in rounds:
        for inputs, targets in DataLoader(dataset, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            loss = model(inputs, labels=targets).loss
            loss.backward()
            optimizer.step()
        task.report(loss=loss)

with torch.no_grad():
    accuracy = (model.eval()(images[::3]).logits.argmax(dim=1) == labels[::3]).float().mean()
print(f"Accuracy of the final model on held-out digits: {accuracy:.3f}")
