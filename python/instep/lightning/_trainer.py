"""The strategy, as the Trainer calls it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import Optimizer

import instep
from instep._base.optimizers import parameters_of
from instep._checkpoint.together import meet
from instep._parallel.data.reducer import pausing, reducers_of, reductions_of
from instep._patches.lightning import SigtermAgreement
from instep._runtime import job
from instep._step.training import check_at_rest
from instep.lightning import _preemption, _whole_state
from instep.lightning._precision import for_xla
from instep.lightning._replicas import Replicas
from instep.lightning._undo import Undo


class ForTrainer(Replicas, ParallelStrategy):
    _undo: Undo | None = None
    _has_failed = False
    # Gives the Trainer back what a run has changed in it.
    _loans: contextlib.ExitStack | None = None
    sigterm_agreement: SigtermAgreement | None = None

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        self._precision_plugin = for_xla(plugin)

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def setup(self, trainer: Trainer) -> None:
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and trainer.global_step and trainer.ckpt_path is None:
            raise RuntimeError(
                f"This Trainer has taken {trainer.global_step} steps, and another fit would go on "
                "from there with a new optimizer, which has lost its state. Pass ckpt_path= to "
                "resume, or make a new Trainer."
            )
        if is_fitting and self._sizes["pipeline"] > 1 and self._module.automatic_optimization:
            raise ValueError(
                "A pipeline's forward and backward passes take turns. Set automatic_optimization "
                "to False, and call instep.forward_backward and the optimizer in training_step."
            )
        if (
            is_fitting
            and self._sizes["pipeline"] > 1
            and getattr(self.precision_plugin, "scaler", None)
        ):
            raise ValueError('A pipeline takes no loss scaler. Use precision="bf16-mixed".')
        # Shards and their gathered copies are kept in step by versions, which that mode drops.
        loops = trainer.validate_loop, trainer.test_loop, trainer.predict_loop
        for loop in loops:
            loop.inference_mode = False
        self._has_failed = False
        self._borrow(trainer)
        super().setup(trainer)
        instep.sync()

    def _borrow(self, trainer: Any) -> None:
        self._loans = contextlib.ExitStack()
        connector = trainer._accelerator_connector
        self._splits_loaders = connector.use_distributed_sampler
        self._is_predicting = trainer.state.fn == TrainerFn.PREDICTING
        self._loans.callback(setattr, connector, "use_distributed_sampler", self._splits_loaders)
        connector.use_distributed_sampler &= self._is_predicting
        if self.world_size > 1 and trainer.state.fn == TrainerFn.FITTING:
            self.sigterm_agreement = SigtermAgreement(trainer)

    def model_to_device(self) -> None:
        # Lightning does not pad predictions, so a replica may lack the batch to gather shards in.
        self._undo = Undo(self._module)
        with self._undo.recording():
            self._spread(self._module, None if self._is_predicting else self.shard)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            _whole_state.accept_whole_state(optimizer)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = not isinstance(exception, SIGTERMException)
        if self._has_failed or self._is_launcher:
            return
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            _preemption.save_for_resuming(self._module.trainer)

    @property
    def _is_launcher(self) -> bool:
        return self.is_distributed and job.world_size() == 1

    def teardown(self) -> None:
        """Gives back a plain model on the CPU, with the whole of its weights."""
        undo, self._undo = self._undo, None
        if self._loans:
            self._loans.close()
        self._loans = self.sigterm_agreement = None
        if self._has_failed and self.world_size > 1:
            return  # Gathering needs peers that may be gone.
        if undo is not None:
            if self.world_size > 1:
                check_at_rest(is_last=True)
            for optimizer in self.optimizers:
                _whole_state.gather_state_in_place(optimizer)
            undo.apply()
        _optimizers_to_device(self.optimizers, torch.device("cpu"))
        Strategy.teardown(self)  # The cluster's own would erase the job's variables.

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:  # noqa: ARG002
        # What hooks computed after the optimizer's step then runs alone, whether it is read or not.
        instep.sync()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            output = self._call("training_step", args, kwargs)
        is_skipped = output is None and self._module.automatic_optimization
        # A loss scaler cannot step without gradients, so there Lightning's refusal stands.
        if (
            is_skipped
            and self.world_size > 1
            and not getattr(self.precision_plugin, "scaler", None)
        ):
            return self._loss_without_gradients()
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.sigterm_agreement and self._splits_loaders:  # All then have as many batches.
            self.sigterm_agreement.reach()
        return self._evaluate(
            "validation_step", self.precision_plugin.val_step_context, args, kwargs
        )

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", self.precision_plugin.test_step_context, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(
            "predict_step", self.precision_plugin.predict_step_context, args, kwargs
        )

    def _evaluate(self, name: str, context: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        with context():
            output = self._call(name, args, kwargs)
        instep.sync()
        return output

    def _call(self, name: str, args: Any, kwargs: Any) -> Any:
        # A step that optimizes by hand must find the real parameters, with their gradients.
        is_manual = name == "training_step" and not self._module.automatic_optimization
        is_whole = self.shard is None and self._sizes["tensor"] == self._sizes["context"] == 1
        # A pipeline would take the whole step, with its logging, for the model's call.
        if is_manual or is_whole or self._sizes["pipeline"] > 1:
            return getattr(self._module, name)(*args, **kwargs)
        # The module's call gathers its parameters together.
        had_own = "forward" in vars(self._module)
        try:
            return self._forward_redirection(self._module, self._module, name, *args, **kwargs)
        finally:
            if not had_own:
                vars(self._module).pop("forward", None)

    def _loss_without_gradients(self) -> torch.Tensor:
        """Its backward pass joins the replicas' reduction, to which it adds nothing."""
        if self.shard is not None:
            meet("training_step, and return None")
        loss = torch.zeros((), device=self.root_device, requires_grad=True)
        for reducer in reducers_of(self._module.parameters()):
            loss.register_post_accumulate_grad_hook(reducer)
        return loss

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with instep.no_sync(self._module):
            yield

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        reductions = reductions_of(parameters_of(optimizer))
        paused = contextlib.ExitStack()

        def closure_and_reduction() -> Any:
            paused.close()
            loss = closure()
            for reduction in reductions:
                reduction.reduce()  # The backward pass has done this, unless it was skipped.
            return loss

        # An accumulation's last pass is inside the closure, and one reduction serves them all.
        with paused:
            paused.enter_context(pausing(reductions))
            return super().optimizer_step(optimizer, closure_and_reduction, model, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return instep.full_state_dict(self._module)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        weights = _whole_state.cut_weights(self._module, checkpoint["state_dict"])
        self._module.load_state_dict(weights, strict=strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        return _whole_state.optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._is_launcher and self._launcher.has_been_interrupted:
            return  # A callback would put this process's state in place of what the replicas saved.
        if self._is_launcher and "optimizer_states" in checkpoint:
            checkpoint |= self._launcher.training_state
        self._write(checkpoint, filepath, storage_options)
