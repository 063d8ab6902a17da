"""What Lightning asks before it offers accelerator="tpu"."""

from .. import runtime

num_available_devices = num_available_chips = runtime.local_device_count
num_local_processes = runtime.local_device_count
worker_id = runtime.host_index
