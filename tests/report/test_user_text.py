from poisonkit.report.curves import write_curves
from poisonkit.report.terminal import print_line, print_table
from poisonkit.runs.results import RunResult
from poisonkit.runs.train_summary import TrainRun


def test_terminal_output_escapes_markup_and_control_characters(capsys):
    print_line("[bold]a\x1b[2Jb")
    print_table(["[/x]"], [["\x1b]0;title\x07"]])
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert r"[bold]a\x1b[2Jb" in shown
    assert "[/x]" in shown


def test_csv_and_plot_escape_formulas(tmp_path):
    inputs = {"algo": "bc", "sam": 0, "sam_on": [], "seed": 0, "steps": 1, "settings": {}, "data_hash": ""}
    result = RunResult(**inputs, execution={}, train_seconds=1, diverged=False, curve=[{"step": 1, "actor_loss": -0.5}])
    write_curves([TrainRun(r"=1+$\nonsense$", "clean", result)], tmp_path)
    assert (tmp_path / "curves.csv").read_text().splitlines()[1] == r"'=1+$\nonsense$,bc,0,0,1,-0.5"
