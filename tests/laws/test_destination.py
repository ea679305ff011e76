"""What is at an output's place is the user's: --force replaces one checkpoint, and nothing is opened up or lost."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from faulting import KILL, calls_of, finish, paused, start
from support import DATA, SHARDWRIGHT, all_raw, contents, flip, llama, refused, save, sw, write

FORMATS = ["huggingface", "native", "vllm", "dcp", "dcp-safetensors", "megatron"]


def job(name, tp=2):
    return ("merge", "model") if name == "huggingface" else ("split", "model", "--tp", tp, "--format", name)


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(name, f"the user's {name}")


def copy_without_attributes(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)


def mode(path):
    return Path(path).stat().st_mode & 0o7777


def stays(folder, *command, lost):
    """Refused with or without --force, which is not advised; the output that is advised works."""
    before = contents(folder)
    assert "--force" not in refused(*command, "-o", folder, says=["already exists", *lost])
    message = refused(*command, "-o", folder, "--force", says=lost)
    assert contents(folder) == before
    sw(*command, "-o", re.search(r"such as ([^;\n]+)", message)[1])


def test_force_does_not_replace_a_project():
    llama()
    put("project/.git/HEAD", "project/src/train.py", "project/README.md", "project/config.json")
    stays("project", "merge", "model", lost=[".git/", "src/", "README.md", "config.json"])


@pytest.mark.parametrize("steps", [["checkpoint-1"], ["checkpoint-1", "checkpoint-2"], [".", "checkpoint-1"]])
def test_force_does_not_replace_a_run(steps):
    llama()
    for step in steps:
        sw("merge", "model", "-o", f"run/{step}", "--no-sync")
    stays("run", "merge", "model", lost=["checkpoint-1/"])


@pytest.mark.parametrize("tracked", ["release", "iter_0000005"])
def test_force_does_not_replace_steps_that_were_trained_from_an_output(tracked):
    llama()
    sw(*job("megatron"), "-o", "run", "--no-sync")
    copy_without_attributes("run/release", "run/iter_0000005")
    write("run/latest_checkpointed_iteration.txt", tracked.removeprefix("iter_000000"))
    stays("run", *job("megatron"), lost=["iter_0000005/"])
    refused(*job("megatron", 1), "-o", "run", "--only-ranks", 0, "--force", says=["training run", "iter_0000005/"])


@pytest.mark.parametrize(
    "extra", ["notes.txt", "tokenizer.py", ".env", ".git/HEAD", "data/train.jsonl", "best.pt", "model-old.safetensors"]
)
def test_force_deletes_nothing_that_was_put_beside_a_checkpoint(extra):
    llama()
    sw("merge", "model", "-o", "out", "--no-sync")
    put(f"out/{extra}")
    stays("out", "merge", "model", lost=[extra.split("/")[0]])
    os.rename(f"out/{extra}", "moved")
    sw("merge", "model", "-o", "out", "--force")


def test_weights_that_were_renamed_to_keep_them_are_kept():
    llama()
    sw("merge", "model", "-o", "out", "--no-sync")
    shutil.copy2("out/model.safetensors", "out/best.safetensors")
    stays("out", "merge", "model", lost=["best.safetensors"])


def test_a_folder_does_not_replace_a_file():
    llama()
    put("notes")
    refused("merge", "model", "-o", "notes", "--force", says=["would delete notes"])
    assert Path("notes").read_text() == "the user's notes"


def test_a_file_that_arrives_while_the_job_runs_is_not_deleted():
    llama()
    sw("merge", "model", "-o", "out", "--no-sync")
    with paused(("merge", "model", "-o", "out", "--force"), "write:2") as process:
        put("out/notes.txt")
    status, message = finish(process)
    assert (status, "notes.txt" in message, Path("out/notes.txt").exists()) == (2, True, True)


@pytest.mark.parametrize("name", FORMATS)
def test_force_replaces_an_earlier_output_with_all_that_it_carried(name):
    llama()
    put("model/odd name.cfg", "model/additional_chat_templates/tools.jinja")
    sw(*job(name), "-o", "first", "--no-sync")
    copy_without_attributes("first", "out")
    sw(*job(name, 1), "-o", "out", "--force")
    sw(*job(name, 1), "-o", "fresh", "--no-sync")
    assert contents("out") == contents("fresh")


def needs_attributes():
    try:
        os.setxattr(write("probe", ""), "user.probe", b"")
    except OSError:
        pytest.skip("needs a file system with extended attributes")


def test_force_replaces_the_output_of_a_model_with_other_side_files():
    needs_attributes()
    llama()
    put("model/odd name.cfg")
    sw("merge", "model", "-o", "out", "--no-sync")
    sw("merge", DATA / "gpt2", "-o", "out", "--force")
    assert "odd name.cfg" not in contents("out")


@pytest.mark.parametrize("name", [*FORMATS, "sat"])
def test_a_copy_of_an_output_is_replaced_by_another_model(name):
    llama()
    sw(*job(name), "-o", "first", "--no-sync")
    copy_without_attributes("first", "out")
    sw("merge", DATA / "gpt2", "-o", "out", "--force")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]


def pipeline():
    parts = {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "AutoencoderKL"]}
    for name, (_, kind) in parts.items():
        save(f"pipeline/{name}/diffusion_pytorch_model.safetensors", {"conv.weight": np.ones((2, 2), np.float32)})
        write(f"pipeline/{name}/config.json", json.dumps({"_class_name": kind}))
    put("pipeline/scheduler/scheduler_config.json", "pipeline/tokenizer/vocab.json")
    parts |= {"scheduler": ["diffusers", "PNDMScheduler"], "tokenizer": ["transformers", "CLIPTokenizer"]}
    write("pipeline/model_index.json", json.dumps({"_class_name": "StableDiffusionPipeline", **parts}))
    return "pipeline"


@pytest.mark.parametrize("copy", [shutil.copytree, copy_without_attributes])
@pytest.mark.parametrize("extra", ["vae/thesis.tex", "unet/best.pt", "tokenizer/my_notes.txt"])
def test_a_models_subfolders_are_replaced_but_not_what_was_put_in_them(copy, extra):
    llama()
    sw("merge", pipeline(), "-o", "first", "--no-sync")
    copy("first", "out")
    put(f"out/{extra}")
    stays("out", "merge", "model", lost=[extra])
    os.remove(f"out/{extra}")
    sw("merge", "model", "-o", "out", "--force")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("extra", ["src/main.py", "src/config.json", "modeling_mine.py", "pytorch_model.bin"])
def test_no_name_makes_a_file_part_of_an_output(extra):
    needs_attributes()
    llama(note="src")
    sw("merge", "model", "-o", "out", "--no-sync")
    put(f"out/{extra}")
    stays("out", "merge", "model", lost=[extra.split("/")[0]])


def test_an_output_whose_config_and_tokenizer_were_saved_anew_is_replaced():
    llama()
    sw("merge", "model", "-o", "out", "--no-sync")
    os.replace(shutil.copyfile("out/config.json", "edited"), "out/config.json")
    put("out/tokenizer.json", "out/generation_config.json")
    sw("merge", DATA / "gpt2", "-o", "out", "--force")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]


def lora(base):
    shutil.copytree(DATA / "llama_lora", "lora")
    config = json.loads(Path("lora/adapter_config.json").read_text())
    write("lora/adapter_config.json", json.dumps(config | {"base_model_name_or_path": base}))


@pytest.mark.parametrize("name", [*FORMATS, "damaged"])
def test_an_adapter_never_replaces_a_whole_model(name):
    llama()
    lora(str(DATA / "llama"))
    sw(*job(name.replace("damaged", "huggingface")), "-o", "out", "--no-sync")
    if name == "damaged":
        os.truncate("out/model.safetensors", 20)
    sw("split", "lora", "--tp", 2, "-o", "cut", "--no-sync")
    before = contents("out")
    for command in (
        ("merge", "lora"),
        ("merge", "cut"),
        ("merge", "lora/adapter_model.safetensors"),
        ("split", "lora", "--tp", 2, "--only-ranks", "0-1"),
    ):
        for flags in ((), ("--force",)):
            assert "--force" not in refused(*command, "-o", "out", *flags, says=["a whole model"])
    assert contents("out") == before


@pytest.mark.parametrize("base", ["../base", "base"])
@pytest.mark.parametrize("output", ["base", "base/inside"])
def test_the_base_that_an_adapter_names_is_a_source(base, output):
    shutil.copytree(DATA / "llama", "base")
    lora(base)
    before = contents("base")
    message = refused("merge", "lora", "-o", output, "--force", says=["the source", "its base"])
    sw(*re.search(r"`(.+)`", message)[1].split(), "-o", re.search(r"such as ([^;\n]+)", message)[1])
    assert contents("base") == before and all_raw("base-2").keys() == all_raw("base").keys()


def test_an_adapter_or_a_model_replaces_an_adapter():
    lora(str(DATA / "llama"))
    for command in (("merge", "lora"), ("merge", "lora"), ("split", "lora", "--tp", 2), ("merge", "lora")):
        sw(*command, "-o", "out", "--force")
    assert all_raw("out") == all_raw("lora")
    sw("merge", DATA / "llama", "-o", "out", "--force")
    assert all_raw("out") == all_raw(DATA / "llama")


def test_a_download_in_the_cache_is_not_replaced():
    snapshot = f"hub/models--org--name/snapshots/{'b' * 40}"
    llama(snapshot)
    before = contents(snapshot)
    for command in (("merge", DATA / "gpt2"), ("split", DATA / "gpt2", "--only-ranks", 0)):
        refused(*command, "-o", snapshot, "--force", says=["Hugging Face cache"])
    assert contents(snapshot) == before


@pytest.mark.parametrize(
    ("name", "tp", "file"),
    [
        *[("megatron", 2, f"release/{file}") for file in ("common.pt", "metadata.json", "__0_1.distcp")],
        *[("sat", tp, "model_config.json") for tp in (1, 2)],
    ],
)
def test_an_output_needs_each_file_that_its_trainer_reads(name, tp, file):
    llama()
    sw(*job(name, tp), "-o", "out", "--no-sync")
    assert file not in sw("merge", "out", "-o", "merged", "--no-sync").stderr.replace("release/common.pt", "")
    os.remove(f"out/{file}")
    for flags in ((), ("--against", "model")):
        assert f"{Path(file).name} is missing" in sw("check", "out", *flags, status=1).stdout
    sw(*job(name, tp), "-o", "out", "--force")
    sw("check", "out", "--against", "model")


def test_megatrons_file_of_extra_states_may_not_be_empty():
    llama()
    sw(*job("megatron"), "-o", "out", "--no-sync")
    write("out/release/__0_1.distcp", "")
    refused("check", "out", says=["__0_1.distcp"])


def test_force_replaces_a_damaged_checkpoint_and_a_trainers_step():
    llama()
    sw(*job("native", 4), "-o", "first", "--no-sync")
    copy_without_attributes("first", "damaged")
    flip("damaged/shardwright.json", 0)
    llama("step")
    put("step/optimizer.pt", "step/trainer_state.json", "step/tokenizer.json", "step/README.md")
    for folder in ("damaged", "step"):
        sw("merge", "model", "-o", folder, "--force")
        assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("flags", [(), ("--only-ranks", 0), ("--format", "megatron")])
def test_a_new_folder_is_no_more_open_than_its_source(flags):
    llama()
    for number, (source, expected) in enumerate([(0o700, 0o700), (0o750, 0o750), (0o777, 0o755), (0o500, 0o700)]):
        os.chmod("model", source)
        out = Path(f"out{number}")
        sw("split", "model", "--tp", 2, *flags, "-o", out, "--no-sync", before="umask 022")
        assert {mode(path) for path in (out, *out.rglob("*")) if path.is_dir()} == {expected}
        assert mode(out / "config.json") == 0o644


def test_a_private_adapter_or_subfolder_stays_private():
    shutil.copytree(DATA / "llama_lora", "adapter")
    os.chmod("adapter", 0o700)
    sw("merge", DATA / "llama", "--adapter", "adapter", "-o", "folded", "--no-sync", before="umask 022")
    llama()
    put("model/additional_chat_templates/tools.jinja")
    os.chmod("model", 0o755)
    os.chmod("model/additional_chat_templates", 0o700)
    sw("merge", "model", "-o", "out", "--no-sync", before="umask 022")
    assert [mode(path) for path in ("folded", "out", "out/additional_chat_templates")] == [0o700, 0o755, 0o700]


@pytest.mark.parametrize("private", ["model", "out"])
def test_what_a_killed_job_leaves_is_private_too(private):
    llama()
    os.makedirs(private, exist_ok=True)
    os.chmod(private, 0o700)
    assert finish(start(("merge", "model", "-o", "out"), fault=f"write:2:{KILL}"))[0] == KILL
    assert mode(".out.partial") == 0o700


@pytest.mark.parametrize("wanted", [0o700, 0o2770, 0o755])
def test_an_existing_folder_keeps_its_mode_and_group(wanted):
    llama()
    os.chmod("model", 0o750)
    group = 4242 if os.geteuid() == 0 else os.getgroups()[-1]
    os.mkdir("out")
    os.chown("out", -1, group)
    os.chmod("out", wanted)
    for flags in ((), ("--force",)):
        sw(*job("megatron"), "-o", "out", *flags)
        assert (mode("out"), Path("out").stat().st_gid) == (wanted, group)
        assert wanted != 0o2770 or {path.stat().st_gid for path in Path("out").rglob("*")} == {group}


def test_a_replaced_file_keeps_its_mode():
    put("plan.html")
    os.chmod("plan.html", 0o600)
    sw("plan", DATA / "llama", "--report", "plan.html", "--force", before="umask 022")
    assert mode("plan.html") == 0o600 and "<html" in Path("plan.html").read_text()


def test_the_only_copy_goes_only_once_the_new_one_is_on_disk():
    llama()
    ids = save("ids.safetensors", {"input_ids": np.zeros((1, 2), np.int64)})
    for command in (
        ("merge", "model", "-o", "out"),
        ("split", "model", "--only-ranks", 0, "-o", "out"),
        ("forward", DATA / "llama", "--input", ids, "-o", "result.safetensors"),
    ):
        flags = (*command, "--force", "--no-sync")
        if not Path(command[-1]).exists():
            assert "sync" not in dict(calls_of(flags))
        kinds = [kind for kind, _ in calls_of(flags)]
        last_rename = len(kinds) - kinds[::-1].index("rename")
        assert "sync" in kinds[:last_rename] and kinds[last_rename] == "sync"


@pytest.mark.parametrize("url", ["az://bucket/out", "https://host/name", "gs://b/o", "file:///out", "gs:/bucket/out"])
def test_a_scheme_is_no_folder(url):
    llama()
    Path("jobs").mkdir()
    steps = f'model = "../model"\nsteps = ["plan", {{ command = "merge", output.path = "{url}" }}]'
    for command in (
        ("merge", "model", "-o", url),
        ("plan", "model", "--report", url),
        ("run", write("jobs/job.toml", steps)),
    ):
        refused(*command, says=[url, "scheme"])
    assert sorted(os.listdir()) == ["jobs", "model"] and os.listdir("jobs") == ["job.toml"]


def test_the_shell_is_not_left_in_a_deleted_folder():
    llama()
    os.mkdir("out")
    script = f"cd out && '{SHARDWRIGHT}' merge ../model -o . >&2 && ls -A"
    assert subprocess.check_output(["sh", "-c", script], text=True).split() == ["config.json", "model.safetensors"]
    assert all_raw("out") == all_raw("model")
    assert "--force" not in refused("merge", "../model", "-o", ".", before="cd out", says=["current folder"])


def test_a_job_that_was_killed_while_filling_the_current_folder_runs_again(monkeypatch):
    llama()
    os.mkdir("out")
    monkeypatch.chdir("out")
    assert finish(start(("merge", "../model", "-o", "."), fault=f"rename:2:{KILL}"))[0] == KILL
    assert not all_raw(".")
    sw("merge", "../model", "-o", ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_no_single_file_replaces_what_the_job_reads():
    llama()
    shutil.copytree(DATA / "llama_lora", "adapter")
    before = contents("adapter")
    report = ("--report", "adapter/adapter_model.safetensors")
    for flags in ((), ("--force",)):
        message = refused("plan", DATA / "llama", "--adapter", "adapter", *report, *flags, says=["an input"])
        assert "--force" not in message
    assert contents("adapter") == before
