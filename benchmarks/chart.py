"""Draw docs/benchmarks.png from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def main() -> None:
    text = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    text = re.sub(r"## Whole scripts.*?\n## ", "", text, flags=re.DOTALL)  # Not warm times.
    # Match the rows that have a time after the ratio, which excludes the table of variants.
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+)x \| [\d.]+ m?s", text, re.MULTILINE)
    ratios, names = zip(
        *sorted((float(ratio), name.replace("`", "")) for name, ratio in rows), strict=True
    )
    figure = Figure((8, 1 + len(rows) / 4.5), layout="constrained")
    ax = figure.subplots()
    colors = ["#2166ac" if ratio >= 1 else "#b2182b" for ratio in ratios]
    bars = ax.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colors)
    ax.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3, fontsize="small")
    ax.set(xscale="log", xlim=(0.3, 2 * max(ratios)), xlabel="warm speed over the fastest peer's")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    ax.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    ax.margins(y=0.01)
    figure.savefig(DOCS_DIRECTORY / "benchmarks.png", dpi=90)


if __name__ == "__main__":
    main()
