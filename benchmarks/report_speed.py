"""How long the report of a 10,000-layer model takes to write, to open and to use.

python benchmarks/report_speed.py [RUN]

Without RUN it first profiles such a model. It needs playwright, and chromium on PATH.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from hotlap.report import outputs
from hotlap.results.folder import read_record

TRIES = 5
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def profile_many_layers(folder):
    import torch
    from torch import nn

    import hotlap

    blocks = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))) for _ in range(100))
    workload = hotlap.Workload(nn.Sequential(*blocks), torch.randn(2, 4))
    hotlap.profile(workload, mode="infer", steps=3, recipe="threads=1", out=folder)
    return folder


def seconds(page, action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    page.evaluate(PAINTED)
    return time.perf_counter() - began


def one_visit(browser, report):
    page = browser.new_page()
    tree = page.locator(".tree")
    times = {
        "open": seconds(page, page.goto, report.as_uri()),
        "first sort": seconds(page, tree.locator("th", has_text="Forward").click),
        "unfold all": seconds(page, tree.get_by_text("Unfold all").click),
        "filter": seconds(page, tree.get_by_label("Filter").fill, "99.9"),
    }
    page.close()
    return times


def main():
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        folder = Path(scratch)
        record = read_record(Path(sys.argv[1]) if sys.argv[1:] else profile_many_layers(folder))
        began = time.perf_counter()
        outputs.write_outputs(folder, record)
        report = folder / outputs.REPORT
        print(
            f"{len(record.layers):,} layers: all files written in "
            f"{time.perf_counter() - began:.2f} s; the page is {report.stat().st_size / 1e6:.1f} MB"
        )
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        visits = [one_visit(browser, report) for _ in range(TRIES)]
    for name in visits[0]:
        times = [visit[name] for visit in visits]
        print(f"{name:11} median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
