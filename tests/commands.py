"""Runs the command line in this process."""

import json

from poisonkit.cli.main import run_command_line

TINY = ["--set", "hidden=16,16", "--set", "batch_size=32"]


class Commands:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, code=0):
        exit_code = run_command_line([str(argument) for argument in arguments])
        output = self._capsys.readouterr()
        assert exit_code == code, output.err
        return output

    def run_json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).out)

    def run_expecting_error(self, *arguments):
        self._capsys.readouterr()  # the log lines of the test's setup
        output = self(*arguments, code=2)
        assert not output.out
        assert output.err.count("\n") == 1
        assert "Unexpected" not in output.err
        return output.err
