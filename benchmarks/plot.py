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
    styles = {"automatic": {"marker": "D", "color": "#0b6bcb", "zorder": 3}}
    for line, ratios in enumerate(rows.values()):
        for name, values in ratios.items():
            middle = statistics.median(values)
            if name in styles:
                span = [[middle - min(values)], [max(values) - middle]]
                axes.errorbar(middle, line, xerr=span, label=None if line else "Automatic N", **styles[name])
            elif name.startswith("N"):
                axes.plot(middle, line, marker=f"${name.split()[-1]}$", color="#666", markersize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlabel("Against plain decoding. A digit is that fixed N.")
    axes.invert_yaxis()
    axes.grid(color="#eee")
    axes.legend()
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main()
