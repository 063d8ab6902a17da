"""What the makers publish of each chip. Products are dense, in TFLOP/s, and rates in GB/s."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Peaks:
    # Products, by the keys of a program's FLOPs: of 16-bit floats, of float32 under each of
    # torch.set_float32_matmul_precision's settings, and of float64.
    narrow: float
    medium: float
    high: float
    highest: float
    double: float
    memory: float
    # What one chip can send to the others of its host, or of its slice.
    links: float


def _tpu(narrow: float, memory: float, links: float) -> Peaks:
    """float32 takes 1, 3 or 6 passes. float64 is emulated, and this is a guess."""
    return Peaks(narrow, narrow, narrow / 3, narrow / 6, narrow / 100, memory, links)


TPUS = {
    "v4": _tpu(275, 1200, 300),
    "v5e": _tpu(197, 819, 200),
    "v5p": _tpu(459, 2765, 600),
    "v6e": _tpu(918, 1640, 448),
}


@dataclass(frozen=True)
class Gpu:
    kind: str
    # Its compute capability.
    major: int
    minor: int
    # Its streaming multiprocessors.
    cores: int
    gigahertz: float
    # What CUDA shows of its memory.
    gibibytes: float
    cache_mebibytes: int
    peaks: Peaks

    def target_config(self) -> str:
        """A stream_executor.GpuTargetConfigProto, with the limits of CUDA's programming guide."""
        is_large = self.major >= 8 and self.minor == 0
        shared_kibibytes = {7: 64, 8: 164 if is_large else 100}.get(self.major, 228)
        facts = {
            "core_count": self.cores,
            "clock_rate_ghz": self.gigahertz,
            "fpus_per_core": 64 if (self.major, self.minor) <= (8, 0) else 128,
            "device_memory_size": int(self.gibibytes * 2**30),
            "memory_bandwidth": int(self.peaks.memory * 1e9),
            "l2_cache_size": self.cache_mebibytes << 20,
            "shared_memory_per_core": shared_kibibytes << 10,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": (shared_kibibytes - (self.major >= 8)) << 10,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": 2048 if is_large else 1536 if self.major >= 8 else 1024,
            "registers_per_block_limit": 1 << 16,
            "registers_per_core_limit": 1 << 16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
            "cuda_compute_capability": f"{{major: {self.major} minor: {self.minor}}}",
        }
        fields = " ".join(f"{name}: {value}" for name, value in facts.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{self.kind}" '
            f"dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{fields}}}"
        )


_A100_PRODUCTS = 312, 156, 156, 19.5, 19.5
GPUS = {
    "a100": Gpu("A100 SXM 80 GB", 8, 0, 108, 1.41, 79.1, 40, Peaks(*_A100_PRODUCTS, 2039, 300)),
    "a100-40": Gpu("A100 SXM 40 GB", 8, 0, 108, 1.41, 39.4, 40, Peaks(*_A100_PRODUCTS, 1555, 300)),
    "b200": Gpu("B200", 10, 0, 148, 1.965, 178.3, 126, Peaks(2250, 1100, 1100, 75, 37, 7700, 900)),
    "h100": Gpu("H100 SXM", 9, 0, 132, 1.98, 79.1, 50, Peaks(989, 495, 495, 67, 67, 3350, 450)),
    "h200": Gpu("H200 SXM", 9, 0, 132, 1.98, 139.7, 50, Peaks(989, 495, 495, 67, 67, 4800, 450)),
    "l4": Gpu("L4", 8, 9, 58, 2.04, 21.9, 48, Peaks(121, 60, 60, 30, 0.5, 300, 32)),
    "l40s": Gpu("L40S", 8, 9, 142, 2.52, 44.3, 96, Peaks(362, 183, 183, 92, 1.4, 864, 32)),
    "rtx4090": Gpu("RTX 4090", 8, 9, 128, 2.52, 23.5, 72, Peaks(165, 83, 83, 83, 1.3, 1008, 32)),
    "t4": Gpu("T4", 7, 5, 40, 1.59, 14.5, 4, Peaks(65, 8.1, 8.1, 8.1, 0.25, 320, 16)),
}  # fmt: skip
GPUS_ON_A_HOST = 8
# Between hosts: a card of 400 Gb/s for each GPU.
NETWORK = 50
