"""Every function of another package that Instep replaces, for want of a hook, and why.

tests/patches shows for each row that its target exists, and what goes wrong without it.
"""

from instep._patches import (
    accelerator,
    distributed,
    hugging_face,
    lightning,
    pytorch,
    rehearsed,
    serialization,
    shards,
)
from instep._patches.patch import Patch
from instep._patches.trainers import accelerate, counting, evaluation, trainer

_TRAINERS = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
_TRAINER = "transformers.trainer:Trainer"

_NO_STORAGE = "PyTorch believes that an xla tensor has no storage, and would part its views."
_NO_ADDRESS = "It goes through the storage's address, which on the device leads nowhere."
_BY_NUMBER = "It makes a device of a bare number, which PyTorch's C++ refuses for XLA."
_PAST_THE_PART = "It would read a whole tensor from the memory of a shard."
_NOT_TORCH_XLA = 'It takes "xla" to mean the SPMD of torch_xla, which has no process groups.'
_OWN_SHARE = "It reports one replica's share as the job's."
_RENAMED = "It skips the weights that save_pretrained has renamed, such as a mixture's experts."

# From `import instep` on.
ALWAYS = [
    Patch(
        "torch.random:_seed_custom_device",
        "seed",
        pytorch.seed_xla_too,
        "torch.manual_seed knows a fixed list of devices.",
    ),
    Patch(
        "torch.optim.optimizer:_get_fused_kernels_supported_devices",
        "",
        pytorch.add_xla,
        "fused=True is allowed on a fixed list of devices.",
    ),
    *(
        Patch(
            f"torch.optim.adam:_{kind}_tensor_adam",
            "params grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps decoupled_weight_decay",
            pytorch.adam_in_one_pass,
            "Without fused=True, Adam records eight ops for each weight, where one kernel will do.",
        )
        for kind in ("single", "multi")
    ),
    Patch(
        "torch._dynamo.backends.registry:lookup_backend",
        "compiler_fn",
        pytorch.find_instep_for_openxla,
        'PyTorch keeps the name "openxla" for a backend that ends the step at each graph.',
    ),
    Patch(
        "torch.utils.data._utils.signal_handling:_set_worker_signal_handlers",
        "",
        pytorch.outlast_sigterm,
        "A SIGTERM to the whole job would kill a loader's workers before the script could save.",
    ),
    *(
        Patch(
            f"torch.nn.init:{name}",
            "tensor",
            pytorch.initialize_alike,
            "It draws into a tensor of its own, which the device cannot know to be a weight's.",
        )
        for name in ("_no_grad_trunc_normal_", "orthogonal_")
    ),
    Patch("torch:Tensor.__deepcopy__", "self memo", serialization.deepcopy, _NO_STORAGE),
    Patch("torch:Tensor._reduce_ex_internal", "self proto", serialization.reduce, _NO_STORAGE),
    Patch("torch:UntypedStorage.clone", "self", serialization.clone, _NO_ADDRESS),
    Patch("torch:UntypedStorage._write_file", "", serialization.write_file, _NO_ADDRESS),
    Patch("torch:UntypedStorage._set_from_file", "", serialization.set_from_file, _NO_ADDRESS),
    Patch("torch:UntypedStorage.byteswap", "self dtype", serialization.byteswap, _NO_ADDRESS),
    Patch(
        "torch:UntypedStorage._new_shared",
        "size device",
        serialization.refuse_to_share,
        "A loader's worker would collate device tensors into memory that is not shared.",
    ),
    Patch(
        "torch:UntypedStorage.resize_",
        "",
        distributed.resize_storage,
        "It knows a fixed list of devices, and FSDP frees its gathered weights with it.",
    ),
    Patch(
        "torch.distributed.device_mesh:DeviceMesh.__init__",
        "self device_type _init_backend",
        distributed.make_groups,
        _NOT_TORCH_XLA,
    ),
    Patch(
        "torch.distributed.tensor._api:distribute_tensor",
        "",
        distributed.as_on_any_device,
        _NOT_TORCH_XLA,
    ),
    Patch(
        "torch.distributed.tensor._api:distribute_module",
        "",
        distributed.distribute_now,
        _NOT_TORCH_XLA,
    ),
    Patch(
        "torch.distributed.fsdp._fully_shard._fsdp_init:_init_param_group",
        "state params",
        distributed.shard_now,
        "The device would hold the whole model until the first step.",
    ),
    Patch(
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward",
        "self module args kwargs",
        distributed.move_inputs,
        "It moves a model's inputs to a fixed list of devices.",
    ),
    Patch(
        "torch.nn.parallel:DistributedDataParallel.__init__",
        "self module device_ids output_device",
        distributed.number_own_device,
        "It takes the local rank for the index of a device.",
    ),
    Patch(
        "torch.distributed.distributed_c10d:init_process_group",
        "backend device_id",
        distributed.choose_backend,
        "By default it serves one kind of device, and the one backend must serve the CPU too.",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict_saver:async_save",
        "process_group no_dist",
        distributed.save_beside_training,
        "It makes collectives on a thread, and the backend's must keep their order with a step's.",
    ),
    Patch(
        "torch.distributed.fsdp:FullyShardedDataParallel.__init__",
        "self module device_id",
        distributed.name_own_device,
        _BY_NUMBER,
    ),
    Patch(
        "torch.distributed.fsdp._init_utils:_get_compute_device",
        "device_handle",
        distributed.find_compute_device,
        _BY_NUMBER,
    ),
    Patch(
        "torch.utils._foreach_utils:_device_has_foreach_support",
        "device",
        distributed.has_foreach,
        "Clipping takes foreach=True, as trainers for DTensor pass, on a fixed list of devices.",
    ),
    Patch(
        "torch.distributed.tensor._ops._math_ops:_infer_reduction_dims",
        "dims_arg ndim",
        distributed.reduce_all_for_none,
        "On this device torch.norm passes an empty list for all dimensions, and it reduces none.",
    ),
    Patch(
        "torch._subclasses.fake_tensor:FakeTensor.__new__",
        "elem device",
        distributed.index_the_device,
        'DTensor works out shapes on fake tensors, to which "xla" and "xla:0" would differ.',
    ),
    *(
        Patch(f"torch._C:{name}", "", answer, "torch.accelerator knows a fixed list of devices.")
        for name, answer in accelerator.REPLACEMENTS.items()
    ),
    Patch(
        "torch._utils:_get_available_device_type",
        "",
        accelerator.name_the_device,
        "It knows a fixed list of devices, and torchtitan chooses by it.",
    ),
    Patch(
        "torch.nn:DataParallel.__init__",
        "self module",
        accelerator.call_directly,
        "Having found an accelerator, it would scatter its inputs through CUDA.",
    ),
    Patch(
        "torch:Tensor.pin_memory",
        "",
        accelerator.leave_unpinned,
        "Loaders pin their batches wherever there is an accelerator, and this one cannot.",
    ),
    *(
        Patch(target, "", shards.refuse_before_writing, reason)
        for target, reason in {
            "torch.serialization:save": "It empties its file before a shard can refuse.",
            "safetensors.torch:save": _PAST_THE_PART,
            "safetensors.torch:save_file": _PAST_THE_PART,
        }.items()
    ),
    Patch(
        "safetensors.torch:_is_complete",
        "tensor",
        shards.ask_of_part,
        "To load tied weights, it compares the size of the whole with the memory of a shard.",
    ),
    Patch(
        "torch.distributed.checkpoint._state_dict_stager:StateDictStager._offload_tensor",
        "self x memo",
        shards.stage_part,
        _PAST_THE_PART,
    ),
    *(
        Patch(target, "", shards.refuse_to_wrap, "A transform would take the part for the whole.")
        for target in (
            "torch._functorch.eager_transforms:_wrap_tensor_for_grad",
            "torch._functorch.vmap:_create_batched_inputs",
        )
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict:_maybe_full_or_cpu_state_dict",
        "state_dict info",
        shards.gather_when_asked,
        "For full_state_dict=True it gathers a fixed list of types.",
    ),
    Patch(
        "torch.optim:Optimizer.profile_hook_step",
        "func",
        shards.hook_local_step,
        "Each op on a shard would pass through Python, and a fused one would gather them all.",
    ),
    Patch(
        "torch.nn:Module.__setstate__",
        "self state",
        pytorch.rejoin_copy,
        "A copy of a parallel model loses the hooks that average its gradients.",
    ),
    Patch(
        "torch.optim:Optimizer.add_param_group",
        "self param_group",
        pytorch.adopt_parameters,
        "A parameter beside the model must be averaged before clipping, which precedes the step.",
    ),
    Patch(
        "torch.nn.utils.clip_grad:_get_total_norm",
        "tensors norm_type error_if_nonfinite foreach",
        pytorch.norm_of_whole,
        "It would take the norm of one replica's shards, or of its own batch's gradients.",
    ),
    Patch(
        "torch.nn.utils.clip_grad:clip_grad_value_",
        "parameters",
        pytorch.clamp_averages,
        "It would clamp gradients that were set by hand before they are averaged.",
    ),
    Patch(
        "torch.amp:GradScaler._unscale_grads_",
        "self optimizer",
        pytorch.unscale_together,
        "Only the replica whose shard overflowed would skip the step.",
    ),
    Patch(
        "kernels:kernelize",
        "device",
        hugging_face.admit_xla,
        "A pretrained model calls it at each train() and eval(), and it refuses unknown devices.",
    ),
    Patch(
        "trl.kernels.chunked_logprob:ChunkedLogProbFunction.apply",
        "",
        hugging_face.give_whole_head,
        "Its backward pass would take a shard of the head for the whole.",
    ),
    Patch(
        "accelerate.utils.imports:is_torch_xla_available",
        "check_is_tpu check_is_gpu",
        accelerate.know_no_platform,
        "Its mixed precision is CUDA's autocast on a GPU, and rounds the weights too on a TPU.",
    ),
    Patch(
        f"{_ACCELERATOR}.__init__",
        "self fsdp_plugin",
        accelerate.keep_fsdp_plugin,
        "On XLA it drops its FSDP plugin.",
    ),
    Patch(
        f"{_ACCELERATOR}.prepare",
        "self args",
        accelerate.prepare_for_models,
        "It may deal out a loader before it sees the model, which says among which replicas.",
    ),
    Patch(
        f"{_ACCELERATOR}.prepare_model",
        "self model device_placement evaluation_mode",
        accelerate.prepare_in_parallel,
        "On XLA it leaves first weights unequal, and gradients apart until after clipping.",
    ),
    Patch(
        f"{_ACCELERATOR}.prepare_data_loader",
        "self",
        accelerate.deal_alike_to_peers,
        "Where all replicas get one batch, it lets each shuffle in its own way.",
    ),
    Patch(
        f"{_ACCELERATOR}.clip_grad_norm_",
        "self",
        accelerate.clip_mean_of_all,
        "It sums the gradients of no parallel model over the job, and divides by its own count.",
    ),
    Patch(
        f"{_ACCELERATOR}.get_state_dict",
        "self model unwrap",
        accelerate.give_whole_state,
        "Scripts save what it returns, and on XLA it gathers nothing.",
    ),
    *(
        Patch(target, parameters, replacement, "It takes each replica to have a batch of its own.")
        for target, parameters, replacement in (
            (f"{_ACCELERATOR}.num_processes", "self", counting.count),
            (f"{_ACCELERATOR}.process_index", "self", counting.index),
            ("accelerate.utils.operations:_tpu_gather", "tensor", counting.gather),
            ("accelerate.utils.operations:reduce", "tensor reduction scale", counting.reduce),
            ("accelerate.state:PartialState.split_between_processes", "", counting.split),
            ("accelerate.scheduler:AcceleratedScheduler.step", "", counting.in_data_group),
            ("accelerate.utils.random:set_seed", "", counting.in_data_group),
            (f"{_TRAINER}._get_dataloader", "", counting.in_data_group),
            (f"{_TRAINER}.get_total_train_batch_size", "", counting.in_data_group),
        )
    ),
    Patch(
        "accelerate.utils.operations:gather_object",
        "object",
        counting.gather_lists,
        "It refuses XLA.",
    ),
    Patch(
        f"{_TRAINER}.__init__",
        "self args",
        trainer.shard_as_instep,
        "It refuses PyTorch's FSDP on XLA, and makes no optimizer for that of torch_xla.",
    ),
    Patch(
        f"{_TRAINER}.create_accelerator_and_postprocess",
        "self",
        trainer.follow_model,
        "It deals out its loaders before its accelerator sees the model.",
    ),
    Patch(
        f"{_TRAINER}.compute_loss",
        "self model inputs return_outputs num_items_in_batch",
        trainer.divide_count,
        "It multiplies by the replicas even a loss that was not divided by all their tokens.",
    ),
    Patch(
        f"{_TRAINER}.evaluation_loop",
        "self dataloader",
        evaluation.count_each_sample_once,
        "Its loss includes the samples that Accelerate repeats to fill the last batches.",
    ),
    Patch(f"{_TRAINER}._finalize_training", "self", trainer.average_last_losses, _OWN_SHARE),
    Patch(f"{_TRAINER}.store_flos", "self", trainer.sum_operations, _OWN_SHARE),
    Patch(
        f"{_TRAINER}._load_from_checkpoint",
        "self resume_from_checkpoint model",
        trainer.resume_renamed,
        _RENAMED,
    ),
    Patch(f"{_TRAINER}._load_best_model", "self", trainer.load_best_renamed, _RENAMED),
    *(
        Patch(
            f"{package}.strategies.single_xla:SingleDeviceXLAStrategy.optimizer_step",
            "self optimizer",
            lightning.step_alone,
            "Under devices=[k] it averages gradients too, counting on a job of one replica.",
        )
        for package in _TRAINERS + _FABRICS
    ),
    *(
        Patch(
            f"{package}.trainer.connectors.signal_connector:_SignalConnector._sigterm_notifier_fn",
            "self",
            lightning.note_sigterm,
            "It makes a collective inside the signal's handler, in the middle of a step.",
        )
        for package in _TRAINERS
    ),
    *(
        Patch(
            f"{package}.loops.training_epoch_loop:_TrainingEpochLoop._broadcast_sigterm_tensor",
            "self",
            lightning.agree_on_sigterm,
            "It reads the device before each batch, and hears only of the first replica's signal.",
        )
        for package in _TRAINERS
    ),
]

