"""An engine reads a model's config and tokenizer from one folder, which a trainer's checkpoint seldom is."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from ._merged import Merged

# Larger files are linked to.
_MAX_COPIED_BYTES = 64 << 20
_HEADERS = "headers.safetensors"


def _is_quantised(merged: Merged) -> bool:
    return b'"quantization_config"' in merged.file("config.json") or any("quant" in name for name in merged.files)


def _names_in(file: Path) -> set[str]:
    with file.open("rb") as opened:
        size = min(int.from_bytes(opened.read(8), "little"), file.stat().st_size)
        return set(json.loads(opened.read(size))) - {"__metadata__"}


def _own_folder(merged: Merged) -> Path | None:
    """The folder in which the files lie already, unless the tensors there would give the engine other ideas."""
    config = merged.files["config.json"].path
    if config is None:
        return None
    folder = Path(config).parent
    if any(file.path is None or Path(file.path) != folder / name for name, file in merged.files.items()):
        return None
    try:
        names = {name for file in folder.glob("*.safetensors") for name in _names_in(file)}
    except (OSError, ValueError):
        return None
    return folder if names == merged.tensors.keys() or not (names or _is_quantised(merged)) else None


def _headers(merged: Merged) -> bytes:
    """A safetensors file without its values. vLLM looks in the headers to see which layers are quantised."""
    text = json.dumps({name: vars(header) for name, header in merged.tensors.items()}).encode()
    return len(text).to_bytes(8, "little") + text


def folder_for(merged: Merged, cache: Path) -> Path:
    """A folder with the files that `merge` would write beside the weights. If there is none, one is made in `cache`."""
    if own := _own_folder(merged):
        return own.absolute()
    links = {
        name: str(Path(file.path).absolute())
        for name, file in merged.files.items()
        if file.path and file.bytes > _MAX_COPIED_BYTES
    }
    copies = {name: merged.file(name) for name in merged.files if name not in links}
    if _is_quantised(merged):
        copies[_HEADERS] = _headers(merged)
    # The same files get the same path, by which the engine finds what it compiled last time.
    listing = links | {name: hashlib.sha256(contents).hexdigest() for name, contents in copies.items()}
    folder = cache / hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()[:24]
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=cache))
    try:
        for name in listing:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
        for name, contents in copies.items():
            (draft / name).write_bytes(contents)
        for name, target in links.items():
            (draft / name).symlink_to(target)
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        # Another engine may have started at the same moment.
        if not folder.exists():
            raise
    return folder
