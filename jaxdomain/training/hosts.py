"""Many hosts that run the same program. Each function here also works on one."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxdomain import errors
from jaxdomain.config.training import DistributedConfig
from jaxdomain.training.coordination import meet

_is_alone = contextvars.ContextVar("is_alone", default=False)
"""Whether the first host is at work while the others wait."""


def initialize(config: DistributedConfig) -> None:
    """Joins the other hosts, if the config asks for it. Call it before anything else uses JAX."""
    if not config.wanted or jax.distributed.is_initialized():
        return
    # JAX's own service would swallow SIGTERM wherever nothing polls it. The loop has a handler of its own.
    jax.config.update("jax_enable_preemption_service", False)
    if config.coordinator_address is None:
        try:
            jax.distributed.initialize(local_device_ids=_slurm_gpus())
        except ValueError as error:
            raise errors.InputError(
                f"JAX found no other hosts ({error}) Set distributed.coordinator_address."
            ) from None
        return
    local = config.coordinator_address.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        config.coordinator_address,
        config.num_processes,
        config.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=config.coordinator_address if local else None,  # else it listens on every interface
    )


def is_first_host() -> bool:
    """Whether this is the host that writes logs and saved models."""
    return jax.process_index() == 0


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that all hosts run. If one of them fails in it, none goes on or hangs."""
    with meet() if _has_company() else contextlib.nullcontext():
        yield


def greatest(value: int) -> int:
    """The greatest of all hosts' values, so that they can act as one."""
    if not _has_company():
        return value
    with meet() as meeting:
        return max(meeting.gather(int(value)))


def agree(value: Any) -> bool:
    """Tells whether all hosts have the same value, which JSON must hold."""
    if not _has_company():
        return True
    with meet() as meeting:
        first, *others = meeting.gather(value)
    return all(other == first for other in others)


def on_first_host(work: Callable[[], Any]) -> Any:
    """Calls `work` on the first host. Every host waits, and gets its result, which JSON must hold, or its error."""
    if not _has_company():
        return work()
    with meet() as meeting:
        meeting.gather(None)  # no host is still reading what the work may change
        outcome = meeting.gather(_attempt(work) if is_first_host() else None)[0]
    if "error" in outcome:
        raise getattr(errors, outcome["error"])(*outcome["arguments"])
    return outcome["result"]


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    before = _is_alone.set(True)
    try:
        return {"result": work()}
    except (errors.InputError, errors.RunError) as error:
        kind = next(kind for kind in type(error).mro() if kind.__module__ == errors.__name__)
        changes = [error.changes] if isinstance(error, errors.ChangedError) else []
        return {"error": kind.__name__, "arguments": [str(error), *changes]}
    finally:
        _is_alone.reset(before)


def _has_company() -> bool:
    return jax.process_count() > 1 and not _is_alone.get()


def _slurm_gpus() -> list[int] | None:
    """Numbers all GPUs that a Slurm task sees, if they are its own. JAX would give it only that of SLURM_LOCALID."""
    num_tasks = os.environ.get("SLURM_NTASKS")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not num_tasks or not visible or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    is_alone_on_its_node = num_tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    if is_alone_on_its_node or os.environ.get("SLURM_GPUS_PER_TASK"):
        return list(range(len(visible.split(","))))
    return None
