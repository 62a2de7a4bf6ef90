"""Draw the Grafana dashboard's panels and queries with matplotlib, from a real Prometheus that scrapes a busy server.

The server's model and backend are chosen by the LONGREAD_* variables. The arguments are the documents to send.
"""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, PercentFormatter

from bench import REPOSITORY_ROOT
from bench.servers import load_dashboard_panels, start_longread_server, start_prometheus

SUBMIT_INTERVAL_SECONDS = 25  # Between documents.
RATE_INTERVAL = "60s"  # Substituted for Grafana's $__rate_interval.
UNIT_FORMATTERS = {
    "percentunit": lambda: PercentFormatter(1),
    "bytes": lambda: EngFormatter("B"),
    "s": lambda: EngFormatter("s"),
}


def _format_legend(legend_format, labels):
    """Replace each {{name}} in Grafana's `legend_format` with `labels[name]`."""
    return re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], legend_format)


def draw_panel(axes, panel, prometheus, start_time, end_time):
    """Plot the queries of a Grafana `panel` on `axes`, between two Unix times, with the x-axis in minutes."""
    for panel_query in panel["targets"]:
        expression = panel_query["expr"].replace("$__rate_interval", RATE_INTERVAL)
        params = {"query": expression, "start": start_time, "end": end_time, "step": 2}
        for series in prometheus.http_client.get("/api/v1/query_range", params=params).json()["data"]["result"]:
            minutes = [(timestamp - start_time) / 60 for timestamp, _ in series["values"]]
            values = [float(value) for _, value in series["values"]]
            axes.plot(minutes, values, label=_format_legend(panel_query["legendFormat"], series["metric"]))
    axes.set(ylim=0, xlim=(0, (end_time - start_time) / 60))
    axes.set_title(panel["title"], fontsize=9, loc="left")
    create_formatter = UNIT_FORMATTERS.get(panel["fieldConfig"]["defaults"]["unit"], lambda: FormatStrFormatter("%g"))
    axes.yaxis.set_major_formatter(create_formatter())
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=7, ncols=2)


def main():
    with start_longread_server() as server, start_prometheus(server.url) as prometheus, ThreadPoolExecutor() as pool:
        start_time = time.time()
        for filename in sys.argv[1:]:
            time.sleep(SUBMIT_INTERVAL_SECONDS)
            pool.submit(server.http_client.post, "/ocr", files={"file": Path(filename).read_bytes()})
        pool.shutdown()
        time.sleep(SUBMIT_INTERVAL_SECONDS)
        figure = Figure(figsize=(16, 10), layout="constrained")
        end_time = time.time()
        figure.supxlabel("Minutes", fontsize=9)
        row_figures = iter(figure.subfigures(sum(panel["type"] == "row" for panel in load_dashboard_panels())))
        for panel in load_dashboard_panels():
            if panel["type"] == "row":
                row_figure = next(row_figures)
                row_figure.suptitle(panel["title"], x=0, ha="left", weight="bold")
                row_axes = iter(row_figure.subplots(1, 4))
            else:
                draw_panel(next(row_axes), panel, prometheus, start_time, end_time)
    figure.savefig(REPOSITORY_ROOT / "docs" / "plots" / "dashboard.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()
