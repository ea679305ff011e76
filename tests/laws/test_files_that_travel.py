"""Every file of an input is carried, or left out for a reason that is true, or stops the job."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.archives import tensor, torch_save
from formats.judging import judge, written_by
from laws.folders import HEAD, convert, halved, is_accounted_for, pickled, put
from support import all_raw, contents, llama, load, load_raw, refused, save, sw, sw_json

COPY = "another copy of the weights"
PRIVATE = [".env", ".netrc", ".git/config", "wandb/run-1/config.yaml", "data/train.jsonl", "notes/plan.md"]
MODULES = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
LORA = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": np.ones((2, 32), "f4"),
        "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight": np.ones((32, 2), "f4")}  # fmt: skip
LORA_CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}


def sharded(folder, tensors, stem="model", index=True):
    names = {name: f"{stem}-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(names.values()):
        save(Path(folder, file), {name: tensors[name] for name in tensors if names[name] == file})
    if index:
        put(folder, {f"{stem}.safetensors.index.json": {"weight_map": names}})


@pytest.mark.parametrize("form", ["huggingface", "native", "dcp", "megatron", "vllm"])
def test_private_files_stay_behind_in_every_format(form):
    llama("original")
    sw("split", "original", "--format", form, "-o", "model", "--no-sync")
    put("model", [*PRIVATE, "LICENSE"])
    carried, left_out = convert("model")
    assert carried.keys() == {"config.json", "model.safetensors", "LICENSE"}
    assert {".env", ".netrc", ".git/", "wandb/", "data/", "notes/"} <= left_out.keys()


def test_private_files_of_a_base_stay_behind():
    pickled("trained.pt", llama("base"))
    put("base", [*PRIVATE, "tokenizer.json", "adapter_model.safetensors", "adapter_config.json"])
    assert convert("trained.pt", "--base", "base")[0].keys() == {"config.json", "model.safetensors", "tokenizer.json"}


@pytest.mark.parametrize("name", ["model.safetensors", "mine.safetensors", "pytorch_model.bin", "best.pt"])
def test_one_file_brings_only_what_a_loader_reads(name):
    tensors = llama("downloads")
    os.remove("downloads/model.safetensors")
    (save if name.endswith(".safetensors") else pickled)(f"downloads/{name}", tensors)
    save("downloads/other.safetensors", HEAD)
    put("downloads", [*PRIVATE, "tokenizer.json", "taxes.pdf", "train.py", "chair.model", "vocab.xlsx"])
    carried, left_out = convert(f"downloads/{name}")
    assert carried.keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    assert {"taxes.pdf", "other.safetensors"} <= left_out.keys()


def test_one_shard_is_not_written_as_the_model():
    sharded("model", llama("whole"))
    says = ["model-00002-of-00002.safetensors", "model as the model"]
    refused("merge", "model/model-00001-of-00002.safetensors", "-o", "out", says=says)
    convert("model")
    assert all_raw("out") == all_raw("whole")


@pytest.mark.parametrize("through", [None, "native", "dcp", "megatron", "vllm"])
def test_weights_that_are_no_copy_are_carried(through):
    llama()
    save("model/2_Dense/model.safetensors", HEAD)
    save("model/model-mtp.safetensors", {"mtp.fc.weight": np.ones((32, 64), "f4")})
    save("model/adapter_model.safetensors", LORA)
    pickled("model/mm_projector.bin", HEAD)
    put("model", {"modules.json": MODULES, "adapter_config.json": LORA_CONFIG, "tokenizer_model.bin": "pieces"})
    put("model", {"1_Pooling/config.json": {}, "2_Dense/config.json": {}})
    if through:
        sw("split", "model", "--format", through, "-o", "between", "--no-sync")
    carried, source = convert("between" if through else "model")[0], contents("model")
    assert load_raw("out/model.safetensors") == load_raw("model/model.safetensors")
    assert carried.keys() == source.keys()
    assert all(carried[name] == source[name] for name in source.keys() - {"model.safetensors", "config.json"})


def test_an_uploads_other_copies_stay_behind():
    tensors = llama()
    os.remove("model/model.safetensors")
    sharded("model", tensors)
    save("model/consolidated.safetensors", {f"layers.{n}.w": values for n, values in enumerate(tensors.values())})
    save("model/model.fp16.safetensors", halved(tensors))
    save("model/backup.safetensors", tensors)
    pickled("model/pytorch_model.bin", tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f4")})
    put("model", ["original/consolidated.00.pth", "onnx/model.onnx", "tf_model.h5", "model-q4.gguf", "README.md"])
    carried, left_out = convert("model")
    assert carried.keys() == {"config.json", "model.safetensors", "README.md"}
    assert {name for name, why in left_out.items() if why == COPY} == {
        *("consolidated.safetensors", "model.fp16.safetensors", "backup.safetensors"),
        *("pytorch_model.bin", "tf_model.h5", "model-q4.gguf"),
    }
    assert {"original/", "onnx/"} <= left_out.keys()


@pytest.mark.parametrize("name", ["model_ema.safetensors", "model.non_ema.safetensors", "model_1.safetensors"])
def test_other_values_under_the_same_names_are_no_copy(name):
    tensors = llama()
    tensors["model.norm.weight"][7] += 1
    save(f"model/{name}", tensors)
    assert convert("model")[0][name] == Path("model", name).read_bytes()


def test_a_file_that_is_named_as_a_copy_and_holds_more_is_not_dropped():
    tensors = llama()
    pickled("model/pytorch_model.bin", tensors | HEAD)
    assert "pytorch_model.bin" in convert("model")[0]
    sharded("model", tensors | HEAD)
    refused("merge", "model", "-o", "again", says=["-of-00002.safetensors", "tensors that the model lacks"])
    convert("model/model.safetensors.index.json", out="again")
    assert load("again/model.safetensors").keys() == (tensors | HEAD).keys()


def test_a_file_that_is_named_as_a_copy_and_has_more_rows_is_not_dropped():
    pickled("model/pytorch_model.bin", llama() | {"lm_head.weight": np.ones((65, 32), "f4")})
    assert "pytorch_model.bin" in convert("model")[0]


def test_an_index_that_lists_the_single_file_with_another_is_followed():
    tensors = llama()
    save("model/extra.safetensors", HEAD)
    files = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(HEAD, "extra.safetensors")
    put("model", {"model.safetensors.index.json": {"weight_map": files}})
    assert convert("model")[0].keys() == {"config.json", "model.safetensors"}
    assert all_raw("out") == all_raw("model")


@pytest.mark.parametrize("extra", ["adapter_model.safetensors", "value_head.safetensors"])
def test_a_small_safetensors_file_does_not_hide_a_pickled_model(extra):
    pickled("model/pytorch_model.bin", llama())
    shutil.move("model/model.safetensors", "expected.safetensors")
    save(f"model/{extra}", LORA)
    assert convert("model")[0].keys() == {"config.json", "model.safetensors", extra}
    assert load_raw("out/model.safetensors") == load_raw("expected.safetensors")


def test_a_value_head_beside_an_adapter_is_carried():
    save("model/adapter_model.safetensors", LORA)
    pickled("model/adapter_model.bin", LORA)
    pickled("model/pytorch_model.bin", {"v_head.summary.weight": np.ones((1, 32), "f4")})
    put("model", {"adapter_config.json": LORA_CONFIG})
    carried, left_out = convert("model")
    assert carried.keys() == {"adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin"}
    assert left_out == {"adapter_model.bin": COPY}


def test_shards_without_an_index_are_whole_or_refused():
    tensors = llama("whole")
    sharded("model", tensors, "diffusion_pytorch_model", index=False)
    sharded("model", halved(tensors), "diffusion_pytorch_model.fp16", index=False)
    convert("model")
    assert all_raw("out") == all_raw("whole")
    os.remove("model/diffusion_pytorch_model-00002-of-00002.safetensors")
    refused("merge", "model", "-o", "again", says=["diffusion_pytorch_model-00002-of-00002.safetensors is missing"])


def test_what_configs_and_code_name_is_carried_and_no_more():
    auto_map = {"AutoModel": "org/repo--modeling_x.X"}
    llama(auto_map=auto_map, vision_tower="./tower/", prompts="assets/prompts.txt", _name_or_path="base",
          train_file="data/train.jsonl", id2label={"0": "images"}, logger="wandb")  # fmt: skip
    code = 'from .ops import norm\nimport wandb\nx = batch["images"]\ny = os.path.join(folder, "vocoder")\n'
    put("model", {"modeling_x.py": code, "ops/norm.py": "from ..shared.maths import f", "train.py": 'load("notes")'})
    put("model", {"speech_config.json": {"codec": "codec"}, "train_config.json": {"corpus": "notes"}})
    named = [
        "codec/c.pt",
        "ops/kernel.cu",
        "shared/maths.py",
        "vocoder/g.pt",
        "tower/config.json",
        "assets/prompts.txt",
    ]
    loaded = ["tokenizer/vocab.json", "qformer_tokenizer/vocab.txt", "additional_chat_templates/tools.jinja"]
    unnamed = [*PRIVATE, "assets/logo.png", "base/config.json", "images/1.png", "tower/.env", "ops/__pycache__/n.pyc"]
    put("model", named + loaded + unnamed)
    carried, left_out = convert("model")
    assert carried.keys() == contents("model").keys() - set(unnamed)
    assert is_accounted_for("model", carried, left_out)
    assert convert("out", out="again") == (carried, {})


def test_a_components_copies_stay_behind():
    llama()
    put("model", {"modules.json": MODULES})
    save("model/2_Dense/model.safetensors", HEAD)
    pickled("model/2_Dense/pytorch_model.bin", HEAD)
    pickled("model/1_Pooling/pytorch_model.bin", HEAD)
    carried, left_out = convert("model")
    assert {"2_Dense/model.safetensors", "1_Pooling/pytorch_model.bin"} <= carried.keys()
    assert left_out == {"2_Dense/pytorch_model.bin": COPY}


@pytest.mark.parametrize("path", ["../elsewhere", "{}/elsewhere", ".ssh"])
def test_a_module_outside_the_folder_stops_the_job(path):
    llama()
    path = path.format(Path.cwd())
    put(".", ["elsewhere/key", "model/.ssh/key"])
    put("model", {"modules.json": [{"path": ""}, {"path": path}]})
    refused("merge", "model", "-o", "out", says=[path, "modules.json names it"])
    assert not Path("out").exists()


def test_a_trainers_state_and_logs_stay_behind():
    tensors = llama()
    torch_save("model/moments.pt", {"state": {0: {"exp_avg": tensor(tensors["model.norm.weight"])}}})
    state = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "events.out.tfevents.1.host", "zero_to_fp32.py"]
    put("model", [*state, "optimizer.py", "scaler.pkl", "checkpoint-5/model.safetensors"])
    carried, left_out = convert("model")
    assert carried.keys() == {"config.json", "model.safetensors", "optimizer.py", "scaler.pkl"}
    assert left_out.keys() == {*state, "moments.pt", "checkpoint-5/"}


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("onnx", {"onnx/model.onnx", "onnx/small/model.onnx"}),
        ("./onnx/", {"onnx/model.onnx", "onnx/small/model.onnx"}),
        ("data/*.jsonl", {"data/train.jsonl"}),
        (".gitattributes", {".gitattributes"}),
        ("*.pt", {"optimizer.pt"}),
    ],
)
def test_keep_carries_what_would_stay_and_the_native_format_remembers(pattern, kept):
    llama()
    put("model", ["onnx/model.onnx", "onnx/small/model.onnx", "onnx/.env", "data/train.jsonl", "data/key"])
    put("model", [".gitattributes", ".env", "optimizer.pt"])
    carried, left_out = convert("model", "--keep", pattern)
    assert carried.keys() == {"config.json", "model.safetensors", *kept}
    assert is_accounted_for("model", carried, left_out)
    sw("split", "model", "--keep", pattern, "-o", "cut", "--no-sync")
    assert convert("cut", out="again")[0] == carried


DIFFUSERS = {"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"}
TWO = {"a.weight": np.ones((8, 8), "f4"), "b.weight": np.zeros((8, 8), "f4")}


@pytest.mark.parametrize("through", [None, "native", "dcp"])
@pytest.mark.parametrize(
    ("name", "tensors", "files"),
    [
        ("diffusion_pytorch_model.safetensors", TWO, {"config.json": DIFFUSERS}),
        ("pytorch_lora_weights.safetensors", {"unet.to_q.lora.down.weight": TWO["a.weight"]}, {}),
        ("adapter_model.safetensors", {"prompt_embeddings": TWO["a.weight"]}, {"adapter_config.json": {}}),
        ("open_clip_model.safetensors", TWO, {"open_clip_config.json": {}}),
        ("mine.safetensors", TWO, {"config.json": {"transformers_weights": "mine.safetensors"}}),
    ],
)
def test_an_output_has_the_file_name_that_its_library_looks_for(name, tensors, files, through):
    save(f"model/{name}", tensors)
    put("model", files)
    if through:
        sw("split", "model", "--format", through, "-o", "between", "--no-sync")
    assert convert("between" if through else "model")[0].keys() == {name, *files}
    assert all_raw("out") == all_raw("model")


def test_an_adapter_of_any_kind_keeps_pefts_file_name():
    pickled("model/adapter_model.bin", {"base_model.model.k.ia3_l": TWO["a.weight"]})
    put("model", {"adapter_config.json": {"peft_type": "IA3"}})
    assert convert("model")[0].keys() == {"adapter_config.json", "adapter_model.safetensors"}


def pipeline():
    components = {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKL"],
                  "scheduler": ["diffusers", "DDPMScheduler"], "safety_checker": [None, None]}  # fmt: skip
    put("model", {"model_index.json": components, "unet/config.json": DIFFUSERS, "vae/config.json": DIFFUSERS})
    put("model", ["scheduler/scheduler_config.json", "samples/1.png"])
    for part, tensors in (("unet", TWO), ("vae", HEAD)):
        save(f"model/{part}/diffusion_pytorch_model.safetensors", tensors)
        save(f"model/{part}/diffusion_pytorch_model.fp16.safetensors", halved(tensors))


@pytest.mark.parametrize("through", [None, "native"])
def test_a_pipeline_keeps_its_shape(through):
    pipeline()
    if through:
        sw("split", "model", "-o", "between", "--no-sync")
    carried = convert("between" if through else "model")[0]
    assert carried.keys() == {name for name in contents("model") if ".fp16." not in name} - {"samples/1.png"}
    for part in ("unet", "vae"):
        assert all_raw(f"out/{part}") == load_raw(f"model/{part}/diffusion_pytorch_model.safetensors")


@pytest.mark.parametrize(("model", "place"), [("model", "out/unet"), ("model/unet", "out")])
def test_diffusers_index_has_its_name(model, place):
    pipeline()
    convert(model, "--max-file-size", 256)
    index = json.loads(Path(place, "diffusion_pytorch_model.safetensors.index.json").read_text())
    assert list(index["weight_map"].values()) == [f"diffusion_pytorch_model-0000{n}-of-00002.safetensors" for n in "12"]
    assert convert("out", out="again")[1] == {}


def older_sentence_model():
    tensors = llama("model/0_Transformer")
    save("model/2_Dense/model.safetensors", HEAD)
    put(
        "model", {"modules.json": [{"path": "0_Transformer"}, {"path": "2_Dense"}], "config.json": {"__version__": "1"}}
    )
    put("model", ["0_Transformer/tokenizer.json", "0_Transformer/sentence_bert_config.json", "README.md"])
    return tensors


SENTENCE_FILES = {"config.json", "model.safetensors", "tokenizer.json", "sentence_bert_config.json", "modules.json",
                  "README.md", "2_Dense/model.safetensors"}  # fmt: skip


@pytest.mark.parametrize("through", [None, "native", "vllm"])
def test_a_first_module_in_a_subfolder_is_read_with_its_config(through):
    older_sentence_model()
    if through:
        sw("split", "model", "--tp", 2, "--format", through, "-o", "between", "--no-sync")
    carried = convert("between" if through else "model")[0]
    assert carried.keys() == SENTENCE_FILES
    assert json.loads(carried["modules.json"]) == [{"path": ""}, {"path": "2_Dense"}]
    assert carried["config.json"] == Path("model/0_Transformer/config.json").read_bytes()
    assert load_raw("out/model.safetensors") == load_raw("model/0_Transformer/model.safetensors")
    sw("check", "out", "--against", "model")


def test_a_base_may_have_its_first_module_in_a_subfolder():
    pickled("run/trained.pt", older_sentence_model())
    assert convert("run/trained.pt", "--base", "model")[0].keys() == SENTENCE_FILES


@pytest.mark.parametrize(
    ("form", "pattern"), [("vllm", "model-rank-1-*"), ("sglang", "model-rank-0-*"), ("sat", "*/mp_rank_00*")]
)
def test_one_ranks_file_is_not_written_as_the_model(form, pattern):
    llama()
    sw("split", "model", "--tp", 2, "--format", form, "-o", "cut", "--no-sync")
    message = refused("merge", next(Path("cut").glob(pattern)), "-o", "out", says=["one rank's part"])
    convert(re.search(r"the folder (\S+) as the model", message)[1], "--base", "model")
    assert all_raw("out") == all_raw("model")


@pytest.mark.parametrize("name", ["tokenizer.json", "2_Dense/pytorch_model.bin", "2_Dense/model.safetensors"])
def test_a_needed_file_that_was_not_fetched_whole_stops_the_job(name):
    llama()
    put("model", {"modules.json": MODULES, name: "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"})
    if name.endswith(".safetensors"):
        save(f"model/{name}", HEAD)
        os.truncate(f"model/{name}", os.path.getsize(f"model/{name}") - 1)
    refused("merge", "model", "-o", "out", says=[name, "again"])
    assert name not in convert("model", "--drop", name)[0]


def test_a_missing_part_is_named():
    llama("sentences")
    put("sentences", {"modules.json": MODULES, "1_Pooling/config.json": {}})
    said = sw("merge", "sentences", "-o", "out", "--no-sync").stderr
    assert "modules.json names the part 2_Dense/, which is missing" in said and said.count("is missing") == 1
    pipeline()
    assert "missing" not in sw("check", "model").stderr
    shutil.rmtree("model/vae")
    assert "model_index.json names the part vae/, which is missing" in sw("check", "model").stderr


def test_one_file_brings_only_the_code_that_its_configs_name():
    pickled("run/trained.pt", llama("downloads", auto_map={"AutoModel": "modeling_x.X"}))
    put("downloads", {"modeling_x.py": "from .configuration_x import C", "configuration_x.py": "pass"})
    put("downloads", ["configuration_vpn.py", "modeling_ideas.py", "tokenization_homework.py"])
    expected = {"config.json", "model.safetensors", "modeling_x.py", "configuration_x.py"}
    assert convert("downloads/model.safetensors")[0].keys() == expected
    assert convert("run/trained.pt", "--base", "downloads/model.safetensors", out="based")[0].keys() == expected


@pytest.mark.parametrize("through", [None, "dcp"])
@pytest.mark.parametrize("size", [3, 32, None])
def test_a_part_under_the_name_of_an_export_is_carried(size, through):
    tensors = llama()
    renamed = {f"layers.{n}.w": values for n, values in enumerate(tensors.values())}
    vision = {"vision.w": np.ones(size or 7, "f4")}
    save("model/consolidated.safetensors", vision if size else renamed | vision)
    put("model", ["mmproj.gguf", "Llama-3.2-mmproj-f16.gguf", "style-lora.gguf", "vad.tflite"])
    if through:
        sw("split", "model", "--format", through, "-o", "between", "--no-sync")
    assert convert("between" if through else "model")[0].keys() == contents("model").keys()


def test_a_bases_further_weights_are_listed_and_can_be_kept():
    pickled("run/trained.pt", llama("base"))
    save("base/model-mtp.safetensors", HEAD)
    carried, left_out = convert("run/trained.pt", "--base", "base")
    assert carried.keys() == {"config.json", "model.safetensors"}
    assert [name.split()[-1] for name in left_out] == ["model-mtp.safetensors"]
    carried = convert("run/trained.pt", "--base", "base", "--keep", "model-mtp.safetensors", out="kept")[0]
    assert carried["model-mtp.safetensors"] == Path("base/model-mtp.safetensors").read_bytes()


TRAINED_TOKENIZER = {
    "tokenizer/tokenizer.json": {"model": {"vocab": {"</s>": 2, "<end>": 9}}},
    "tokenizer/tokenizer_config.json": {"eos_token": "<end>"},
    "tokenizer/chat_template.jinja": "trained",
}


@pytest.mark.parametrize("weights", ["model.pt", "checkpoint-5/model.pt", "model.safetensors"])
def test_a_trainers_tokenizer_is_moved_to_where_loaders_look(weights):
    (pickled if weights.endswith(".pt") else save)(f"run/{weights}", llama("base"))
    put("run", TRAINED_TOKENIZER)
    put("base", {"tokenizer_config.json": {"eos_token": "</s>"}, "generation_config.json": {"eos_token_id": 2}})
    put("base", ["tokenizer.json", "chat_template.jinja"])
    changed = sw_json("merge", "run", "--base", "base", "-o", "out", "--no-sync")["account"]["changed"]
    assert TRAINED_TOKENIZER.keys() <= {entry["name"] for entry in changed}
    assert all(contents("out")[Path(name).name] == contents("run")[name] for name in TRAINED_TOKENIZER)
    assert 9 in json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert not Path("out/tokenizer").exists()
    sw("check", "out", "--against", "run", "--base", "base")


@pytest.mark.parametrize("files", [{"tokenizer.model": "own"}, {"config.json": {"tokenizer_path": "tokenizer"}}])
def test_a_trainers_second_or_named_tokenizer_stays_in_its_subfolder(files):
    pickled("run/model.pt", TWO)
    put("run", TRAINED_TOKENIZER | files)
    assert convert("run")[0].keys() == {"model.safetensors", *TRAINED_TOKENIZER, *files}


@pytest.mark.parametrize("through", [None, "native", "dcp", "dcp-safetensors", "megatron", "vllm"])
def test_a_plain_folders_tokenizer_stays_in_its_subfolder(through):
    llama()
    put("model", TRAINED_TOKENIZER)
    if through:
        sw("split", "model", "--format", through, "-o", "between", "--no-sync")
    assert convert("between" if through else "model")[0].keys() == contents("model").keys()


def test_the_libraries_load_what_their_folders_become():
    saved = written_by("libraries", "fresh")
    for name in ("sentences", "pipeline", "adapted"):
        convert(saved / name, out=f"direct/{name}")
        sw("split", saved / name, *(["--tp", 2] if name == "adapted" else []), "-o", f"cut/{name}", "--no-sync")
        convert(f"cut/{name}", "--max-file-size", "100kB", out=f"back/{name}")
    judge("libraries", "compare", saved, "direct", "back")
