import json

import pytest
from typer.testing import CliRunner

from gpumetrics.cli.main import app


class Shell:
    """Writes files in a temporary directory, and runs `gpumetrics compare` there."""

    def __init__(self, directory):
        self.directory = directory

    def write(self, name, content):
        (path := self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def run(self, *arguments, input=None):
        """The labels are in column y, unless the arguments name another."""
        command = [
            "compare",
            *["--label", "y"] * ("--label" not in arguments and "labels.npy" not in arguments),
            *map(str, arguments),
        ]
        return CliRunner().invoke(app, command, input, catch_exceptions=False)

    def json(self, *arguments):
        result = self.run(*arguments, "--format", "json")
        assert result.exit_code == 0, result.stderr
        self.remarks = result.stderr
        return json.loads(result.stdout)

    def values(self, *arguments, metric="roc_auc"):
        records = self.json(*arguments)["metrics"]
        return {
            r["model"]: r["value"] for r in records if (r["metric"], r["group"]) == (metric, None)
        }

    def error(self, *arguments):
        result = self.run(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "Traceback" not in result.stderr, result.stderr
        return result.stderr.splitlines()[-1]


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(tmp_path)
