"""Many independent runs of one learner, trained as one model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from poisonkit.engine.backends import selection
from poisonkit.engine.backends.compilation import CompilationError, CompiledGraphs, compile_function
from poisonkit.engine.backends.cuda_graphs import STEPS_PER_EVENT, CapturedSteps
from poisonkit.engine.counter_rng import create_member_keys
from poisonkit.engine.execution import Execution
from poisonkit.engine.learner import Learner, Member
from poisonkit.engine.member_threads import MemberThreads, should_use_member_threads
from poisonkit.engine.networks import REFERENCE_BACKEND, Network
from poisonkit.engine.optimizer import AdamState
from poisonkit.engine.replay_buffer import ReplayBuffer
from poisonkit.engine.updater import Gradients, StepRunner, Updater
from poisonkit.engine.verification import report_fallback, verify_updates
from poisonkit.progress import logger
from poisonkit.rng import Stream

STEPS_PER_CPU_CHUNK = 50
STEPS_PER_FLUSH = 100  # a multiple of STEPS_PER_CPU_CHUNK
# Memory peaks during verification, which holds the captured, the verified and the reference update side by side.
UPDATE_COPIES, STATE_COPIES = 3, 5


class Population:
    """A member's weights and batches depend on its seed and `stream` alone, and nothing is shared across members."""

    def __init__(
        self,
        learner: Learner,
        members: Sequence[Member],
        *,
        steps: int,
        stream: Stream,
        device: torch.device,
        execution: Execution | None = None,
        sam_on: Collection[str] = (),
    ) -> None:
        self.learner, self.size, self.steps, self.device = learner, len(members), steps, device
        # After `prepare_updates`, this is the mode that runs, which a fallback may have changed.
        self.execution = (execution or Execution()).resolve_defaults(device.type, steps, len(members))
        if self.execution.precision == "float16" and not selection.is_triton_supported(device):
            logger.info("Training in float32: float16 needs Triton and an NVIDIA GPU of compute capability 8.0.")
            self.execution = replace(self.execution, precision="float32")
        self.completed_steps = 0
        self._run_steps: StepRunner | None = None
        states = {}
        for index, (name, spec) in enumerate(learner.networks().items()):
            member_weights = [
                spec.create_initial_weights(stream.create_generator(member.seed, index)) for member in members
            ]
            weights = [torch.cat(layer).to(device) for layer in zip(*member_weights, strict=True)]
            states[name] = AdamState.from_weights(spec, weights)
        constants = {name: [member.constants[name] for member in members] for name in members[0].constants}
        self._updater = Updater(
            learner,
            REFERENCE_BACKEND,
            states,
            ReplayBuffer([member.rows for member in members], device),
            rng_keys=create_member_keys(stream, [member.seed for member in members]).to(device),
            constants={name: self._stack_values(values).unsqueeze(1) for name, values in constants.items()},
            sam_on=sam_on if any(member.sam_rho for member in members) else (),
            sam_rho=self._stack_values([member.sam_rho for member in members]),
            step_number=torch.zeros((), dtype=torch.int64, device=device),
            total_steps=torch.tensor(steps, device=device),
        )

    @property
    def backend_name(self) -> str:
        return self._updater.backend.name

    def train(self, until: int | None = None, advance: Callable[[int], None] | None = None) -> None:
        """Update until `until` steps are done; by default, all of them."""
        until = self.steps if until is None else min(until, self.steps)
        self.prepare_updates()
        assert self._run_steps is not None
        chunk_steps = STEPS_PER_EVENT if self.device.type == "cuda" else STEPS_PER_CPU_CHUNK
        with self._updater.backend.select_matmul_library():
            while self.completed_steps < until:
                start, stop = self.completed_steps, min(until, (self.completed_steps // chunk_steps + 1) * chunk_steps)
                self._run_steps(start, stop)
                self.completed_steps = stop
                if self.completed_steps % STEPS_PER_FLUSH == 0 and self.device.type == "cpu":
                    for state in self._updater.states.values():
                        state.clear_small_moments()
                if advance:
                    advance(stop - start)

    def train_with_overflow_fallback(self, advance: Callable[[int], None] | None = None) -> None:
        """Run all steps. If a member diverges in float16, which an overflow may cause, run them again in float32."""
        initial = self._updater
        self.train(advance=advance)
        if self.execution.precision == "float16" and any(self.get_diverged_mask()):
            logger.info("Training again in float32, since a network diverged with float16 operands.")
            self._updater, self._run_steps, self.completed_steps = initial, None, 0
            self.execution = replace(self.execution, precision="float32")
            self.train()

    def prepare_updates(self) -> None:
        """Compile, capture and verify the update now, and not at the first step."""
        if self._run_steps is None and self.execution.precision == "float16":
            with report_fallback():
                self._build_steps()
            if self._run_steps is None:
                self.execution = replace(self.execution, precision="float32")
        if self._run_steps is None:
            self._build_steps()

    def measure_member_bytes(self) -> int:
        """The GPU memory that one member needs, apart from its data. Call it before `prepare_updates`."""
        self._updater.compute_gradients(0)  # libraries allocate their workspaces once, for any number of members
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        self._updater.compute_gradients(self.learner.period - 1)
        update_bytes = torch.cuda.max_memory_allocated(self.device) - before
        state_bytes = sum(tensor.nbytes for tensor in self.get_state().values())
        return (UPDATE_COPIES * update_bytes + STATE_COPIES * state_bytes) // self.size

    def synchronize_device(self) -> None:
        """Block until all launched updates have completed, since a GPU executes asynchronously."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def pop_mean_losses(self) -> dict[str, list[float]]:
        """Return each member's mean loss since the last call, by network name, and reset the sums."""
        return {name: state.pop_mean_loss().tolist() for name, state in self._updater.states.items()}

    def get_diverged_mask(self) -> list[bool]:
        return (~torch.stack([state.is_finite() for state in self._updater.states.values()]).all(dim=0)).tolist()

    def networks(self) -> dict[str, Network]:
        """The live networks of all members, in full precision."""
        states = self._updater.states.items()
        return {name: Network(state.weights, state.spec.copies, state.spec.activation) for name, state in states}

    def copy_member_networks(self, member: int) -> dict[str, Network]:
        """A copy of one member's networks on the CPU."""
        return {
            name: network.with_weights([w.chunk(self.size)[member].to("cpu", copy=True) for w in network.weights])
            for name, network in self.networks().items()
        }

    def get_state(self) -> dict[str, Tensor]:
        """Every tensor that an update changes."""
        return self._updater.get_tensors()

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        self.prepare_updates()  # on the initial weights, so that verification ends as it did for the interrupted run
        self._updater.load_tensors(state)
        self.completed_steps = int(self._updater.step_number)

    def _build_steps(self) -> None:
        """Work on a copy of the state, so that a failure leaves nothing changed."""
        updater = self._updater.copy_to_backend(selection.create_backend(self.execution.precision))
        build_runner = partial(self._build_runner, compiled_graphs={})
        with updater.backend.select_matmul_library():
            if self.device.type == "cpu" and should_use_member_threads(self.learner, self.size):
                self._run_steps = MemberThreads(updater, build_runner).run_steps
            else:
                self._run_steps = build_runner(updater)
        updater.load_tensors(self._updater.get_tensors())  # capture and verification run updates
        self._updater = updater

    def _build_runner(self, updater: Updater, compiled_graphs: CompiledGraphs) -> StepRunner:
        phases = range(self.learner.period)
        functions: list[Callable[[], Gradients]] = [partial(updater.compute_gradients, phase) for phase in phases]
        try:
            if self.execution.compile:
                functions = [compile_function(function, updater.backend, compiled_graphs) for function in functions]
        except CompilationError as error:
            logger.warning("Training without compilation, which failed here: %s", error)
            self.execution = replace(self.execution, compile=False)
        steps = [partial(updater.run_step, functions[phase], phase) for phase in phases]
        run_steps: StepRunner = partial(_run_phases_cyclically, steps)
        if self.device.type == "cuda":
            run_steps = CapturedSteps(steps, self.device).run_steps
        if self.execution.precision == "float16":
            verify_updates(updater, functions, run_steps)
        return run_steps

    def _stack_values(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(np.array(values), dtype=torch.float32, device=self.device)


def _run_phases_cyclically(steps: Sequence[Callable[[], None]], start: int, stop: int) -> None:
    for number in range(start, stop):
        steps[number % len(steps)]()
