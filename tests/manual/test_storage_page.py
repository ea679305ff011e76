"""The page on formats and storages, word for word, against an installed copy. numpy and tar judge what it writes."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
from e2e.test_installed import installed, pytestmark, shell, steps_of, variables_for  # noqa: F401
from support import all_raw, contents, llama, same, sw


def test_a_format_and_a_storage(peers, installed):  # noqa: F811
    tensors = llama()
    text = shell(steps_of("storage.md"), **variables_for(installed))
    assert text.count(" equals ") == 3

    assert all(same(np.load(f"arrays/{name}.npy"), values) for name, values in tensors.items())
    sw("split", "model", "--tp", 2, "-o", "expected")
    with tarfile.open("cut.tar") as archive:
        assert {one.name: archive.extractfile(one).read() for one in archive} == contents("expected")
    assert not list(Path().glob(".packing-*"))

    # What numpy and tar themselves write is read too.
    Path("saved").mkdir()
    for name, values in tensors.items():
        np.save(f"saved/{name}.npy", values)
    shutil.copy("model/config.json", "saved")
    plugins = "--plugin format/build/libnpy.so --plugin storage/build/libtar.so"
    shell(
        f"tar -cf saved.tar saved; shardwright merge tar://saved.tar/saved -o back {plugins}",
        **variables_for(installed),
    )
    assert all_raw("back") == all_raw("model")
