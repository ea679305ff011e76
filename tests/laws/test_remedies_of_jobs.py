"""What an error about flags, job files, layouts or outputs says will work, works."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from finetunes import edit
from remedies import Remedy, by, case, each, follow, meant, told
from support import BUILD, DATA, llama, save, sw, write

SPLIT, MERGE, JOB = "split model --tp 2 -o out", "merge model -o out", "split model --config job.toml -o out"
FORWARD = "forward model --input ids.safetensors -o result.safetensors"
IDS = np.arange(6).reshape(2, 3)
SUCH_AS = Remedy(r"such as ([^;\n]+)", "-o {}")
UP_PROJ = 'mesh.tp = 2\n[[rule]]\nmatch = "**.up_proj"\n'
RIVAL = 'model_types = ["llama"]\nextends = "llama"\n'
PLAN = {"layers": {"block": {"none": [[1, 1]]}}, "run": {"stages": 2, "interleave": 1}}


def job(text):
    return {"job.toml": text}


def ids(values=IDS, **others):
    return lambda: save("ids.safetensors", {"input_ids": values} | others)


def running(**config):
    """A model of small weights, with these keys in its config, and an input."""
    return lambda: (shutil.copytree(DATA / "llama", "small"), edit("small/config.json", **config), ids()())


def written(*flags):
    return lambda: sw("split", "model", "--tp", 2, "-o", "out", "--no-sync", *flags)


def unknown():
    edit("model/config.json", model_type="ours")


def family(text):
    return {"ours.toml": 'model_types = ["ours"]\nextends = "llama"\n' + text}


COMMAND_LINE = [
    case("does not take --tpp", "plan model --tpp 2", meant("--tpp")),
    case("does not take --zzzzzz", "plan model --zzzzzz", Remedy(r"see `shardwright (.*)`", "$ {}")),
    case("no job file", "run", Remedy(r"shardwright (run JOB.toml)", "$ {}"),
         files={"JOB.toml": 'model = "model"\nsteps = ["plan"]'}),
    case("unknown command", "plna model", meant("plna")),
    case("--json", "--json plan model", told("flags go after the command", "$ plan model --json")),
    case("no completion", "completion csh", each(r"shardwright completion (.*)", "csh=>{}")),
    case("no model is given", "plan", told("name one after the command", "model"),
         told("`model` in the job file", "--config job.toml"), files=job('model = "model"')),
    case("no output is given", "split model --tp 2", told("-o DIR", "-o out"),
         told("`path` under [output]", "--config job.toml"), files=job('[output]\npath = "out"')),
    case("cannot find the model", "plan modle", Remedy(r"(\S+), which is there", "modle=>{}")),
    case("the scheme `gs`", "merge model -o gs://bucket/out", told("a plain path", "-o out")),
    case("not a size", MERGE + " --max-file-size big", each(r"such as (.*)", "big=>{}")),
    case("not a range", SPLIT + " --pp 2 --fsdp 2 --only-ranks 9",
         Remedy(r"such as (\S+)", "--only-ranks {}")),
    case("treat replicas", MERGE + " --replicas all", each(r"(.*)", "all=>{}")),
    case("the dtype `f64`", MERGE + " --dtype f64", each(r"(.*)", "f64=>{}")),
    case("KEY=VALUE", MERGE + " --set rope_theta", each(r"such as (\S+), or (\S+)", "--set {}")),
    case("the format `vlm`", SPLIT + " --format vlm", meant("vlm")),
    case("the family `ours`", SPLIT + " --family ours", told("with --plugin", "--plugin ours.toml"), files=family("")),
    case("matches `head`", MERGE + " --drop head", told("`*` is one name or part of one", "--drop *.norm.*")),
]  # fmt: skip

JOB_FILES = [
    case("unknown key `pth`", JOB, meant("pth"), files=job('output.pth = "out"')),
    case("`model` under [mesh]", "plan --config job.toml",
         by("before the first [table]", lambda: write("job.toml", 'model = "model"\n[mesh]\ntp = 2')),
         files=job('[mesh]\ntp = 2\nmodel = "model"')),
    case("`tp` at the top", JOB, Remedy(r"put it under (\S+)", "'tp =>{}\ntp '"), files=job("tp = 2")),
    case("[rule] must have two", JOB, Remedy(r"\S+", "[rule]=>{}"),
         files=job('[rule]\nmatch = "lm_head"\nmode = "row"')),
    case("[rename] must have two", JOB, Remedy(r"\[\[\w+\]\]", "[rename]=>{}"),
         files=job('family = "none"\n[rename]\nfrom = "lm_head.weight"\nto = "head.weight"')),
    case("a date or time", "run job.toml", told("in quotes", "2026-01-02=>\\\"2026-01-02\\\""),
         files=job('model = "model"\nsteps = ["merge"]\noutput.path = 2026-01-02')),
    case("escape", "plan --config job.toml", by("write / for", lambda: write("job.toml", 'model = "./model"')),
         by("'single quotes'", lambda: (llama(r".\model"), write("job.toml", r"model = '.\model'"))),
         files=job(r'model = ".\model"')),
    case("not UTF-8", JOB, by("as UTF-8", lambda: write("job.toml", "mesh.tp = 2 # café au lait")),
         given=lambda: Path("job.toml").write_bytes("mesh.tp = 2 # café au lait".encode("latin-1"))),
    case("UTF-16", JOB, by("as UTF-8", lambda: write("job.toml", "mesh.tp = 2")),
         given=lambda: Path("job.toml").write_bytes("mesh.tp = 2".encode("utf-16") + b"\x00\xd8")),
    case("not valid TOML", JOB, told('plain "quotes"', """'“llama”=>"llama"'"""), files=job("family = “llama”")),
    case("lists no steps", "run job.toml", Remedy(r"steps = .*", "'# here=>{}'"),
         files=job('# here\nmodel = "model"\nmesh.tp = 2\noutput.path = "out"')),
    case("unknown command `plna`", "run job.toml", meant("plna"), files=job('model = "model"\nsteps = ["plna"]')),
    case("an output of its own", "run job.toml", Remedy(r"the step as (.*)", """'"merge"=>{}'"""),
         files=job('model = "model"\nsteps = ["split", "merge"]\nmesh.tp = 2\noutput.path = "out"')),
    case("an output of its own", "run job.toml", Remedy(r"the step as (.*)", """'"split"=>{}'"""),
         told("`path` under [output]", """'# here=>output.path = "out"'"""),
         files=job('# here\nmodel = "model"\nsteps = ["split"]\nmesh.tp = 2')),
    case("asks for the plugin", "plugins --config job.toml", meant("linaer"), files=job('plugins.load = ["linaer"]')),
    case("no tensor's name matches", JOB, Remedy(r"such as ([\w.]+)", "absent=>{}"),
         files=job('family = "none"\n[[rename]]\nfrom = "absent"\nto = "head.weight"')),
    case("two plugins claim", SPLIT + " --plugin ours.toml --plugin more/ours.toml",
         told("load only one", "no--plugin"),
         by("rename one's", lambda: shutil.move("more/ours.toml", "more/other.toml"),
            "more/ours.toml=>more/other.toml"),
         files=dict.fromkeys(["ours.toml", "more/ours.toml"], 'model_types = ["ours"]\nextends = "mistral"')),
    case("all claim the model type", SPLIT + " --plugin ours.toml --plugin theirs.toml",
         told("--family", "--family ours"), files={"ours.toml": RIVAL, "theirs.toml": RIVAL}),
    case("to tie to", SPLIT + " --plugin ours.toml --family ours", meant("embde"),
         files=family("""[model.modules.head]\ntie = "'embde'" """)),
]  # fmt: skip

SIZES = each(r"tp = ([\d, ]+) \(even\)(?:, or tp = ([\d, -]+) \(uneven\))?", "--tp {}")
ALL_RANKS = Remedy(r"to use all \d+ ranks: tp = (\d+) and pp = (\d+)", "--tp {} --pp {}")

LAYOUTS = [
    case("over tp = 8", "split model --tp 8 -o out", SIZES, ALL_RANKS),
    case("needs even cuts", "split model --tp 3 --format vllm -o out", each(r"tp = (.*)", "--tp {}")),
    case("laid out over fsdp", SPLIT + " --fsdp 2 --format vllm", told("a layout of only tp, pp", "no--fsdp")),
    case("holds whole tensors", SPLIT + " --format huggingface", Remedy(r"--format \w+"), told("no layout", "no--tp")),
    case("over pp = 3", SPLIT + " --pp 3", Remedy(r"pp up to (\d+)", "--pp {}")),
    case("× vpp = 2", SPLIT + " --pp 2 --vpp 2", Remedy(r"pp × vpp up to (\d+)", "--pp {} --vpp 1")),
    case("in 3 cells", SPLIT + " --pp 2 --layers 1,1,0", told("one count for each cell", "--layers 1,1")),
    case("both a stage plan and", SPLIT + " --stage-plan plan.json --layers 1,1 --pp 2",
         told("only one of", "no--layers"), told("only one of", "no--stage-plan"), files={"plan.json": PLAN}),
    case("is for pp = 2", SPLIT + " --stage-plan plan.json --pp 1", Remedy(r"leave (\w+) out", "no--{}"),
         files={"plan.json": PLAN}),
    case("how to cut this model", SPLIT, told("--family NAME", "--family llama"),
         told("a job file with rules", "--config job.toml"), given=unknown, files=job(UP_PROJ + 'kind = "linear"')),
    case("what kind of layer", JOB, told("add `kind` to the rule", """'# here=>kind = "linear"'"""),
         given=unknown, files=job(UP_PROJ + 'mode = "col"\n# here')),
    case("such a mesh axis", JOB, meant("tpp"), files=job("mesh.tpp = 2")),
    case("matches nothing", JOB, meant("model.layers.*.mlp.up_prj"),
         files=job('mesh.tp = 2\n[[rule]]\nmatch = "model.layers.*.mlp.up_prj"\nmode = "row"')),
    case("the mode is empty", JOB, told("a mode's name", """'""=>"row"'"""),
         told("leave the key out", """'mode = ""=>'"""),
         files=job(UP_PROJ + 'mode = ""')),
    case("has no mode `rwo`", JOB, each(r"(?:There are: |^(?!did))(.*)", "rwo=>{}"),
         files=job(UP_PROJ + 'mode = "rwo"')),
    case("has no pattern `tp1`", JOB, meant("tp1"), files=job(UP_PROJ + 'pattern = "tp1"')),
    case("do nothing for", JOB, told("the module that holds the fused tensor", "**.mlp=>**.up_proj"),
         files=job('mesh.tp = 2\n[[rule]]\nmatch = "**.mlp"\nstride = 2')),
    case("it is tied to", JOB, told("only one of the two", "lm_head=>**.up_proj"), given=lambda: llama(tied=True),
         files=job('mesh.tp = 2\nrule = [{match = "lm_head", mode = "col"}, {match = "**.embed*", mode = "col"}]')),
    case("takes 2 axes", JOB, Remedy(r"one for each of (\w+), (\w+)", """'["x"]=>["{}", "{}"]'"""),
         files=job("mesh.x = 2\nmesh.y = 2\npatterns.linear = { pattern = 'tp2d', axes = [\"x\"] }")),
    case("cannot cut over pp", JOB, each(r"(.*), or an axis", """'"pp"=>"{}"'"""),
         files=job("mesh.pp = 2\n" + UP_PROJ + 'axes = ["pp"]')),
    case("has no axis `x`", JOB, Remedy(r"add `(.*)` under", "'# here=>mesh.{}'"),
         told("other `axes`", """'"x"=>"tp"'"""),
         files=job("# here\n" + UP_PROJ + 'axes = ["x"]')),
]  # fmt: skip

OUTPUTS = [
    case("more than a checkpoint", SPLIT + " --force", SUCH_AS,
         by("move those out of it", lambda: shutil.move("out/thesis.tex", ".")),
         given=written(), files={"out/thesis.tex": "mine"}),
    case("delete the job file", "split model --config out/tokenizer.json -o out --force", SUCH_AS,
         given=written(), files={"out/tokenizer.json": "mesh.tp = 2"}),
    case("cannot write to model", "merge model -o model --force", told("another output", "-o out")),
    case("no plain file", FORWARD + "/", told("the name of a file", "-o logits.safetensors"), given=ids(),
         files={"result.safetensors/x": ""}),
    case("it is the input", "forward model --input ids.safetensors -o ids.safetensors",
         told("another name", "-o other.safetensors"), given=ids()),
    case("an input of this job", "plan model --report model/config.json", told("another name", "--report plan.html")),
]  # fmt: skip

SCALING = {"rope_type": "ours", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
           "original_max_position_embeddings": 128, "short_factor": [1] * 4, "long_factor": [2] * 4}  # fmt: skip
LLAMA = (BUILD / "plugins/families/llama.toml").read_text()
ROUTED = '''model_types = ["ours"]\nextends = "glm4_moe"\nblocks.decoder.modules.moe.router.score = "\'novel\'"'''
SMALL = FORWARD.replace("model", "small")

RUNNING = [
    case("no input is given", "forward model -o result.safetensors", told("--input FILE", "--input ids.safetensors"),
         given=ids()),
    case("no output is given", "forward model --input ids.safetensors", told("-o FILE", "-o result.safetensors"),
         given=ids()),
    case("has the shape [0, 3]", FORWARD, by("[batch, sequence]", ids()), given=ids(IDS[:0])),
    case("holds floats", FORWARD, by("such as I64", ids()), given=ids(IDS.astype("f4"))),
    case("hides some tokens", FORWARD, by("sequences of one length", ids(attention_mask=np.ones_like(IDS))),
         given=ids(attention_mask=np.minimum(IDS, 1))),
    case("no family says what", FORWARD, told("--family NAME", "--family llama"),
         told("a family file of your own", "--plugin ours.toml"), given=lambda: (unknown(), ids()()), files=family("")),
    case("does not read the config's", SMALL + " --family llama", Remedy(r"--allow-key.*"),
         Remedy(r"`(verify --expect) FILE`", "$ {} small/expected/reference.safetensors small --family llama"),
         given=running(model_type="ours", residual_multiplier=1.0, logits_scaling=1.0)),
    case("no step of the family", FORWARD, Remedy(r"--allow-key.*"), given=lambda: (
         llama(change=lambda t: t.update({f"model.layers.{n}.mlp.scale": np.ones(1, "f4") for n in (0, 1)})), ids()())),
    case("rotary scaling `ours`", SMALL, each(r"(.*)", "ours=>{}"),
         given=running(rope_scaling=SCALING)),
    case("the function `ours`", SMALL, each(r"(.*)", "ours=>{}"), given=running(hidden_act="ours")),
    case("the module's input", "verify model --module model.norm", told("--expect FILE", "--expect pair.safetensors"),
         given=lambda: save("pair.safetensors", dict.fromkeys(["input", "output"], np.zeros((1, 2, 32), "f4")))),
    case("the function `novel`", FORWARD.replace("model", "moe") + " --plugin ours.toml --family ours",
         each(r"(.*)", "novel=>{}"),
         given=lambda: (shutil.copytree(DATA / "glm4_moe", "moe"), ids()()), files={"ours.toml": ROUTED}),
    case("does not say what input_ids may hold", "verify small --plugin ours.toml --family ours",
         told("--input FILE", "--input ids.safetensors"),
         told("`vocab` under [inputs]", """'input_ids = {{}}=>input_ids.vocab = "vocab_size"'"""),
         given=running(),
         files={"ours.toml": LLAMA.replace('["llama"]', '["ours"]').replace('{ vocab = "vocab_size" }', "{}")}),
    case("unknown norm", SMALL + " --plugin ours.toml --family ours", each(r"(.*)", "batch=>{}"), given=running(),
         files=family("""[model.modules.norm]\ntype = "'batch'" """)),
]  # fmt: skip


@pytest.mark.parametrize("provoked", COMMAND_LINE + JOB_FILES + LAYOUTS + OUTPUTS + RUNNING)
def test_the_remedy_works(provoked):
    follow(provoked)
