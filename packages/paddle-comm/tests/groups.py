"""Makes Paddle's gloo sub-groups dependable."""

import socket

from paddle.base import core
from paddle.distributed import collective

_STORES = []


def give_each_group_its_own_store():
    """Paddle 3.3 reuses one set of keys, so a new group may read an older group's addresses."""

    def create(backend, shared_store, rank, size, name, *_, group_id, **__):
        if rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            shared_store.set(f"port of {name}", str(port))
        port = int(shared_store.get(f"port of {name}"))
        _STORES.append(core.TCPStore("127.0.0.1", port, rank == 0, size))
        return core.ProcessGroupGloo.create(_STORES[-1], rank, size, group_id)

    collective._new_process_group_impl = create
