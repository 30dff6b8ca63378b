"""Stand-ins for what localization.py and navigation.py read: a VOC folder and a small ResNet."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import nn


def annotation(boxes, size=(80, 60)):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = [
        f"<object><name>{n}</name><bndbox>{edges.format(*b)}</bndbox></object>" for n, b in boxes
    ]
    stated = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return "\n".join(["<annotation>", stated, *objects, "</annotation>"])


def write_voc(folder="voc", count=10):
    """Images of one white disc each, with no lists of splits."""
    for part in "Annotations", "JPEGImages":
        Path(folder, part).mkdir(parents=True)
    for i in range(count):
        left, top = 7 * i % 46, 11 * i % 29
        box, image = (left, top, left + 34, top + 30), Image.new("RGB", (80, 60))
        ImageDraw.Draw(image).ellipse(box, "white")
        image.save(f"{folder}/JPEGImages/{i:02}.jpg")
        Path(folder, f"Annotations/{i:02}.xml").write_text(annotation([("disc", box)]))
    return Path(folder)


class Block(nn.Module):
    """A residual block from torch's own modules, with timm's names for its parts."""

    def __init__(self, stride, bottleneck):
        super().__init__()
        self.layers = []
        shapes = [(1, 1), (3, stride), (1, 1)] if bottleneck else [(3, stride), (3, 1)]
        for n, (kernel, step) in enumerate(shapes, start=1):
            self.add_module(
                f"conv{n}", conv := nn.Conv2d(8, 8, kernel, step, kernel // 2, bias=False)
            )
            self.add_module(f"bn{n}", norm := nn.BatchNorm2d(8))
            self.layers += [conv, norm, nn.ReLU()]
        shortcut = nn.Conv2d(8, 8, 1, stride, bias=False), nn.BatchNorm2d(8)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return (nn.Sequential(*self.layers[:-1])(x) + self.downsample(x)).relu()


def write_resnet(bottleneck=False):
    """Writes the same random weights on every machine, and returns the network that has them."""
    parts = dict(conv1=nn.Conv2d(3, 8, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(8))
    parts |= dict(relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for n in range(1, 5):
        parts[f"layer{n}"] = nn.Sequential(Block(min(n, 2), bottleneck), Block(1, bottleneck))
    network, rng = nn.Sequential(), np.random.RandomState(0)
    for name, part in parts.items():
        network.add_module(name, part)
    for name, weights in network.state_dict().items():
        middle = 1.0 if weights.ndim == 1 and name.endswith(("weight", "var")) else 0.0
        weights.copy_(torch.tensor(rng.normal(middle, 0.1, weights.shape)))
    save_file(network.state_dict(), "resnet.safetensors")
    return network.eval()
