"""The contract between a scope and a training loop."""

from collections.abc import Callable, Mapping

from oscilloscope._scope.callback import MetricCallback, check_state
from oscilloscope._scope.last_state import ReadResults, no_results
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.state import Entries
from oscilloscope._values.steps import as_step

StateSource = Entries | Callable[[], Entries]


class Driver:
    """Connects a training loop to a scope. Every adapter is built on one.

    For each step, call `plan`, run the step, and call `complete`. The scope then knows the last step and its state,
    so `scope.finish()` needs no arguments. Changes and calls from other threads take effect between two steps.

    Args:
        scope: The measurements, and where they go.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        static_state: Entries that the adapter supplies, such as "loss_fun". The user's static state overrides them.
    """

    def __init__(
        self, scope: MetricCallback, *, start_step: int | None = None, static_state: Entries | None = None
    ) -> None:
        if not isinstance(scope, MetricCallback):
            raise TypeError(f"Expected a MetricCallback as the scope, not {scope!r}.")
        self._engine = scope._engine
        self._static_state = {} if static_state is None else check_state(static_state, "static_state")
        self._completed: int | None = None
        self._planned: int | None = None
        self._plan: Plan | None = None
        self._now: float | None = None
        self._restarts = 0
        self._last_results: ReadResults = no_results
        self._begin(start_step)

    @property
    def step(self) -> int:
        """The last step that was completed, or that the scope was rewound to."""
        return self._engine.step or 0

    def plan(self, step: int | None = None) -> bool:
        """Begins a step, and returns whether any measurement will read its state.

        Args:
            step: Its number, for a loop that keeps its own count; by default, the next. If steps are skipped, what
                was due on them is due on this one.
        """
        engine = self._engine
        engine.calls.begin_step()  # Before the count is read, which another thread may be rewinding.
        engine.resume()
        self._restarts = engine.restarts
        if step is None:
            self._now, self._planned = None, (engine.step or 0) + 1
            self._plan = engine.schedule.plan(self._planned)
        else:
            self._now = engine.schedule.clock()
            self._plan_numbered(step)
        return self._plan is not None

    def complete(self, state: StateSource, step: int | None = None) -> None:
        """Counts the step, and records what is due. Without a call of `plan`, the step is planned now.

        Args:
            state: The step's dynamic state, or a function that gives it, which is called only if the state is read.
                It is kept until the next step is completed, in case this one is the last.
            step: The step's number, if it is not the one that was planned.
        """
        if callable(state) and not isinstance(state, Mapping):
            read = state
        else:
            entries = check_state(state, "state")
            read = lambda: entries  # noqa: E731
        if (plan := self._advance(read, step)) is not None:
            try:
                self._record(plan, check_state(read(), "state"))
            finally:
                self._engine.calls.end_step()

    def _begin(self, start_step: int | None) -> None:
        engine = self._engine
        start = None if start_step is None else as_step(start_step, "start_step")
        with engine.calls.lock:
            engine.calls.note_loop()
            engine.schedule.refresh()
        engine.registry.check_processes()
        engine.evaluator.defaults = self._static_state
        engine.has_driver = True
        engine.resume()
        step = (engine.last_step or 0) if start is None else start
        if step < self.step:
            engine.restart()
        engine.step = step
        self._completed = self._planned = self._plan = self._now = None

    def _plan_numbered(self, step: int) -> None:
        engine, step = self._engine, as_step(step)
        completed, is_repeated = self._completed, step == self._completed == self.step
        # A loop may count on after the scope was rewound. Otherwise the scope knows best which steps were taken.
        since = completed if completed is not None and self.step <= completed < step else self.step
        if step < self.step:
            engine.move_to(step)
        self._plan = None if is_repeated else engine.schedule.plan(step, since, self._now)
        self._planned = step

    def _advance(self, read_state: Callable[[], Entries], step: int | None = None) -> Plan | None:
        if self._planned is None:
            self.plan(step)
        elif step is not None and step != self._planned:
            self._plan_numbered(step)  # By the same clock, so that nothing falls due that the step did not prepare for.
        engine, plan = self._engine, self._plan
        self._keep(read_state)  # Python handles no signal between its end and the count.
        engine.step = self._completed = self._planned
        self._planned = self._plan = self._now = None
        engine.calls.open_plan = plan
        engine.calls.in_step = False
        return plan

    def _keep(self, read_state: Callable[[], Entries]) -> None:
        last = self._engine.last_state
        last.read, last.results = read_state, self._last_results

    def _record(self, plan: Plan, state: Entries) -> None:
        self._engine.run(plan, state, returns=False)
