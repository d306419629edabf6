"""Draws what `benchmarks.rivals --json` wrote: `python -m benchmarks.chart results.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"jaxllm": "#1f6feb", "llama.cpp": "#d9822b", "openvino": "#8a63d2", "transformers": "#8b949e"}
WIDTH = 0.21


def draw(record):
    formats = record["formats"]
    tasks = list(next(iter(formats.values()))["tasks"])
    figure, panels = plt.subplots(1, len(tasks), figsize=(11, 3.2), layout="constrained", squeeze=False)
    for panel, task in zip(panels[0], tasks, strict=True):
        for offset, (engine, colour) in enumerate(COLOURS.items()):
            results = enumerate(result["tasks"][task] for result in formats.values())
            speeds = {at + offset * WIDTH: own[engine]["tokens_per_second"] for at, own in results if engine in own}
            bars = panel.bar(list(speeds), list(speeds.values()), WIDTH, color=colour, label=engine)
            panel.bar_label(bars, fmt="%.0f", fontsize=7)
        panel.set_xticks([at + WIDTH for at in range(len(formats))], list(formats))
        panel.set_title(task)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("tokens per second")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    plt.rcParams["svg.fonttype"] = "none"
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], metadata={"Date": None})