# These gather a whole model, write several files or upload them.
_SAVES = [
    "accelerate.accelerator:Accelerator.save_model",
    "accelerate.accelerator:Accelerator.save_state",
    "peft.peft_model:PeftModel.save_pretrained",
    "torch.distributed.checkpoint.state_dict_saver:save",
    "transformers.configuration_utils:PreTrainedConfig.save_pretrained",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    "transformers.processing_utils:ProcessorMixin.save_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained",
    "transformers.trainer:Trainer._save_checkpoint",
    "transformers.trainer:Trainer.push_to_hub",
    "transformers.trainer:Trainer.save_model",
    "transformers.utils.hub:PushToHubMixin.push_to_hub",
    *(f"{package}.fabric:Fabric.save" for package in _FABRICS),
    *(f"{package}.trainer.trainer:Trainer.save_checkpoint" for package in _TRAINERS),
]
# With the parameter that holds a path.
_WRITERS = {
    "torch.serialization:save": "f",
    "torch.jit._script:RecursiveScriptModule.save": "f",
    "safetensors.numpy:save_file": "filename",
    "safetensors.torch:save_file": "filename",
    "torch.utils.tensorboard.writer:FileWriter.__init__": "log_dir",
    **{f"{each}.loggers.csv_logs:CSVLogger.__init__": "root_dir" for each in _FABRICS},
    **{f"{each}.loggers.tensorboard:TensorBoardLogger.__init__": "root_dir" for each in _FABRICS},
    **{f"{each}.loggers.csv_logs:CSVLogger.__init__": "save_dir" for each in _TRAINERS},
}
_READERS = {
    "torch.serialization:load": "f",
    "torch.jit._serialization:load": "f",
    "safetensors.numpy:load_file": "filename",
    "safetensors.torch:load_file": "filename",
}

# In a replica of `instep check`.
IN_A_CHECK = [
    *(
        Patch(target, "", rehearsed.withheld(target), "It would save placeholders.")
        for target in _SAVES
    ),
    *(
        Patch(
            target,
            path,
            rehearsed.writing_elsewhere(path),
            "It writes from native code, or before any step, so guarding `open` is not enough.",
        )
        for target, path in _WRITERS.items()
    ),
    *(
        Patch(target, path, rehearsed.reading_from_there(path), "It must find what was withheld.")
        for target, path in _READERS.items()
    ),
    Patch(
        "torch.distributed.rendezvous:_rendezvous_helper",
        "url",
        rehearsed.meet_in_file,
        "The TCP store asks a name server about its clients, and waits for absent replicas.",
    ),
    Patch(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        "backend",
        rehearsed.without_gloo,
        "Gloo opens sockets, and waits for absent replicas.",
    ),
    Patch(
        "torch.autograd:backward",
        "tensors",
        rehearsed.note_backward,
        "In a script that has no optimizer, only backward passes tell its steps apart.",
    ),
]
