"""One rank's side of a call: compute its share, agree with the others, and weigh the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from balancedp.batch.rules import Piece, SurpriseError, find_loss
from balancedp.batch.split import Leaves
from balancedp.batch.tree import tensors_in
from balancedp.distributed.account import Account, scalars_of
from balancedp.distributed.agreement import agree
from balancedp.distributed.join import Weighing
from balancedp.distributed.opaque import counts_labels_in_module, run_opaque
from balancedp.distributed.share import Share, run_accumulated, run_itself, run_replayed
from balancedp.distributed.team import Team
from balancedp.engine.budget import Budget, nothing_fits_beside
from balancedp.engine.call import Call, Outcome, Warn
from balancedp.engine.compiling import stance
from balancedp.engine.pace import Pace
from balancedp.engine.plain import loss_snapshot
from balancedp.engine.schedule import Schedule
from balancedp.engine.step import ReplanError, Step
from balancedp.engine.study import Knowledge
from balancedp.engine.task import Goal, Recipe, Task
from balancedp.engine.workers import Workers
from balancedp.hardware.memory import is_out_of_memory
from balancedp.hardware.timer import Timer
from balancedp.planning.plan import Plan

_MOST_ROUNDS = 12  # each settles an output, so this many means that something else is wrong


class RankCall(Call):
    """Retries that concern one rank come before its exchange. After it, all ranks go again."""

    def __init__(
        self,
        task: Task,
        known: Knowledge,
        workers: Workers,
        budget: Budget,
        pace: Pace,
        warn: Warn,
        team: Team,
        unread: str | None,
    ) -> None:
        """`unread` says why the size of the batch is not known."""
        super().__init__(task, known, workers, budget, pace, warn)
        self._team, self._unread = team, unread
        self._size = (team.roster.expected() or 1) if unread else task.batch.size
        self._opaque = team.opaque or (unread and "its batch could not be read")
        self._rounds = 0
        self._seeds: list[Tensor] = []  # the gradient of this rank's own loss
        self._delivered: set[int] | None = None  # while recovering
        self._again: Schedule | None = None  # if backward can be run again: what it ran
        self._share: Share | None = None
        self.row_factor = 1.0

    def commit(self) -> None:
        assert self._share is not None
        self._share.commit()

    def undo(self) -> None:
        assert self._share is not None
        self._share.undo()

    def recover(self) -> None:
        """After backward ran out of memory: smaller pieces, for the parameters it did not reach."""
        assert self._again is not None
        self.undo()
        self._delivered, self._final = set(self._team.reduction.delivered), False
        self._make_room(self._again)
        loss = find_loss(self.run()[0], "loss_fn")[1]
        loss.backward(self._seeds[0])

    @property
    def recoverable(self) -> bool:
        return self._again is not None and bool(self._seeds)

    def _why_opaque(self) -> str | None:
        talks = self._habits.collective and "it communicates with the other ranks"
        return self._opaque or talks or None

    def _schedule(self) -> Schedule:
        def obstacle() -> str | None:
            return self._why_opaque() if self._size else "the batch is empty"

        if not obstacle() and not self._probed and self._findings.due(self._study.units):
            self._findings = self._lasting = self._study.probe(self._findings)
        self._probed = True
        if why := obstacle():
            return self._scheduler.alone(f"the module runs in one pass, since {why}.")
        schedule = self._scheduler.with_findings(self._findings)
        return replace(schedule, warnings=()) if schedule.as_stock else schedule

    def _reconsider(self, schedule: Schedule, path: Any, samples: range | None) -> None:
        if not schedule.as_stock:
            super()._reconsider(schedule, path, samples)

    def _attempt(self, schedule: Schedule) -> tuple[Any, Outcome]:
        if self._delivered is not None:
            return self._attempt_again(schedule, self._delivered), Outcome(schedule, None)
        with self._team.computing(self._task.settings.home) as timer:
            share, compiled = self._compute(schedule)
        self._final = True
        try:
            self._give_warnings(replace(schedule, plan=Plan((share.passes,))), compiled)
            value = self._meet(schedule, share, timer)
        except (ReplanError, SurpriseError) as error:
            share.undo()
            self._final, self._rounds = False, self._rounds + 1
            if self._rounds > _MOST_ROUNDS:
                raise RuntimeError(
                    "the ranks' results keep differing in kind. Return the same structure on "
                    "every rank, and state reduction."
                ) from None
            self._team.channel.promise()
            if isinstance(error, SurpriseError):  # its samples may be another rank's
                raise SurpriseError(error.path) from None
            raise
        except BaseException:
            share.undo()
            raise
        if self._size and not self._why_opaque():
            self._study.keep(self._lasting)
        share.piece.value, self._share = None, share
        return value, Outcome(schedule, None)

    def _compute(self, schedule: Schedule) -> tuple[Share, bool]:
        """The share, and whether compiled code ran as such."""
        task, recipe = self._task, schedule.recipe
        if schedule.as_stock:
            return self._compute_opaque(), not counts_labels_in_module(task)
        here = task.blueprint.devices <= {task.settings.home}
        if here and len(schedule.plan.micro_batches[0]) == 1:
            counting = recipe.needs_labels and recipe.labels_in_module

            def run(leaves: Leaves, piece: Piece) -> Recipe:
                with stance("force_eager", counting):
                    task.run(recipe, task.blueprint, leaves, piece)
                return recipe

            return run_itself(task, run), not counting
        step = Step(task, schedule, self._known, self._workers, self._budget)
        if self._can_accumulate(schedule):
            share = run_accumulated(step, live=here and not self._habits.reentrant)
        else:
            share = run_replayed(step)
        self._shortages += step.watch.spoiled
        return share, step.compiled

    def _compute_opaque(self) -> Share:
        task, self._final = self._task, True  # a second pass here would have no partner
        seen = self._findings.losses if task.goal is Goal.LOSS else self._findings.outputs
        try:
            return run_opaque(task, self._size, {} if self._why_opaque() else seen)
        except Exception as error:
            if self._size or is_out_of_memory(error):
                raise
            return Share(Piece(0, 0, 0, None), Recipe({}, False), ())

    def _meet(self, schedule: Schedule, share: Share, timer: Timer) -> Any:
        task, team, value = self._task, self._team, share.piece.value
        accounts = team.meet(task, self._account(schedule, share))
        verdict = agree(task, team.channel, accounts, self._findings)
        if verdict is not None:
            self._opaque = self._opaque or verdict.opaque
            if self._lasting is self._findings:
                self._lasting = verdict.lasting
            self._findings = verdict.now
            raise ReplanError
        lap = team.lap(task, self._size, None if self._shortages else timer)
        begin = partial(team.reduction.begin, lap)
        inputs = [t for t in tensors_in(task.batch.leaves) if t.requires_grad]
        tie = partial(team.reduction.tie, inputs, begin)
        weighing = Weighing(task, team.channel, team.counting(task, accounts), begin, tie)
        if weighing.idle:
            share.undo()
            share.commit = share.undo = lambda: None
        elif self._can_accumulate(schedule) and not inputs and not share.piece.foreign:
            self._watch_seed(value, schedule)
        value = self._weigh(weighing, share, any(account.hollow for account in accounts))
        self.row_factor = weighing.row_factor
        doubts = [weighing.doubt, *(account.doubt for account in weighing.accounts.values())]
        team.record(
            accounts, weighing.accounts.keys(), next(filter(None, doubts), None), self._warn
        )
        return value

    def _weigh(self, weighing: Weighing, share: Share, hollow: bool) -> Any:
        task, value = self._task, share.piece.value
        if task.goal is Goal.LOSS and not weighing.recipe.loss_inside:
            share.undo = partial(_both, loss_snapshot(task), share.undo)
            value, commit = weighing.gathered(value)
            share.commit = partial(_both, share.commit, commit)
            return value
        value = None if value is None else weighing.weighed(value)
        return weighing.hollow(value) if hollow else value

    def _account(self, schedule: Schedule, share: Share) -> Account:
        task, settings = self._task, self._task.settings
        scalars, terms, doubt = scalars_of(task, share), float(self._size), share.doubt
        if task.scale_loss is not None and self._size and share.recipe.loss_inside:
            find_loss(share.piece.value, "loss_fn")
        counted = settings.loss_fn is None and callable(settings.loss_count)
        if counted and self._size and task.caller.grad:
            terms = task.user_count(task.batch.leaves, ()) or 0.0
        if self._unread and settings.loss_count is None and settings.reduction != "sum":
            doubt = f"the number of samples is not known: {self._unread} Or pass loss_count."
        return Account(
            passes=share.passes if self._size else (),
            recipe=share.recipe,
            piece=replace(share.piece, value=scalars),
            tracked=frozenset(path for path, leaf in scalars.items() if leaf.requires_grad),
            terms=terms,
            assumed=schedule.as_stock,
            opaque=self._why_opaque(),
            talks=self._habits.collective or self._team.synchronised,
            doubt=doubt,
            hollow=not self._size and share.piece.value is None,
            probed=self._findings.units,
        )

    def _watch_seed(self, value: Any, schedule: Schedule) -> None:
        loss = find_loss(value, "loss_fn")[1]
        if loss.requires_grad:
            loss.register_hook(self._seeds.append)
            self._again = schedule

    def _can_accumulate(self, schedule: Schedule) -> bool:
        task = self._task
        gathered = task.goal is Goal.LOSS and not schedule.recipe.loss_inside
        simple = not (gathered or schedule.as_stock or self._habits.foreign)
        return task.scale_loss is not None and simple

    def _attempt_again(self, schedule: Schedule, delivered: set[int]) -> Any:
        assert self._again is not None
        if schedule.recipe != self._again.recipe or not self._can_accumulate(schedule):
            self._final = True
            raise nothing_fits_beside(self._task, schedule.allowances)
        step = Step(self._task, schedule, self._known, self._workers, self._budget)
        self._share = run_accumulated(step, live=False, without=delivered)
        return self._share.piece.value


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()
