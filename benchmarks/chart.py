"""`python -m benchmarks.chart` draws the performance page's chart from its tables."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
# The start of a table's heading, a title, and the columns of the peers' times and of ours.
PANELS = (
    ("`parallelize`", "parallelize, against a serial graph", [1], 2),
    ("`graphed(compile=False)`", "graphed, against torch.cuda.graph", [1], 2),
    ("`graphed(compile=True)`", "graphed, against torch.compile + graph", [1], 2),
    ("Host time", "single calls, against the best peer", [3, 4, 5], 1),
)
CALLS = "launch", "change an", "capture and", "record", "copy 1 KiB on", "allocate and"


def gains(page, heading, theirs, ours):
    table = page.split(f"### {heading}")[1].split("\n\n")[1]
    for line in table.splitlines()[2:]:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if heading != "Host time" or cells[0].startswith(CALLS):
            *peers, own = (
                float(re.sub(",| .*", "", cells[i])) for i in (*theirs, ours) if cells[i]
            )
            yield cells[0].partition(" (")[0], min(peers) / own


def main():
    page = (DOCS / "performance.md").read_text()
    panels = {title: dict(gains(page, heading, *columns)) for heading, title, *columns in PANELS}
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "cudaflow"})
    heights = [len(rows) for rows in panels.values()]
    figure, axes = plt.subplots(
        len(panels), sharex=True, figsize=(9, 9), height_ratios=heights, layout="constrained"
    )
    for axis, (title, rows) in zip(axes, panels.items(), strict=True):
        colours = ["#2563eb" if gain >= 1 else "#ea580c" for gain in rows.values()]
        bars = axis.barh(list(rows), [gain - 1 for gain in rows.values()], left=1, color=colours)
        axis.bar_label(bars, [f"{gain:.2f}×" for gain in rows.values()], padding=3)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(xscale="log", xlim=(0.03, 12), title=title, ylim=(len(rows) - 0.4, -0.6))
        axis.set_xticks([0.1, 1, 10], ["0.1×", "1×", "10×"])
    axes[-1].set_xlabel("their time over cudaflow's")
    undated = {"Date": None, "Creator": None}
    figure.savefig(
        DOCS / "pictures/speed.svg", metadata=undated, bbox_inches="tight", pad_inches=0.3
    )


if __name__ == "__main__":
    main()
