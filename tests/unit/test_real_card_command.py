import sys
from types import SimpleNamespace

import pytest
import torch

import real_card


def test_the_report_holds_each_parts_verdict_and_what_it_printed(tmp_path, monkeypatch):
    endless = ["timeit", "-s", "print('begun')", "while True: pass"]
    parts = [("A", ["platform"], 0.4), ("B", ["no_such_module"], 0.8), ("C", endless, 1.0)]
    card = SimpleNamespace(name="Test Card", total_memory=2**33)
    monkeypatch.setattr(real_card, "parts", lambda workers: parts)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(sys, "argv", ["", "--report", str(tmp_path / "r.md"), "--minutes", "0.1"])
    assert real_card.main()
    report = (tmp_path / "r.md").read_text()
    for text in (
        "Test Card",
        "A: passed",
        "B: FAILED",
        "no_such_module",
        "C: OUT OF TIME",
        "begun",
    ):
        assert text in report


def test_without_a_card_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [""])
    with pytest.raises(SystemExit):
        real_card.main()
    assert "no CUDA card" in capsys.readouterr().err
