"""Lets Hugging Face's Trainer run FSDP2 on CPU ranks."""

from functools import cache


@cache
def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators, though the rest of it runs on gloo."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp
