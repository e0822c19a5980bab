from opkiln._executorch.quiet import quiet_dependencies
from opkiln._ops import native


def set_executorch_threads(threads: int) -> None:
    """Call it before a program is loaded, since delegates hold on to the pool that it replaces."""
    native.executorch_adapter()
    with quiet_dependencies():
        from executorch.extension.pybindings import portable_lib

    if portable_lib._threadpool_get_thread_count() != threads:
        portable_lib._unsafe_reset_threadpool(threads)
