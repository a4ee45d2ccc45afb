"""Results as Markdown tables and as a chart."""

import itertools
import math
import pathlib
import statistics
from collections.abc import Iterable, Mapping, Sequence

import matplotlib.pyplot as plt

from benchmarks.suites import Result

HEADER = (
    "| Case | Step | jops, ms | vs stock JAX | vs PyTorch | vs ONNX Runtime | Compile, s "
    "| Temporary, MB | Others, ms |\n"
    "|---|---|--:|--:|--:|--:|--:|--:|---|"
)
_PEERS = {"stock": "stock JAX", "torch": "PyTorch"}
_EVERY_PEER = (*_PEERS, "onnxruntime")


def _speedup(result: Result, peer: str) -> float | None:
    return result.seconds[peer] / result.seconds["jops"] if peer in result.seconds else None


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def _beside_stock(values: Mapping[str, float], unit: float, digits: int) -> str:
    return " / ".join(
        f"{values[k] / unit:.{digits}f}" for k in ("jops", "stock") if k in values
    )


def line(result: Result) -> str:
    """Ratios are speed-ups. Compile time and memory are jops's, then stock JAX's."""
    others = {k: v for k, v in result.seconds.items() if k not in ("jops", *_EVERY_PEER)}
    cells = [
        result.name,
        result.mode,
        f"{result.seconds['jops'] * 1e3:.3g}",
        *(_times(_speedup(result, peer)) for peer in _EVERY_PEER),
        _beside_stock(result.compile_seconds, 1, 2),
        _beside_stock(result.temporary_bytes, 1e6, 0),
        ", ".join(f"{k} {v * 1e3:.3g}" for k, v in sorted(others.items())),
    ]
    return f"| {' | '.join(cells)} |"


def _mean(results: Iterable[Result], mode: str, peer: str) -> float | None:
    ratios = [ratio for r in results if r.mode == mode and (ratio := _speedup(r, peer))]
    return statistics.geometric_mean(ratios) if ratios else None


def means(results: Sequence[Result]) -> str:
    return "\n".join(
        f"| **geometric mean** | {mode} | | "
        + " | ".join(_times(_mean(results, mode, peer)) for peer in _EVERY_PEER)
        + " | | | |"
        for mode in sorted({result.mode for result in results})
    )


def families(results: Sequence[Result]) -> str:
    """Geometric means, and in brackets the worst case."""
    columns = list(itertools.product(("training", "forward"), reversed(_PEERS)))
    titles = (f"{mode.capitalize()} vs {_PEERS[peer]}" for mode, peer in columns)
    lines = [f"| Family | Cases | {' | '.join(titles)} |", "|---" + "|--:" * 5 + "|"]
    for family in [*sorted({r.family for r in results}), "all"]:
        some = [r for r in results if family in (r.family, "all")]
        cells = [family, str(len(some) // 2)]
        for mode, peer in columns:
            worst = min(_speedup(r, peer) or math.inf for r in some if r.mode == mode)
            cells.append(f"{_times(_mean(some, mode, peer))} ({_times(worst)})")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(suites: Mapping[str, Sequence[Result]], path: pathlib.Path) -> None:
    """One dot per training step, and a bar at each suite's geometric mean."""
    suites = {name: each for name, each in suites.items() if _mean(each, "training", "stock")}
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, (peer, title) in zip(axes, _PEERS.items(), strict=True):
        for row, results in enumerate(suites.values()):
            ratios = [x for r in results if r.mode == "training" and (x := _speedup(r, peer))]
            axis.plot(ratios, [row] * len(ratios), "o", color="tab:blue", alpha=0.35)
            axis.plot(
                _mean(results, "training", peer), row, "k|", markersize=22, markeredgewidth=2
            )
        axis.axvline(1, color="gray", linewidth=1)
        axis.set(xscale="log", xlabel=f"training step: times faster than {title}")
        axis.xaxis.set_major_formatter("{x:g}")
    axes[0].set_yticks(range(len(suites)), list(suites))
    axes[0].set_ylim(len(suites) - 0.5, -0.5)
    figure.savefig(path, dpi=110)
