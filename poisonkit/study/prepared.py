"""A study whose datasets and audits are made, so that its jobs can run."""

from dataclasses import dataclass, field

from poisonkit.data.dataset import Dataset
from poisonkit.data.trigger import Trigger
from poisonkit.evaluate.triggered import TriggerSchedule
from poisonkit.runs.aggregation import ResultGrid
from poisonkit.runs.holdout import Holdout
from poisonkit.runs.jobs import Job
from poisonkit.runs.pipeline import evaluate_runs
from poisonkit.runs.store import Store
from poisonkit.runs.triggers import TriggerPlan
from poisonkit.study.grid import Study, StudyCell, VariantId, get_baseline
from poisonkit.study.summary import VariantAudit


@dataclass
class PreparedStudy:
    datasets: dict[str, Dataset]  # the clean ones, by name
    holdouts: dict[str, Holdout | None]
    jobs: dict[StudyCell, Job] = field(default_factory=dict)  # without the cells in `refusals`
    audits: list[VariantAudit] = field(default_factory=list)
    refusals: dict[VariantId, list[str]] = field(default_factory=dict)  # the reason for each refused seed
    triggers: dict[StudyCell, Trigger] = field(default_factory=dict)  # of the cells whose data records one

    def plan_triggers(self, schedule: TriggerSchedule) -> TriggerPlan[VariantId]:
        triggers = {cell: self.triggers[cell] for cell, job in self.jobs.items() if job.task and cell in self.triggers}
        conditions = dict.fromkeys(cell.condition for cell in triggers)
        controls = {each: get_baseline(each) for each in conditions if get_baseline(each) not in conditions}
        return TriggerPlan(triggers, controls, schedule)

    def add_metrics(self, study: Study, store: Store, grid: ResultGrid[VariantId]) -> None:
        """Those that depend on what a run is compared with."""
        for name, holdout in self.holdouts.items():
            jobs = {cell: job for cell, job in self.jobs.items() if cell.condition.data.dataset == name}
            grid.add_metrics(evaluate_runs(store, jobs, holdout.evaluator) if holdout else {})
        self.plan_triggers(study.trigger_schedule).add_metrics(store, self.jobs, grid, study.file.episodes)
