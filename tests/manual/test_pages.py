"""Every command in the manual runs and prints what the manual shows, and the manual names every flag and no other."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from manual.pages import PAGES, blocks_of, furnish
from support import BUILD, DATA, ROOT, SANITIZED, sw, write

# These need an installed copy, and have tests of their own.
TUTORIALS = ("commands.md", "embedding.md", "extending.md", "storage.md", "torch.md")
HAS_MPI = (BUILD / "plugins/runtimes/mpi.so").exists() and shutil.which("mpirun") and not SANITIZED
COMMANDS = re.findall(r"^  ([a-z]+)  ", sw("--help").stdout, re.M)
MANUAL = "".join(page.read_text() for page in PAGES)


def shell(script, environment):
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, script + done.stdout[-2000:] + done.stderr
    return done.stdout


def follow(page, environment, is_exact=True):
    """A file's block starts with its name in a comment, and a later command must use it."""
    blocks = blocks_of(page)
    for number, (language, text) in enumerate(blocks):
        if language in ("toml", "yaml"):
            name = write(re.match(r"# (\S+\.(toml|yaml))", text)[1], text).name
            assert any(name in later for _, later in blocks[number + 1 :])
        elif language == "sh":
            left_out = ("./dev", *([] if HAS_MPI else ["mpirun"]))
            shell(
                "".join(line for line in text.splitlines(keepends=True) if not line.startswith(left_out)), environment
            )
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", text, re.M):
                pattern = re.sub(r"\\\([\d\\.]+\\ s\\\)", r"\\(.* s\\)", re.escape(shown)).replace(
                    "\\.\\.\\.\\\n", "(?s:.*)"
                )
                printed = shell(command, environment)
                assert not is_exact or re.fullmatch(pattern, printed), printed


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in TUTORIALS], ids=lambda page: page.name)
def test_a_page_with_small_models(page):
    follow(page, furnish(DATA / "gpt2"), is_exact=page.name != "README.md")


def test_the_readme_with_the_published_model(gpt2):
    from huggingface_hub import hf_hub_download

    follow(PAGES[0], furnish(Path(hf_hub_download(gpt2, "model.safetensors")).parent))


def test_the_examples_under_help():
    environment = furnish(DATA / "gpt2")
    for page in ("job-file.md", "pipeline.md"):
        for language, text in blocks_of(ROOT / "docs" / page):
            if language in ("toml", "yaml"):
                write(text.split()[1], text)
    shutil.copy("hub/models--meta-llama--Llama-3.1-8B/snapshots/0/config.json", ".")
    write("train.yaml", "offset: [1, 0, 0, -1]\nrecompute: true")
    write("requests.jsonl", '{"rule": "softmax", "mesh": [2], "inputs": [{"shape": [4, 4], "dims_mapping": [0, -1]}]}')
    # Their outputs would otherwise land in the checkout.
    Path("configs").unlink()
    shutil.copytree(ROOT / "configs", "configs")
    Path("tests").symlink_to(ROOT / "tests")
    examples = [
        line for name in COMMANDS for line in re.findall(r"^  (shardwright .*)", sw(name, "--help").stdout, re.M)
    ]
    assert len(examples) > 20
    for example in examples:
        shell(example.replace("build/libmy_layer.so", "build/tests/adapter.so"), environment)


def test_the_development_commands_exist_and_ci_runs_those_of_the_readme():
    usage = subprocess.run([ROOT / "dev", "help"], capture_output=True, text=True).stdout
    assert set(re.findall(r"\./dev (\w+)", MANUAL)) <= {"help", *re.findall(r"^  (\w+)", usage, re.M)}
    for name in re.findall(r"\./dev bench ([a-z]+)", MANUAL):
        assert (ROOT / f"tests/bench/bench_{name}.py").exists()
    for line in re.findall(r"^\./dev \w+", MANUAL, re.M):
        assert line in (ROOT / ".ci/run").read_text()


def test_the_manual_has_every_flag_and_no_other():
    ours = {flag for name in COMMANDS for flag in re.findall(r"--[a-z][a-z-]*", sw(name, "--help").stdout)}
    written = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", MANUAL))
    others = {
        "--peers",
        "--thorough",
        "--rounds",
        "--prefix",
        "--libdir",
        "--build",
        "--master-addr",
        "--nproc-per-node",
    }
    others |= {"--recompute-", "--apply-layernorm-1p", "--pipeline-model-parallel-layout"}
    others |= {"--dist-ckpt-optim-fully-reshardable", "--use-checkpoint-args", "--attn-logit-softcapping"}
    others |= {"--vocab-size", "--vocab-extra-ids", "--my-router", "--my-rope-base", "--mpi", "--tokens"}
    others |= {"--load-format", "--model-loader-extra-config", "--tensor-parallel-size", "--hf-config-path"}
    others |= {"--ckpt-format", "--enable-expert-parallel", "--finetune"}
    others |= {"--moe-backend", "--moe-runner-backend", "--qk-layernorm"}
    others |= {"--tokenizer-model", "--transformer-impl", "--use-megatron-fsdp", "--only-live"}
    assert written - others == ours | {"--version"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in (re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings), (
                target,
                anchor,
            )
