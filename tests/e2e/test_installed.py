"""What someone with only an installed copy and the manual can do."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BUILD, DATA, ROOT, SANITIZED, load

pytestmark = pytest.mark.skipif(SANITIZED, reason="a sanitized library links only into sanitized programs")


# These tests are about packaging, and an optimised build takes twice as long.
QUICK = {"CXXFLAGS": "-O0"}


def shell(script, **variables):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SHARDWRIGHT")}
    environment |= {key: str(value) for key, value in variables.items()}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def variables_for(prefix, *more_on_path):
    path = os.pathsep.join(map(str, [*more_on_path, prefix / "bin", Path(sys.executable).parent, os.environ["PATH"]]))
    return {
        "prefix": prefix,
        "PATH": path,
        "PKG_CONFIG_PATH": next(prefix.rglob("pkgconfig")),
        "CMAKE_PREFIX_PATH": prefix,
    }


def steps_of(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S))


ROUND_TRIP = f"""
shardwright split '{DATA}/llama' --tp 3 --pp 2 -o out
shardwright verify out --against '{DATA}/llama'
shardwright merge out -o whole
shardwright check whole --against '{DATA}/llama'
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Installed in one place, then moved to another."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(
        ["meson", "install", "-C", BUILD, "--no-rebuild", "--quiet", "--destdir", folder / "first"], check=True
    )
    return next((folder / "first").rglob("bin")).parent.rename(folder / "moved")


def environment_with(folder, requirement):
    """An empty virtual environment, then one pip install."""
    shell(f"'{sys.executable}' -m venv '{folder}' && '{folder}/bin/pip' install --quiet '{requirement}'", **QUICK)
    return next(folder.glob("lib/*/site-packages/shardwright"))


@pytest.fixture(scope="module")
def wheel(peers, tmp_path_factory):
    """The package's folder, installed from the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    shell(f"'{ROOT}/dev' wheel '{folder}'", **QUICK)
    return environment_with(folder / "venv", next(folder.glob("*.whl")))


def test_a_moved_tree_runs_on_its_own(installed):
    text = shell(ROUND_TRIP + "shardwright plugins; ldd $prefix/bin/shardwright", **variables_for(installed))
    assert str(BUILD) not in text
    assert "skipped" not in text


@pytest.mark.usefixtures("slow")
def test_c_and_cpp_programs_build_against_it(installed):
    shutil.copytree(DATA / "gpt2", "model")
    steps = steps_of("embedding.md").partition("python - ")[0].replace("python layer/make_model.py", "")
    text = shell(steps, **variables_for(installed))
    assert "rank 2 holds project.weight[8:10]\nrank 2 holds scale.gain[8:10]" in text
    assert f"finished loading\nrank 1 of 3 holds {44 * 64 * 4} bytes" in text


def test_the_plugin_tutorial_word_for_word(peers, installed):
    text = shell(steps_of("extending.md"), **variables_for(installed))
    assert len(Path("layer/adapter.cpp").read_text().splitlines()) <= 60
    assert re.search(r"adapter\.down\.weight .* \[tp, whole\]", text)
    assert re.search(r"ok +op `scale`, from libops.so", text)
    assert "decoding 8 tokens after a prompt of 9 agrees with one full pass" in text
    assert text.count("agrees with") == 6
    assert re.search(r"wte\.weight .* replicated", text), "the strategy leaves the small table whole"
    assert max(np.abs(tensor).max() for tensor in load("out/clipped/model.safetensors").values()) == 0.5


@pytest.mark.usefixtures("slow")
def test_the_tutorial_of_commands_and_exporters(installed):
    shutil.copytree(DATA / "gpt2", "model")
    text = shell(steps_of("commands.md"), **variables_for(installed))
    assert len(Path("command/traffic.cpp").read_text().splitlines()) <= 60
    assert re.search(r"traffic +Count the numbers", text)
    config = json.loads(Path("model/config.json").read_text())
    # The second stage gets one hidden state for each of the job's 8 tokens.
    assert f"pp carries {8 * config['n_embd']} numbers" in text
    assert "zero_optimization" in json.loads(Path("ds_config.json").read_text())


def test_the_wheel_has_its_libraries_inside(wheel):
    venv = wheel.parents[3]
    shell(ROUND_TRIP, PATH=f"{venv}/bin:/usr/bin:/bin")
    plugins = "{blas.lazy,planning.builtin,s3_volume.lazy}.so"
    libraries = shell(f"ldd '{wheel}/bin/shardwright' '{wheel}'/lib/shardwright/plugins/{plugins}")
    outside = set(re.findall(r"^\s+(\S+?)\.so\S* => (?!" + re.escape(str(venv)) + ")", libraries, re.M))
    assert outside <= {"libstdc++", "libm", "libgcc_s", "libc", "libz", "libresolv"}, libraries


def test_the_wheel_reads_from_the_hub(wheel, hub):
    script = "shardwright merge hf://org/name -o whole && shardwright check whole --against model"
    assert "whole equals model" in shell(script, PATH=f"{wheel.parents[3]}/bin:/usr/bin:/bin")


def test_the_embedding_tutorial_word_for_word(wheel, gpt2):
    text = shell(steps_of("embedding.md"), **variables_for(wheel), PYTHONPATH=only(wheel))
    assert "(34, 48)" in text
    assert text.count("of 2 agrees with transformers") == 2
    assert text.count("of 3 agrees with transformers") == 3


def test_the_training_tutorial_word_for_word(wheel):
    import torch
    from transformers import AutoModelForCausalLM

    shutil.copytree(ROOT / "docs/examples/python", "python")
    whole = AutoModelForCausalLM.from_pretrained(DATA / "llama", dtype=torch.float32)
    whole.save_pretrained("model")
    text = shell(steps_of("torch.md"), **variables_for(wheel), PYTHONPATH=only(wheel))
    optimizer, ids, losses = torch.optim.AdamW(whole.parameters(), lr=1e-3), torch.arange(64).reshape(4, 16), []
    for _ in range(6):
        loss = whole(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [float(loss) for loss in re.findall(r"loss (\S+)", text)] == pytest.approx(losses, abs=1e-3)
    served = AutoModelForCausalLM.from_pretrained("served")
    assert served(ids, labels=ids).loss.item() == pytest.approx(whole(ids, labels=ids).loss.item(), abs=1e-3)


def only(package):
    """A folder from which the package can be imported, and nothing else."""
    folder = Path("site").resolve()
    folder.mkdir()
    (folder / package.name).symlink_to(package)
    return folder


def test_pip_installs_from_git(thorough, tmp_path):
    environment_with(tmp_path / "venv", f"git+file://{ROOT}")
    script = ROUND_TRIP + "python -c \"import shardwright; print(shardwright.inspect('out')['mesh'])\""
    assert "{'pp': 2, 'tp': 3}" in shell(script, PATH=f"{tmp_path}/venv/bin:/usr/bin:/bin")
