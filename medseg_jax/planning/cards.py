"""The cards that XLA can compile for without a driver, from NVIDIA's published figures."""

import dataclasses
import importlib.util

import jax
from jax.experimental import topologies

from medseg_jax.errors import UserError, suggest

_DEVICES_PER_HOST = 8


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: int
    multiprocessors: int
    float32_units: int
    gigahertz: float
    shared_kibibytes: int
    cache_mebibytes: int
    memory_bytes: int
    bytes_per_second: int

    def target_config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        shared = 1024 * self.shared_kibibytes
        # Hopper's warpgroup products are an extension of its instruction set.
        extension = "feature_extension: ACCELERATED_FEATURES" if self.capability >= 9 else ""
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.capability} {extension} }}
                core_count: {self.multiprocessors}
                fpus_per_core: {self.float32_units}
                clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory_bytes}
                memory_bandwidth: {self.bytes_per_second}
                l2_cache_size: {self.cache_mebibytes * 2**20}
                shared_memory_per_core: {shared}
                shared_memory_per_block_optin: {shared - 1024}
                shared_memory_per_block: {48 * 1024}
                registers_per_core_limit: {2**16}
                registers_per_block_limit: {2**16}
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: 2048
                block_dim_limit_x: {2**31 - 1}
                block_dim_limit_y: {2**16 - 1}
                block_dim_limit_z: {2**16 - 1}
            }}
        """

    def devices(self, count: int) -> list[jax.Device]:
        """Devices that can be compiled for, and never run."""
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise UserError(
                "Compiling for a GPU needs the cuda extra, though no GPU. Run `pip install '.[cuda]'` in the "
                "medseg-jax checkout."
            )
        jax.devices()  # Which loads the plugin.
        hosts = -(-count // _DEVICES_PER_HOST)
        layout = f"1x{hosts}x{min(count, _DEVICES_PER_HOST)}"
        topology = topologies.get_topology_desc(
            self.name, "cuda", target_config=self.target_config(), topology=layout
        )
        return topology.devices[:count]


# The 80 GB cards leave about 79.2 GiB to programs, and the 40 GB card 39.4.
_A100 = Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 40, 85 * 10**9, 2039 * 10**9)
CARDS = {
    "a100": _A100,
    "a100-40gb": dataclasses.replace(
        _A100, name="NVIDIA A100-SXM4-40GB", memory_bytes=423 * 10**8, bytes_per_second=1555 * 10**9
    ),
    "h100": Card("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 50, 85 * 10**9, 3352 * 10**9),
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise UserError(f"There is no target called {name!r}. {suggest(name.lower(), CARDS)}")
    return CARDS[name.lower()]
