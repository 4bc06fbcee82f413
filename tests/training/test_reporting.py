import struct

import pytest

from tests.training import toy


@pytest.mark.slow
def test_tensorboard_gets_each_record_and_the_profiler_a_trace(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    run = toy.fit(toy.CONFIG.replace(output_dir=tmp_path, report_to="tensorboard", run_name="mine", profile=True))
    (file,) = (tmp_path / "tensorboard/mine/train").iterdir()
    data, losses = file.read_bytes(), {}
    while data:  # a record is a length, a checksum, an event and a checksum
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert losses == pytest.approx({record["step"]: record["loss"] for record in run.history})
    assert list((tmp_path / "profile/train").rglob("*.xplane.pb"))


@pytest.mark.slow
def test_wandb_gets_the_records_offline(tmp_path, monkeypatch):
    folders = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    import wandb

    try:
        run = toy.fit(toy.CONFIG.replace(output_dir=tmp_path, report_to="wandb", run_name="mine"))
    finally:
        wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"mine/train" in file.read_bytes()
    assert all(repr(record["loss"]).encode() in file.read_bytes() for record in run.history)


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    run = toy.fit()
    shown = capsys.readouterr().err
    assert "8/8" in shown and f"loss {run.history[-1]['loss']:.4f}" in shown and "events/s" in shown
