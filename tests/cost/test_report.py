"""The HTML pages."""

import html.parser
import json
import subprocess
from pathlib import Path

import pytest
from estimating import MIXTURE, config, flags
from support import ROOT, distinct, refused, save, sw, sw_json

ODD = "<script>alert(1)</script><img src=x>&amp;\"'"
CUTS, MEMORY, TIMELINE, TRADE = "How each tensor is cut", "Memory by stage", "Pipeline timeline", "Time against memory"
JOB = flags(gpu="H100-80GB", gpus=4, global_batch=4, seq=1024)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        if self.tags and data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data)


def page_of(*words, status=0):
    sw(*words, "--report", "page.html", "--force", status=status)
    page = Page(Path("page.html").read_text())
    assert page.tags.count("script") == 1 and not page.attributes & {"src", "href"}
    return page


@pytest.mark.parametrize(
    ("words", "headings"),
    [
        (("plan", "model", "--tp", 2, "--pp", 2, "--ep", 2), {CUTS, MEMORY}),
        (("estimate", "model", "--pp", 2, "--ep", 2, *JOB), {CUTS, MEMORY, TIMELINE}),
        (("estimate", "model", "--serve", "--gpu", "H200"), {CUTS, "Memory by rank"}),
        (("search", "model", "--ep", 1, *JOB), {CUTS, MEMORY, TIMELINE, TRADE}),
        (("balance", "model", "--pp", 2, *JOB), {MEMORY, TIMELINE, TRADE}),
    ],
)
def test_each_command_writes_its_sections(words, headings):
    config(**MIXTURE | {"intermediate_size": 1024})
    assert set(page_of(*words).texts["h2"]) >= headings


def test_a_cut_is_drawn_with_a_box_for_each_rank():
    config(num_hidden_layers=1)
    hints = page_of("plan", "model", "--tp", 4).texts["title"]
    # Seven projections, the embedding and the head.
    assert [hints.count(f"tp {rank}") for rank in range(5)] == [9, 9, 9, 9, 0]


def test_names_stay_text():
    save("odd/model.safetensors", distinct({ODD: (4, 4)}))
    assert ODD in page_of("plan", "odd", "--fsdp", 2).texts["td"]
    layers = json.loads((ROOT / "configs/balance-layers.json").read_text()) | {"name": ODD}
    Path("layers.json").write_text(json.dumps(layers))
    assert page_of("balance", "layers.json", *flags(pp=2, micro_batches=2, memory="200GB")).texts["h1"] == [ODD]


def test_a_report_replaces_nothing_unasked():
    config(num_hidden_layers=1)
    sw("plan", "model", "--report", "page.html")
    refused("plan", "model", "--report", "page.html", says=["already exists", "--force"])
    refused("plan", "model", "--report", "model/config.json", "--force", says=["an input of this job"])


def test_a_browser_draws_the_page_and_sorts_its_table(peers, tmp_path):
    config(num_hidden_layers=4)
    layouts = sw_json("search", "model", *JOB, "--report", "page.html")["layouts"]
    probe = """<script>
      const table = document.querySelector("table");
      const name = [...table.rows[0].cells].find(cell => cell.textContent == "GiB");
      const click = () => (name.click(), [...table.tBodies[0].rows].map(row => +row.cells[0].textContent));
      const widths = [...document.querySelectorAll("figure svg")].map(svg => svg.getBBox().width);
      document.body.innerHTML = "<output>" + JSON.stringify([click(), click(), widths]) + "</output>";
    </script>"""
    probed = tmp_path / "probed.html"
    probed.write_text(Path("page.html").read_text() + probe)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--no-first-run",
               f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", probed.as_uri()]  # fmt: skip
    shown = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout
    rising, falling, widths = json.loads(Page(shown).texts["output"][0])
    sizes = [one["needed_gib"] for one in layouts]
    assert sizes != sorted(sizes)
    assert [sizes[place - 1] for place in rising] == sorted(sizes)
    assert [sizes[place - 1] for place in falling] == sorted(sizes, reverse=True)
    assert len(widths) == 4 and min(widths) > 1000
