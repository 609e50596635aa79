"""Cut Cross-Entropy, forward and backward: cut_loss.py [--filter]

Its gradient filter sorts the vocabulary under torch.compile.
"""

import sys

import torch
from cut_cross_entropy import linear_cross_entropy

options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
hidden, classifier = torch.randn(2, 512, 1024, **options), torch.randn(32000, 1024, **options)
labels = torch.randint(32000, (2, 512), device="cuda")
threshold = "high" if "--filter" in sys.argv else None
loss = linear_cross_entropy(hidden, classifier, labels, shift=True, filter_eps=threshold)
loss.backward()
print(loss.item())
