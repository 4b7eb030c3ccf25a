"""A made-up root folder with the kernel's files for a job in a cgroup that has a limit."""

GIB = 2**30


def write(root, files=None, membership="0::/job/step\n"):
    """By default the job uses 3 GiB of 8, and its page cache fills the rest."""
    files = files or {
        "job/memory.max": 8 * GIB,
        "job/memory.current": 8 * GIB,
        "job/memory.stat": f"anon 1\ninactive_file {4 * GIB}\nactive_file {GIB}",
        "job/memory.events": "oom 0\noom_kill 0",
        "job/step/memory.max": "max",
    }
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    texts["proc/self/cgroup"] = membership
    texts["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\nShmem: 0 kB\n"
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
