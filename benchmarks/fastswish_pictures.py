"""Draws the pictures of docs/activations.md.

python benchmarks/fastswish_pictures.py
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from torch.nn import functional as F

from hotlap.nn import fastswish

IMAGES = Path(__file__).parent.parent / "docs" / "images"
BLUE, GREY, ORANGE = "#1f66b3", "#777777", "#fde0b8"


def curves():
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    values, slopes = figure.subplots(1, 2)
    x = torch.linspace(-7, 5, 1201, dtype=torch.float64)
    x[(x.abs() - 3).abs() < 1e-6] = torch.nan  # leaves a gap where the gradient jumps
    x.requires_grad_()
    for name, function, color in (("HardSwish", F.hardswish, GREY), ("FastSwish", fastswish, BLUE)):
        y = function(x)
        slope = torch.autograd.grad(y.sum(), x)[0]
        values.plot(x.detach(), y.detach(), color=color, label=name)
        slopes.plot(x.detach(), slope, color=color)
    for axes, title in ((values, "Value"), (slopes, "Gradient")):
        axes.set(title=title, xlabel="x", xticks=[-6, -3, 0, 3])
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    values.legend(frameon=False)
    return figure


def inputs_of(node):
    return [source for source, _ in node.next_functions if source is not None]


def saves_tensors(node):
    names = [name for name in dir(node) if name.startswith("_saved_")]
    saved = [*getattr(node, "saved_tensors", ()), *(getattr(node, name) for name in names)]
    return any(isinstance(value, torch.Tensor) and value.ndim for value in saved)


def depths(node, depth, found):
    """The longest way to each node from the output."""
    found[node] = max(depth, found.get(node, 0))
    for source in inputs_of(node):
        depths(source, depth + 1, found)
    return found


def draw_graph(axes, title, output):
    rows = defaultdict(list)
    for node, depth in depths(output.grad_fn, 0, {}).items():
        rows[depth].append(node)
    places = {
        node: (index - (len(row) - 1) / 2, -depth)
        for depth, row in rows.items()
        for index, node in enumerate(row)
    }
    for node, place in places.items():
        for source in inputs_of(node):
            bend = {1: 0, 2: 0.9}.get(place[1] - places[source][1], 0.65)  # around other rows
            bend *= -1 if place[0] > 0 else 1
            arrow = {"arrowstyle": "->", "color": GREY, "shrinkA": 9, "shrinkB": 11}
            arrow["connectionstyle"] = f"arc3,rad={bend}"
            axes.annotate("", places[source], place, arrowprops=arrow, zorder=1)
        box = {"boxstyle": "round", "ec": GREY, "fc": ORANGE if saves_tensors(node) else "white"}
        axes.text(
            *place, node.name().rpartition(":")[2], ha="center", va="center", bbox=box, size=8
        )
    axes.set(title=title, xlim=(-1.7, 1.7))
    axes.axis("off")
    return len(rows)


def graphs():
    functions = {
        "hardswish": F.hardswish,
        "fastswish": fastswish,
        "fastswish-custom": partial(fastswish, form="custom"),
        "fastswish-autograd": partial(fastswish, form="autograd"),
    }
    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True, width_ratios=[1, 1, 1, 2.6])
    x = torch.ones(4, requires_grad=True)
    heights = [
        draw_graph(axes, name, function(x))
        for axes, (name, function) in zip(panels, functions.items(), strict=True)
    ]
    panels[0].set_ylim(0.6 - max(heights), 0.5)
    return figure


if __name__ == "__main__":
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fastswish"})
    curves().savefig(IMAGES / "fastswish.svg", metadata={"Date": None})
    graphs().savefig(IMAGES / "fastswish-graphs.svg", metadata={"Date": None})
