"""Draw the SVG plots in docs/plots, from speed.json, growth.json (written by `bench.gpu`) and calculations."""

import json

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench import REPOSITORY_ROOT
from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE, count_max_kv_blocks
from longread_backends.models.unlimited_ocr.image_processor import BASE_TOKEN_COUNT
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_kernels.window import Window

# For Unlimited-OCR.
KV_BYTES_PER_TOKEN = 61_440
WINDOW_SIZE = 128
OUTPUT_TOKENS_PER_PAGE = 700  # The mean of the recorded pages.


def draw_line_plot(name, title, x_label, y_label, curves, **axes_options):
    """Save `curves`, a dict of (x, y) lists by label, as `name`.svg. Labels that start with "Full" are dashed."""
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=label, linestyle="--" if label.startswith("Full") else "-")
    axes.set(xlabel=x_label, ylabel=y_label, **axes_options or {"ylim": 0})
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    save_figure(figure, name)


def save_figure(figure, name):
    """Write `figure` to docs/plots/`name`.svg, without metadata or random ids, so that the file is reproducible."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(REPOSITORY_ROOT / "docs" / "plots" / f"{name}.svg", metadata={"Date": None, "Creator": None})


def draw_speed_plot():
    """Draw each engine's seconds per page from speed.json, which holds times that `bench.speed` printed."""
    groups = json.loads((REPOSITORY_ROOT / "bench" / "speed.json").read_text())
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=[len(group["seconds"]) for group in groups])
    for axes, group in zip(panels, groups, strict=True):
        engine_names, durations_seconds = zip(*reversed(group["seconds"].items()), strict=True)
        colors = ["tab:blue" if name.startswith("Longread") else "silver" for name in engine_names]
        axes.bar_label(
            axes.barh(engine_names, [duration / group["pages"] for duration in durations_seconds], color=colors),
            fmt=" %.1f",
        )
        axes.set_title(f"{group['pages']} {group['name']}", fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Seconds a page")
    save_figure(figure, "speed")


def compute_prompt_length(page_count):
    """Return the tokens in Unlimited-OCR's prompt for `page_count` pages in base mode."""
    return BASE_TOKEN_COUNT * page_count + 5


def count_reserved_slots(page_count, window):
    """Return the KV slots that the scheduler reserves for `page_count` pages with output of the mean length."""
    return KV_BLOCK_SIZE * count_max_kv_blocks(
        Window(compute_prompt_length(page_count), window), OUTPUT_TOKENS_PER_PAGE * page_count, MAX_DRAFT_TOKENS
    )


def draw_growth_plots():
    """Draw KV memory and step time against output length, from growth.json."""
    results = json.loads((REPOSITORY_ROOT / "bench" / "growth.json").read_text())
    memory_curves = {}
    step_curves = {}
    for label, points in results["curves"].items():
        memory_curves[label] = [(length, slot_count * KV_BYTES_PER_TOKEN / 1e6) for length, slot_count, _ in points]
        step_curves[label] = [(length, step_seconds * 1e3) for length, _, step_seconds in points]
    draw_line_plot("memory", "KV of a one-page request, from the pool", "Output tokens", "MB", memory_curves)
    draw_line_plot("step", f"A step of 32 requests, {results['device']}", "Output tokens", "ms", step_curves)


def draw_prefix_plot():
    """Draw the calculated prefix length and final full-attention KV length, for page groups of 1 to 40."""
    prefix_points = [(page_count, compute_prompt_length(page_count)) for page_count in range(1, 41)]
    full_points = [(page_count, length + OUTPUT_TOKENS_PER_PAGE * page_count) for page_count, length in prefix_points]
    curves = {"Prefix, L_m": prefix_points, "Full attention's KV at the end": full_points}
    draw_line_plot("prefix", "Prefix against pages (calculated)", "Pages in a pass", "Tokens", curves)


def draw_capacity_plot():
    """Draw the calculated number of requests that fit in a KV pool of 2 to 64 GB."""
    curves = {}
    for page_count, pages_label in ((1, "1 page"), (20, "20 pages")):
        for attention_label, window in (("R-SWA", WINDOW_SIZE), ("Full attention", None)):
            request_bytes = KV_BYTES_PER_TOKEN * count_reserved_slots(page_count, window)
            points = [(pool_gb, pool_gb * 1e9 // request_bytes) for pool_gb in range(2, 65)]
            curves[f"{attention_label}, {pages_label}"] = points
    draw_line_plot("requests", "Requests that fit (calculated)", "KV pool, GB", "Requests", curves, yscale="log")


def main():
    draw_speed_plot()
    draw_growth_plots()
    draw_prefix_plot()
    draw_capacity_plot()


if __name__ == "__main__":
    main()
