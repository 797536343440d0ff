"""Draw the ratios that `automatic.py --json` wrote: python benchmarks/plot.py OUT.svg RESULTS.json..."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    out, *files = sys.argv[1:]
    rows = {title: ratios for file in files for title, ratios in json.loads(Path(file).read_text()).items()}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(8.5, 1 + 0.34 * len(rows)), layout="constrained")
    for line, ratios in enumerate(rows.values()):
        ours = ratios["automatic"]
        middle, label = statistics.median(ours), None if line else "Automatic N"
        span = [[middle - min(ours)], [max(ours) - middle]]
        axes.errorbar(middle, line, xerr=span, label=label, marker="D", color="#0b6bcb")
        fixed = sorted((statistics.median(v), name) for name, v in ratios.items() if name.startswith("N"))
        for index, (gain, name) in enumerate(fixed):  # Above and below in turn, or close ones overlap.
            axes.plot(gain, line + 0.2 * (-1) ** index, marker=f"${name.split()[-1]}$", color="#666")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlabel("Against plain decoding. A digit is that fixed N.")
    axes.invert_yaxis()
    axes.grid(color="#eee")
    axes.legend(loc="lower right")
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main()
