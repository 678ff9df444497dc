"""Ray Tune, in an actor of its own. All of a sweep's processes inherit that actor's runtime environment."""

import queue
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray import tune

from cluster.distributed.ray.mailbox import watch_stop_flag
from tune.search import Pruner, Search

TUNE_ENV = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class SweepActor:
    def run(self, create_search: Callable[[], Search], shared: list[Any], mailbox: Any, at_once: int) -> None:
        """`shared` holds a reference to the trials' `Shared`, which would bring torch into this process."""
        search = create_search()
        search.stop = watch_stop_flag(mailbox)
        search.on_end = lambda number: ray.get(mailbox.put.remote({"kind": "ended", "number": number}))
        # A trial's driver only waits. With a CPU of its own it would keep its workers from starting.
        sliver = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        with tempfile.TemporaryDirectory(prefix="pacfno-tune-", ignore_cleanup_errors=True) as scratch:
            trainable = tune.with_parameters(TrialDriver, shared=shared, mailbox=mailbox, scratch=scratch)
            tune.Tuner(
                tune.with_resources(trainable, sliver),
                tune_config=tune.TuneConfig(
                    search_alg=search,
                    scheduler=Pruner(search),
                    num_samples=-1,
                    max_concurrent_trials=at_once,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch, verbose=0, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
                ),
            ).fit()


class TrialDriver(tune.Trainable):
    """Runs one trial after another on the same workers. Tune prunes a trial by going on to the next."""

    def setup(self, proposal: dict[str, Any], shared: list[Any], mailbox: Any, scratch: str) -> None:
        from tune.trial import TrialRunner

        self.runner = TrialRunner(ray.get(shared[0]), lambda event: ray.get(mailbox.put.remote(event)), scratch)
        self.is_stopped = watch_stop_flag(mailbox)
        self._begin(proposal)

    def step(self) -> dict[str, Any]:
        return self.results.get()

    def reset_config(self, proposal: dict[str, Any]) -> bool:
        self._end()
        if proposal["make_room"]:  # or a trial that has lost its node would wait for all the others
            self.runner.group.close()
        self._begin(proposal)
        return True

    def cleanup(self) -> None:
        self._end()
        self.runner.group.close()

    def _begin(self, proposal: dict[str, Any]) -> None:
        self.results: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.over = False
        arguments = proposal["number"], proposal["values"], self.results.put, lambda: self.over or self.is_stopped()
        self.thread = threading.Thread(target=self.runner.run, args=arguments, daemon=True)
        self.thread.start()

    def _end(self) -> None:
        self.over = True
        self.thread.join()
