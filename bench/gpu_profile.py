"""Profile the GPU's busy ratio and its time by kernel during a replay."""

from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

TOP_KERNEL_COUNT = 12


def print_kernel_profile(harness, recordings):
    """Replay all `recordings` concurrently in a `ReplayHarness`, and print the slowest kernels' time per page.

    The engine uses one CUDA stream, so the kernels' durations add up to the GPU's busy time.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        stats = harness(recordings, len(recordings))
    ms_by_kernel = Counter()
    # `key_averages` would first build a tree of all events, so the raw events are summed instead.
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            ms_by_kernel[event.name()] += event.duration_ns() / 1e6
    busy_ratio = ms_by_kernel.total() / 1e3 / stats.duration_seconds
    print(f"Profiled: {stats}. The GPU is busy {busy_ratio:.0%} of the time.")
    print(f"| Kernel | ms per page |\n|---|---|\n| All | {ms_by_kernel.total() / stats.page_count:.2f} |")
    for name, kernel_ms in ms_by_kernel.most_common(TOP_KERNEL_COUNT):
        print(f"| {name[:100]} | {kernel_ms / stats.page_count:.2f} |")
