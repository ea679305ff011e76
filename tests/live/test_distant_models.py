"""A live model is read from a bucket and saved to one, and each process fetches many tensors at once."""

import shardwright.torch as swt
import torch
from processes import on_ranks
from test_meta import empty, saved
from test_saving import adam, going_on, train, unbroken
from training import tiny


def test_from_the_meta_device_through_a_save_to_another_layout(s3, tmp_path):
    whole = tiny("llama")
    (saved(whole, tmp_path / "model") / "tokenizer.json").write_text("{}")
    place = s3.upload("model", "model")
    expected = unbroken(whole)[1]

    def first():
        model = swt.parallelize(empty(whole), weights=place, tp=2)
        optimizer, scheduler = adam(model)
        train(model, optimizer, scheduler, 0, is_cut=True)
        swt.save(model, optimizer, s3.url("step-1"), scheduler=scheduler)

    def second():
        model = swt.parallelize(tiny("llama"), fsdp=2)
        optimizer, scheduler = adam(model)
        assert swt.load(model, optimizer, s3.url("step-1"), scheduler=scheduler) == 1
        return going_on(model, optimizer, scheduler, is_cut=True)

    on_ranks(2, first)
    assert s3.get("step-1/tokenizer.json") == b"{}"
    assert s3.uploads() == []
    s3.proxy.clear()
    s3.proxy.delay = 0.02
    for found in on_ranks(2, second):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    # Tensor by tensor, each process would have one for each of the two files.
    assert s3.proxy.most_in_flight > 8


def test_a_trainers_files_take_the_config_of_the_model(s3, tmp_path):
    whole = tiny("llama")
    (tmp_path / "run").mkdir()
    torch.save(whole.state_dict(), "run/model.pt")
    place = s3.upload("run", "run")

    def work():
        model = swt.parallelize(empty(whole), weights=place)
        return all(torch.equal(one, whole.state_dict()[name]) for name, one in model.state_dict().items())

    assert on_ranks(1, work) == [True]
