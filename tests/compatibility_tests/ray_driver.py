"""A Ray job on loopback whose two workers take turns at a rollout and at training.

It never mentions hotpath. Its argument has each rollout's seconds, and it writes its own clock.
"""

import json
import os
import sys
import tempfile
import time

import ray


@ray.remote(num_cpus=0)
class Worker:
    def start(self, rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        import own_loop

        (self.trainer,) = own_loop.start(own_loop.Options(error_at=int(os.environ["ERROR_AT"])))
        self.steps = 0

    def rollout(self, seconds):
        time.sleep(seconds)

    def train(self):
        for self.steps in range(self.steps + 1, self.steps + 5):  # noqa: B020
            self.trainer.step(self.steps)


with tempfile.TemporaryDirectory(dir="/tmp") as short_path:  # it will hold sockets
    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=10**8,
        _temp_dir=short_path,
    )
    began, in_rollouts = time.time(), 0.0
    workers = [Worker.remote() for _ in range(2)]
    try:
        ray.get([worker.start.remote(rank) for rank, worker in enumerate(workers)])
        for seconds in json.loads(sys.argv[1]):
            ray.get([worker.rollout.remote(seconds) for worker in workers])
            in_rollouts += seconds
            ray.get([worker.train.remote() for worker in workers])
        print("share of rollouts", in_rollouts / (time.time() - began), flush=True)
    finally:
        for worker in workers:
            ray.kill(worker)
        ray.shutdown()
