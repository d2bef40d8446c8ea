"""An ordinary PyTorch training loop, federated by the two lines marked below.

fedcore serve --model external --rounds 10
python examples/own_loop.py 1
python examples/own_loop.py 2
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcore

torch.set_num_threads(1)  # the sites of this example share one machine
site = int(sys.argv[1])
server = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:8443"

# In place of a site's own data: every third digit, with the remaining third held out.
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
dataset = TensorDataset(pixels[site::3], labels[site::3])

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with fedcore.join(model, id=site, examples=len(dataset), server=server) as rounds:  # one
    for task in rounds:  # two
        for inputs, targets in DataLoader(dataset, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
        task.report(loss=loss)

accuracy = (model(pixels[::3]).argmax(dim=1) == labels[::3]).float().mean()
print(f"Accuracy of the final model on held-out digits: {accuracy:.3f}")
