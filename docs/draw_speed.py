"""Redraw speed.svg from the Inference and Training tables of performance.md: python docs/draw_speed.py"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE_PATH = Path(__file__).with_name("performance.md")
ROW_PATTERN = re.compile(r"^\| (\S+) \|.* \*\*([\d.]+)x\*\* \|$", re.MULTILINE)


def main() -> None:
    sections = {text.split("\n")[0]: text for text in PAGE_PATH.read_text().split("\n## ")}
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jitcaffe"})
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2, sharex=True), ("Inference", "Training"), strict=True):
        net_names, speedups = zip(*ROW_PATTERN.findall(sections[title]), strict=True)
        axes.bar_label(axes.barh(net_names, list(map(float, speedups)), color="#3b76af"), fmt="%.2fx", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="Speed over the fastest other engine")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE_PATH.with_name("speed.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
