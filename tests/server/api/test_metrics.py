"""Tests of the metrics, and of the config, alert rules and dashboard in `docker/` with a real Prometheus."""

import math
import re
import subprocess

import yaml

from bench.servers import ALERT_RULES_PATH, load_dashboard_panels, start_prometheus
from tests.support.colored_pages import CORRECT_BLOCK_OUTPUTS, build_colored_pdf, transcribe_by_color
from tests.support.live_server import OTHER_API_KEY, build_file_part, build_user_messages
from tests.support.pdfs import build_pdf
from tests.support.programs import require_program
from tests.support.scripted_backend import echo_text_layer

OK_PAGES_SERIES = "longread_pages_total{status='ok'}"

needs_prometheus = require_program("promtool")


def run_promtool(*arguments, stdin_text=None):
    """Run promtool with `arguments`, and assert that it succeeds."""
    result = subprocess.run(["promtool", *arguments], input=stdin_text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_page_token_and_repair_counters_match_results(server, backend):
    async def omit_paragraph_once(request):
        backend.script = transcribe_correctly
        return "".join(CORRECT_BLOCK_OUTPUTS[:2]), "stop"

    async def transcribe_correctly(request):
        return transcribe_by_color(request)

    initial_metrics = server.fetch_metrics()
    backend.tokens_per_chunk = 5
    usages = [server.http_client.post("/ocr", files={"file": build_pdf("a", "")}).json()["usage"]]
    backend.script = omit_paragraph_once
    usages.append(server.http_client.post("/ocr", files={"file": build_colored_pdf()}).json()["usage"])
    increases = {name: value - initial_metrics.get(name, 0) for name, value in server.fetch_metrics().items()}
    expected = {"pages_total ok": 2, "pages_total blank": 1, "repairs_total mended": 1, "repair_requests_total": 1}
    expected |= {"time_to_first_page_seconds_count": 2, "time_to_first_token_seconds_count": 3}
    expected |= {"model_requests_total stop": 3, "http_requests_total /ocr 200": 2, "kv_evicted_tokens_total": 0}
    expected |= {"prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages)}
    expected |= {"generation_tokens_total": sum(usage["completion_tokens"] for usage in usages)}
    assert {name: increases[name] for name in expected} == expected


@needs_prometheus
def test_prometheus_scrape_gives_data_for_every_panel_and_alert_rule(server, backend):
    def query_values(query):
        """Return the current value of each series of the PromQL `query`, without NaNs."""
        params = {"query": query.replace("$__rate_interval", "1m")}
        result = prometheus.http_client.get("/api/v1/query", params=params).json()["data"]["result"]
        values = [float(series["value"][1]) for series in result]
        return [value for value in values if not math.isnan(value)]

    def send_requests_and_check_page_rate():
        server.http_client.post("/ocr", files={"file": build_pdf("a")}).raise_for_status()
        messages = build_user_messages(build_file_part(build_pdf("a")))
        server.http_client.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
        return any(query_values("rate(longread_pages_total[1m])"))

    backend.script = echo_text_layer
    backend.tokens_per_chunk = 2
    with start_prometheus(server.url, OTHER_API_KEY) as prometheus:
        server.wait_until(send_requests_and_check_page_rate)
        queries = [target["expr"] for panel in load_dashboard_panels() for target in panel.get("targets", ())]
        assert len(queries) == 27
        assert [query for query in queries if not query_values(query)] == []
        (group,) = prometheus.http_client.get("/api/v1/rules").json()["data"]["groups"]
        assert "err" not in {rule["health"] for rule in group["rules"]}
    metrics_text = server.http_client.get("/metrics").text
    run_promtool("check", "metrics", stdin_text=metrics_text)
    alert_metric_names = re.findall(r"longread_\w+", ALERT_RULES_PATH.read_text())
    assert not [name for name in alert_metric_names if f"\n{name}" not in metrics_text]


@needs_prometheus
def test_alert_rules_are_valid_and_each_fires_on_its_condition(tmp_path):
    series_by_alert = {
        "Down": {"up{job='longread'}": "0x99"},
        "NotReady": {"longread_ready": "0x99"},
        "Stalled": {
            "longread_queued_pages": "5x99",
            "longread_generation_tokens_total": "7x99",
            OK_PAGES_SERIES: "3x99",
        },
        "QueueNearlyFull": {"longread_queued_pages": "90x99", "longread_queued_pages_limit": "100x99"},
        "RefusingRequests": {"longread_http_requests_total{status='429'}": "0+1x99"},
        "EngineErrors": {"longread_model_requests_total{finish_reason='error'}": "0+1x99"},
        "KvPoolFull": {"longread_kv_cache_usage_perc": "0.95x99", "longread_num_requests_waiting": "1x99"},
        "PagesFailing": {OK_PAGES_SERIES: "0+9x99", OK_PAGES_SERIES.replace("ok", "failed"): "0+1x99"},
        "PagesSuspect": {OK_PAGES_SERIES: "0+2x99", OK_PAGES_SERIES.replace("ok", "suspect"): "0+1x99"},
    }
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
                    "eval_time": "90m",
                    "exp_samples": [{"labels": f"{{alertname='Longread{alert}'}}", "value": 1}],
                }
            ],
        }
        for alert, series in series_by_alert.items()
    ]
    tests_path = tmp_path / "tests.yml"
    tests_path.write_text(yaml.safe_dump({"rule_files": [str(ALERT_RULES_PATH)], "tests": tests}))
    run_promtool("check", "rules", ALERT_RULES_PATH)
    run_promtool("test", "rules", tests_path)
    assert len(series_by_alert) == ALERT_RULES_PATH.read_text().count("- alert:")
