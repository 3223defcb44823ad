"""The monitor's liveness and readiness probes, and its Prometheus endpoint, during a real run."""

import json
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.support.saved_runs import grpo_with
from verl_like import ConfigError


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


def test_the_probes_follow_loading_training_and_a_stall(run):
    port, seen = find_free_port(), []

    def probe(after=0):
        time.sleep(after)
        seen.append([get(port, path)[0] for path in ("/healthz", "/readyz")])

    def dataflow(job):
        probe()
        grpo_with({2: probe, 3: lambda: probe(after=2.1), 4: probe})(job)

    settings = [f"trainer.monitor.port={port}", "trainer.monitor.stall_timeout=2", "trainer.total_training_steps=4"]
    run.train(*settings, dataflow=dataflow)
    assert seen == [[200, 503], [200, 200], [503, 503], [200, 200]] and get(port, "/healthz")[0] is None
    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConfigError, match="Choose another port"):
        run.train(*settings)


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs a Prometheus server on the PATH")
def test_prometheus_scrapes_a_live_run(run, tmp_path):
    port, prometheus_port, found = find_free_port(), find_free_port(), []
    scrape = {"job_name": "run", "scrape_interval": "200ms", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    query = urllib.parse.urlencode({"query": 'verl_like_metric{name="critic/score/mean"}'})

    def query_prometheus():
        deadline = time.monotonic() + 60
        while not found and time.monotonic() < deadline:
            time.sleep(0.2)
            status, text = get(prometheus_port, f"/api/v1/query?{query}")
            found.extend(json.loads(text)["data"]["result"] if status == 200 else [])

    options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{prometheus_port}",
    ]
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path) as server:
        try:
            run.train(
                f"trainer.monitor.port={port}",
                "trainer.total_training_steps=2",
                dataflow=grpo_with({2: query_prometheus}),
            )
        finally:
            server.kill()
    assert [float(series["value"][1]) for series in found] == [run.metrics[1]["critic/score/mean"]]
