import argparse
import importlib
import json
import sys

from bench import gpu_report


def python(code):
    return [sys.executable, "-c", code]


def test_each_stage_is_saved_as_it_ends(tmp_path):
    assert gpu_report.run_stage("good", [python("print('one')"), python("print('two')")], tmp_path)
    assert not gpu_report.run_stage(
        "bad", [python("pass"), python("raise SystemExit(3)")], tmp_path
    )
    assert not gpu_report.run_stage("slow", [python("import time; time.sleep(60)")], tmp_path, 0.2)
    summary = json.loads((tmp_path / "summary.json").read_text())
    outcomes = {name: stage["outcome"] for name, stage in summary.items()}
    assert outcomes == {"good": "passed", "bad": "failed", "slow": "out of time"}
    assert sorted((tmp_path / "good.log").read_text().split()) == ["one", "two"]


def test_the_stages_name_real_files_and_options(tmp_path):
    for files in gpu_report.TESTS.values():
        assert all((gpu_report.ROOT / name).exists() for name in files)
    benches = [
        c[3:]
        for stage in gpu_report.stages(tmp_path).values()
        for c in stage
        if c[2:3] == ["bench"]
    ]
    assert {command for command, *_ in benches} == {"tune", "attention", "scaling"}
    for command, *options in benches:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"bench.{command}").add_arguments(parser)
        assert parser.parse_args(options).out.parent == tmp_path
