"""The commands. Where the answer can be no, the result's "ok" says so; errors raise."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._job import Host, StrPath
from ._library import call_for_json, watched

Result = dict[str, Any]


def command(name: str, /, *positional: object, **options: Any) -> Result:
    """Runs any command by its name, such as one that `plugin=` brings."""
    progress, note = options.pop("progress", None), options.pop("note", None)
    host = Host(options)
    job = host.job(options, name, positional)
    result: Result = watched(
        lambda monitor: call_for_json("run", host.handle, job, name.encode(), monitor), progress, note
    )
    return result


def _run(name: str, options: dict[str, Any], **named: object) -> Result:
    return command(name, **options | named)


def run(job: StrPath, **options: Any) -> Result:
    """Runs the steps that a job file lists."""
    return _run("run", options, config=job)


def inspect(model: StrPath, **options: Any) -> Result:
    """A checkpoint's format, family, layout, modules and tensors."""
    return _run("inspect", options, model=model)


def plan(model: StrPath, **options: Any) -> Result:
    """Each tensor's cut, the bytes on each rank, and the collectives."""
    return _run("plan", options, model=model)


def split(model: StrPath, output: StrPath, **options: Any) -> Result:
    """Writes one file for each rank."""
    return _run("split", options, model=model, output=output)


def reshard(model: StrPath, output: StrPath, **options: Any) -> Result:
    """Goes from any layout to any other."""
    return _run("reshard", options, model=model, output=output)


def merge(model: StrPath, output: StrPath, **options: Any) -> Result:
    """Joins the ranks into a Hugging Face folder."""
    return _run("merge", options, model=model, output=output)


def check(model: StrPath, **options: Any) -> Result:
    """Checks a checkpoint's integrity, or with `against=` compares two."""
    return _run("check", options, model=model)


def forward(model: StrPath, input: StrPath | None = None, output: StrPath | None = None, **options: Any) -> Result:
    """Runs the ranks on the ids in `input`, and writes the logits. With `prompt=` and `generate=`, gives "text"."""
    return _run("forward", options, model=model, input=input, output=output)


def verify(model: StrPath, **options: Any) -> Result:
    """Compares the ranks with the whole model, module by module."""
    return _run("verify", options, model=model)


def propagate(requests: Sequence[Mapping[str, Any]], **options: Any) -> list[Result]:
    """One answer for each question about an op's sharding rule."""
    return list(_run("propagate", options, requests=list(requests))["answers"])


def balance(layers: StrPath, /, **options: Any) -> Result:
    """Chooses the layers and the recomputation of each pipeline stage."""
    return command("balance", layers, **options)


def estimate(model: StrPath | None = None, **options: Any) -> Result:
    """Memory and step time of one layout; or with `serve=True`, `table=` or `calibrate=`, what those flags give."""
    return _run("estimate", options, model=model)


def search(model: StrPath, **options: Any) -> Result:
    """The layouts that fit, fastest first."""
    return _run("search", options, model=model)


def plugins(**options: Any) -> Result:
    """What is loaded and what it registers, or with `test=True` whether it is sound."""
    return _run("plugins", options)
