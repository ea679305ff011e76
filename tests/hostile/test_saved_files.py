"""Each kind of file that people edit, as their editors save it, reads like the clean one."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from support import DATA, ROOT, llama, refused, sw, sw_json, write

LAYERS = ROOT / "configs/balance-layers.json"
BALANCE = ("--pp", 2, "--micro-batches", 4, "--memory", "90GB")
RUNS = "gpu,gpus,seq,global_batch,layers,hidden,ffn,heads,vocab,tp,step_s\nH200,2,512,4,2,256,512,4,1000,2,1.5\n"
FILES = {
    "job.toml": (f"# é\nmodel = '{DATA}/llama'\nsteps = ['plan']\n\n[mesh]\ntp = 2\n", ("run",)),
    "olmo2.toml": (
        (ROOT / "docs/examples/families/olmo2.toml").read_text(),
        ("plan", DATA / "llama/config.json", "--family", "olmo2", "--plugin"),
    ),
    "gpu.toml": ((ROOT / "configs/gpus/H200.toml").read_text(), ("estimate", DATA / "llama", "--serve", "--gpu")),
    "config.json": ((DATA / "llama/config.json").read_text(), ("plan", "--tp", 2)),
    "layers.json": (LAYERS.read_text(), ("balance", *BALANCE)),
    "score.yaml": ("offset: [1, -1]\nrecompute: [3, 0]\n", ("balance", LAYERS, *BALANCE, "--score")),
    "runs.csv": (RUNS, ("estimate", "--table")),
}
FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n\n")).encode(),
    "no last line break": lambda text: text.rstrip().encode(),
}
OTHER_ENCODINGS = {
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16, unmarked": lambda text: text.encode("utf-16-le"),
    "Windows-1252": lambda text: (text + "\n# café").encode("cp1252"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_every_file(name):
    text, command = FILES[name]
    clean = sw_json(*command, write(name, text))
    for form, saved in FORMS.items():
        Path(name).write_bytes(saved(text))
        assert sw_json(*command, name) == clean, form
    for saved in OTHER_ENCODINGS.values():
        Path(name).write_bytes(saved(text))
        refused(*command, name, says=[f"{name} is not UTF-8 text", "save it as UTF-8"])


def test_odd_spaces_in_yaml_are_named():
    refused(*FILES["score.yaml"][1], write("mac.yaml", "offset: [1, -1]\rrecompute: true\r"), says=["carriage return"])
    pasted = write("score.yaml", "offset: [1, -1]\n\u00a0recompute: [3, 0]\n")
    refused(*FILES["score.yaml"][1], pasted, says=["no-break space", "score.yaml:2"])


def test_quoted_cells_keep_their_text():
    header, *rows = RUNS.splitlines()
    remarks = ['a, "b"', "two\nlines", '5" disk', ""]
    typed = ['"a, ""b"""', '"two\r\nlines"', '5" disk', '""']
    text = "\n".join([header + ",remark", *(f"{rows[-1]},{remark}" for remark in typed)])
    table = csv.DictReader(io.StringIO(sw("estimate", "--table", write("runs.csv", text)).stdout))
    assert [row["remark"] for row in table] == remarks
    refused("estimate", "--table", write("runs.csv", text + '\n"open'), says=["never closed", "runs.csv:7"])
    swallowing = f'{header},remark\n{rows[-1]},"open\n{rows[-1]},"closed"\n'
    refused("estimate", "--table", write("runs.csv", swallowing), says=["never closed", "runs.csv:2"])


def test_a_table_from_a_european_spreadsheet():
    def estimates(text):
        line = sw("estimate", "--table", write("runs.csv", text)).stdout.splitlines()[-1]
        return [float(cell.replace(",", ".")) for cell in line.split(";" if ";" in line else ",")[-4:]]

    european = "Runs of May;;\n;;\n" + RUNS.upper().replace(",", ";").replace("1.5", "1,5")
    assert estimates(european) == estimates(RUNS)


def test_infinity_in_a_config_is_read_and_written_back():
    llama(time_step_limit=[0.0, float("inf")])
    for command in ("split", "merge"):
        sw(command, "model", "--dtype", "bf16", "-o", command)
        assert json.loads(Path(command, "config.json").read_text())["time_step_limit"] == [0.0, float("inf")]
        sw("check", command, "--against", "model", "--dtype", "bf16")


@pytest.mark.parametrize(
    ("text", "meant"),
    [("[Mesh]\ntp = 2", "mesh"), ("[mesh]\nTP = 2", "tp"), ("[patterns]\nembedding = 'COL'", "col")],
)
def test_the_wrong_letter_case_gets_the_right_one(text, meant):
    message = refused("plan", DATA / "llama", "--config", write("job.toml", text), says=[f"did you mean `{meant}`"])
    assert re.search(r"job\.toml:\d", message)
