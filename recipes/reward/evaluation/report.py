"""report.html: one page that needs no network and runs no script."""

import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
lazy import matplotlib
lazy from matplotlib.figure import Figure

from launcher.console import rows_with_intervals
from launcher.storage import atomic
from recipes.common.feedback.records import Kind
from recipes.common.packing.trees import common_length
from recipes.common.rewards.metrics import Judgement
from recipes.common.text.encoder import Encoder

MISTAKES, MOST_POINTS, MOST_CHARACTERS = 10, 1000, 1500
BLUE, ORANGE = "#2166ac", "#d6604d"


@dataclass(frozen=True)
class Heading:
    """What the figures are of, and what to make of them."""

    title: str
    about: dict[str, str]
    notes: list[str]


def write_report(
    path: Path,
    heading: Heading,
    metrics: dict[str, float],
    judgement: Judgement | None,
    encoder: Encoder,
    history: Sequence[dict[str, Any]] = (),
    curve: Sequence[dict[str, float]] = (),
    generator: str = "reward-launcher",
) -> None:
    template = jinja2.Template((Path(__file__).parent / "report.html.jinja").read_text(), autoescape=True)
    page = template.render(
        title=heading.title,
        generator=generator,
        notes=heading.notes,
        about=heading.about | {"date": time.strftime("%Y-%m-%d %H:%M %Z")},
        metrics=rows_with_intervals(metrics),
        plots=_plots(judgement, list(history), curve),
        mistakes=list(_mistakes(judgement, encoder)) if judgement else [],
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _plots(judgement: Judgement | None, history: list[dict[str, Any]], curve: Sequence[dict[str, float]]) -> str:
    panels: list[Any] = [(_learning_curve, curve)] if curve else []
    if any("fit/l2" in row for row in history):
        panels.append((_regularisation_path, history))
    elif history:
        panels.append((_loss_curves, history))
    if judgement:
        panels += [(_histogram, judgement), (_against_length, judgement)]
        panels += [(_calibration, judgement)] if judgement.calibration() else []
    rows = (len(panels) + 1) // 2
    style: Any = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    with matplotlib.rc_context(style):
        figure, svg = Figure(figsize=(10, 3.5 * rows)), io.StringIO()
        figure.subplots_adjust(0.07, 0.15 / rows, 0.98, 1 - 0.1 / rows, 0.2, 0.4)
        for position, (draw, source) in enumerate(panels, 1):
            draw(figure.add_subplot(rows, 2, position), source)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _learning_curve(axes: Any, curve: Sequence[dict[str, float]]) -> None:
    name, rows = "accuracy" if "accuracy" in curve[0] else "loss", [point["rows"] for point in curve]
    axes.plot(np.log2(rows), [point[name] for point in curve], color=BLUE, marker="o")
    axes.set_xticks(np.log2(rows), [f"{count:,}" for count in rows])
    axes.set(title="Learning curve of a linear head", xlabel="training rows", ylabel=f"cross-validated {name}")


def _loss_curves(axes: Any, history: list[dict[str, Any]]) -> None:
    for name, colour, marker in (("train/loss", BLUE, ""), ("validation/loss", ORANGE, "o")):
        if points := [(row["step"], row[name]) for row in history if row.get(name) is not None]:
            axes.plot(*np.array(points[:: len(points) // MOST_POINTS + 1]).T, color=colour, marker=marker, label=name)
            axes.legend(frameon=False)
    axes.set(title="Loss", xlabel="step")


def _regularisation_path(axes: Any, history: list[dict[str, Any]]) -> None:
    path = [row for row in history if "fit/l2" in row]
    for layer in sorted({row["fit/layer"] for row in path}):
        points = np.array([(row["fit/l2"], row["fit/cv_loss"]) for row in path if row["fit/layer"] == layer], float)
        axes.plot(np.log10(points[:, 0]), points[:, 1], marker=".", label=f"layer {layer}")
    axes.legend(frameon=False)
    axes.set(title="Cross-validated loss", xlabel="log10 of the L2 strength")


def _sides(judgement: Judgement) -> list[tuple[str, str, np.ndarray]]:
    """(label, colour, reads) for the preferred texts and the others."""
    pairs, thumbs = judgement.targets.comparisons, judgement.targets.thumbs
    decided, up = pairs.probability > 0.5, thumbs.value > 0.5
    sides = [
        ("preferred", BLUE, np.union1d(pairs.first[decided].numpy(), thumbs.read[up].numpy())),
        ("not preferred", ORANGE, np.union1d(pairs.second[decided].numpy(), thumbs.read[~up].numpy())),
    ]
    return [side for side in sides if len(side[2])] or [("all texts", BLUE, np.arange(len(judgement.rewards)))]


def _histogram(axes: Any, judgement: Judgement) -> None:
    rewards = np.nan_to_num(judgement.rewards.astype(float))
    edges = np.histogram_bin_edges(rewards, 25)
    for label, colour, reads in _sides(judgement):
        axes.stairs(np.histogram(rewards[reads], edges)[0], edges, fill=True, alpha=0.5, color=colour, label=label)
    axes.legend(frameon=False)
    axes.set(title="Rewards", xlabel="reward", ylabel="texts")


def _against_length(axes: Any, judgement: Judgement) -> None:
    lengths = judgement.examples.answer_lengths
    for _, colour, reads in _sides(judgement):
        reads = reads[:: len(reads) // MOST_POINTS + 1]
        axes.plot(lengths[reads], judgement.rewards[reads], ".", alpha=0.4, markersize=4, color=colour)
    axes.set(title="Reward against length", xlabel="tokens in the answer", ylabel="reward")


def _calibration(axes: Any, judgement: Judgement) -> None:
    confidence, right, weight = np.array(judgement.calibration()).T
    axes.plot([0.5, 1], [0.5, 1], color="grey", linestyle=":")
    axes.scatter(confidence, right, s=15 + 300 * weight / weight.sum(), color=BLUE)
    axes.set(title="Calibration (area shows the rows)", xlabel="model's confidence", ylabel="share right")


def _mistakes(judgement: Judgement, encoder: Encoder) -> Iterator[dict[str, Any]]:
    for index in np.argsort(-judgement.losses)[:MISTAKES]:
        example, rewards = judgement.examples[index : index + 1], judgement.rewards_by_example[index]
        texts, labels, kind = example.texts(), example.labels()[0], example.column("kind")[0]
        if kind == Kind.PAIR and labels[0] > 0.5 and rewards[0] > rewards[1]:
            continue
        names = [f"labelled {', '.join(f'{label:g}' for label in labels)}"]
        if kind == Kind.PAIR:
            names = ["preferred", "not preferred"] if labels[0] > 0.5 else ["tied", "tied"]
        elif kind == Kind.RANKING:
            names = [f"place {1 + (labels > label).sum()}" for label in labels]
        shared = min(common_length(texts[0], text) for text in texts) if len(texts) > 1 else 0
        shown = [", ".join(f"{reward:.2f}" for reward in part) for part in np.array_split(rewards, len(texts))]
        answers = [_shortened(encoder.decode(text[shared:])) for text in texts[:8]]
        prompt = _shortened(encoder.decode(texts[0][:shared]))
        yield {
            "where": example.where(0, short=True),
            "prompt": prompt,
            "answers": list(zip(names, shown, answers, strict=False)),
        }


def _shortened(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
